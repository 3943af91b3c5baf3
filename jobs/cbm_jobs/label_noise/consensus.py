"""The job behind `cbm consensus`, which combines several annotators' labels into one for each image.

A split's *votes* are a table with each vote's `sample` (the image's number) and `code` (the class's number).
Each way of choosing returns a table with the `label` and its `confidence`, with one row for each image.
"""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice
from cbm_core.label_noise.agreement import annotator_agreement
from cbm_core.label_noise.annotations import Question
from cbm_core.label_noise.scoring import score_annotations
from cbm_core.label_noise.votes import is_vote
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import PathLike, to_location
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.common.parameter_types import Column, DataPath, DecimalMark, Grades, InputFile, Name, OutputFile, RunPath
from cbm_jobs.common.terminal import terminal
from cbm_jobs.label_noise.judging import AuditTables, Hardware, compute_audit_tables, resolve_splits
from cbm_jobs.label_noise.output_files import check_table_replaceable, replace_table
from cbm_jobs.label_noise.outside_labels import LabelOptions, opened_labels
from cbm_jobs.label_noise.results import ConsensusResult
from cbm_jobs.label_noise.subjects import WHOLE_TABLE, subject_of_probabilities
from cbm_jobs.label_noise.summaries import warn_of_weak_judge
from cbm_jobs.label_noise.worker import AuditOptions
from cbm_shards.format.annotations import is_reviewed
from cbm_shards.format.annotators import annotator_codes, annotator_column, split_annotators
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile

METHODS = ("dawid-skene", "majority")
COLUMNS = ["image", "label", "confidence", "labels", "agreeing", "split"]
MOST_LEAST_SURE = 10


def consensus(
    data: DataPath | Any,
    out: OutputFile | None = None,
    *,
    method: Literal["dawid-skene", "majority"] = "dawid-skene",
    run: RunPath | None = None,
    probabilities: InputFile | Any = None,
    image: Column | None = None,
    label: Column | Sequence[Column] = (),
    label_columns: Literal["raters", "classes"] | None = None,
    ordinal: bool = False,
    grades: Grades | Sequence[str] = (),
    missing: str | Sequence[str] | None = None,
    split: Literal["train", "val", "test", "all"] = "train",
    annotator: Column | None = None,
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    folds: int | None = None,
    parallel: int | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> ConsensusResult:
    """Combine the annotators' labels into one label for each image, with its confidence.

    Args:
        data: A packed data set with class labels, or a table of labels. In Python, also a DataFrame or an array.
        out: The CSV file that gets one label for each image, the least sure first. A file that a person has edited is
            not replaced. In Python, without it the table is returned under `rows`.
        method: How to combine the labels. Dawid-Skene weighs each annotator by how reliable they are, and the
            majority counts all annotators alike.
        run: Add this run's model as one more voter. A finished run's folder, a sweep's folder for its winner, or an
            MLflow address such as models:/birds/1.
        probabilities: Another model's probabilities, from folds that did not train on the image. A table with a column
            for each class, such as cat or p_cat, or a .npy file. Rows match by a column of images, or else in order.
            In Python, also a DataFrame, or an array as from scikit-learn's `cross_val_predict`.
        image: In a table of labels, the column that names the images. By default `image` or `id`, or the row's number.
        label: In a table of labels, the column of the labels, by default `label`. Repeat it or give a glob for several.
        label_columns: What several columns of `label` are: each rater's answers, or a 0/1 column for each class.
        ordinal: The table's classes are ordered grades. Numbers are put in order, and words need `grades`.
        grades: The grades from the lowest to the highest, such as none,mild,severe. It implies `ordinal`.
        missing: Another text that means no label in that table, such as -1.
        split: The split whose images get a label. A table of labels is taken whole.
        annotator: The privileged column that names the annotators. By default, it is found by its name.
        sheet: The sheet to read in a workbook, if several sheets have the needed columns.
        encoding: The encoding of the files, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark of the tables, a point or a comma, if it cannot be detected.
        folds: With `run`, let this many networks like the run's vote on the train split, each trained without one
            fold. By default, linear heads on a frozen or pretrained backbone vote, and otherwise 3 networks.
        parallel: The number of folds to train at a time. By default, as many as fit.
        workers: The number of data-parallel workers, for each fold and for reading the images. More than one runs on
            Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Show only warnings.

    Returns:
        A cautious estimate of how many chosen labels are wrong, how many differ from the majority's, how well the
        annotators agree, and the least sure images.

    Raises:
        UserError: If the label has no classes, every image has one label and no model votes, or `out` has been edited.
    """
    run = None if run is None else find_run(run)
    check_choice("--method", method, METHODS)
    path = None if out is None else to_location(out)
    if path:
        check_table_replaceable(path, "a consensus")
    has_model = run is not None or probabilities is not None
    if run is not None and probabilities is not None:
        raise UserError("Choose one of --run and --probabilities.")
    if has_model and method == "majority":
        raise UserError("A model cannot take part in a majority vote. Leave out --run or --probabilities, or --method.")
    if run is None and folds is not None:
        raise UserError("--folds needs --run.")
    reading = TableFile("", sheet, encoding, decimal)
    label_options = LabelOptions(image, label, label_columns, False, ordinal, grades, missing)

    with terminal(quiet) as emit, opened_labels(data, label_options, annotator, reading, emit) as labels:
        dataset = labels.dataset
        is_table = labels.image_of_row is not None
        if is_table and run is not None:
            raise UserError("--run needs a packed data set. With a table of labels, give --probabilities.")
        splits = resolve_splits(dataset, split)
        column = annotator_column(dataset.schema, annotator)
        dataset.schema.label.require_classes("A consensus")
        votes = {name: _read_votes(dataset, name, column) for name in splits}
        if not has_model and all(len(votes[name]) == dataset.split(name).images for name in splits):
            raise UserError(
                "Every image has one label, so there is nothing to combine. --run or --probabilities adds a vote."
            )
        if repeats := sum(dataset.split(name).rows - len(votes[name]) for name in splits):
            emit(Notice(f"{repeats:,} rows repeat a person's vote on an image. Each person counts once."))
        if probabilities is not None:
            subject = subject_of_probabilities(labels, probabilities, split, annotator, reading, emit)
            chosen = _suggested_labels(subject.compute_tables(), splits, emit)
        elif run is not None:
            options = AuditOptions(splits, column, folds, concepts=False)
            hardware = Hardware(parallel, workers, cpus_per_worker, gpus_per_worker)
            chosen = _choose_with_model(dataset, run, options, hardware, emit)
        elif method == "majority":
            chosen = {name: _choose_by_majority(dataset, votes[name]) for name in splits}
        else:
            chosen = {name: _choose_by_dawid_skene(dataset, name, column, votes[name]) for name in splits}
        parts = [_with_vote_counts(chosen[name], dataset, name, votes[name]) for name in splits]
        table = pd.concat(parts, ignore_index=True).sort_values("confidence", kind="stable")
        table = table.astype({"image": "category", "label": "category"})
        table = table.assign(split=WHOLE_TABLE) if is_table else table
        if path:
            replace_table(path, table[COLUMNS], "a consensus")
        if method == "majority" and (ties := int(table["is_tied"].sum())):
            text = f"{ties:,} images have a tie, which goes to the class that is given most often overall."
            emit(Notice(text, warning=True))
    all_votes = pd.concat(votes, names=["split"]).reset_index()
    image_of_vote = all_votes.groupby(["split", "sample"]).ngroup().to_numpy()
    result: ConsensusResult = {
        "method": "model" if has_model else method,
        "images": len(table),
        "wrong": None if method == "majority" else float((1 - table["confidence"]).sum()),
        "overruled": int((table["agreeing"] < table["most_votes"]).sum()),
        "agreement": annotator_agreement(image_of_vote, all_votes["code"].to_numpy()),
        "least_sure": table[COLUMNS][:MOST_LEAST_SURE].astype(object).to_dict("records"),
    }
    return result if path else {**result, "rows": table.sort_values("source_row")[COLUMNS].reset_index(drop=True)}


def _read_votes(dataset: Dataset, split: str, annotator: str | None) -> pd.DataFrame:
    """Return a split's votes, with one for each person and image. `annotator` is the column that names the people."""
    rows = dataset.samples(split).annotations
    is_counted = is_vote(rows.images, annotator_codes(dataset, split, annotator), rows.label)
    return pd.DataFrame({"sample": rows.images[is_counted], "code": rows.label[is_counted]})


def _tally(votes: pd.DataFrame) -> pd.DataFrame:
    """Return the `count` of votes for each image and class. Within an image, the majority's class comes first."""
    tally = votes.value_counts(sort=False).reset_index()
    tally["overall"] = np.bincount(votes["code"])[tally["code"]]  # breaks ties
    return tally.sort_values(["sample", "count", "overall", "code"], ascending=[True, False, False, True])


def _choose_by_majority(dataset: Dataset, votes: pd.DataFrame) -> pd.DataFrame:
    """Give each image the class with the most votes. Its confidence is its share of the votes."""
    winners = _tally(votes).drop_duplicates("sample")
    shares = winners["count"].to_numpy() / np.bincount(votes["sample"])
    return _label_table(dataset, winners["code"].to_numpy(), shares)


def _choose_by_dawid_skene(dataset: Dataset, split: str, annotator: str | None, votes: pd.DataFrame) -> pd.DataFrame:
    """Give each image its likeliest class under the annotator model, with the class frequencies as the prior.

    An image that a person has reviewed keeps its label, with a confidence of 1.
    """
    rows = dataset.samples(split).annotations
    frequencies = torch.from_numpy(np.bincount(votes["code"], minlength=len(dataset.schema.label.classes)) + 1.0)
    log_prior = frequencies.log().expand(dataset.split(split).images, -1)
    question = Question(log_prior, torch.from_numpy(rows.label).long(), dataset.schema.label.is_ordinal)
    scores = score_annotations([question], split_annotators(dataset, split, annotator))
    first_row = rows.first_row[:-1]  # of each image
    is_settled = is_reviewed(dataset.rows(split), None)[first_row]
    codes = np.where(is_settled, rows.label[first_row], scores.suggested[:, 0].numpy()[first_row])
    confidence = np.where(is_settled, np.float32(1), scores.cautious_confidence[:, 0].numpy()[first_row])
    return _label_table(dataset, codes, confidence)


def _choose_with_model(
    dataset: Dataset, run: PathLike, options: AuditOptions, hardware: Hardware, emit: Emit
) -> dict[str, pd.DataFrame]:
    """Give each image the class that an audit by `run` suggests. Return a table for each split, by its name."""
    model = load_model(run)
    if not model.predictor.predicts_label:
        raise UserError(f"A {model.config.method.name} model predicts no label, so it cannot vote.")
    tables = compute_audit_tables(RunFolder(to_location(run)), model, dataset, options, hardware, emit)
    return _suggested_labels(tables, options.splits, emit)


def _suggested_labels(tables: AuditTables, splits: Sequence[str], emit: Emit) -> dict[str, pd.DataFrame]:
    """Return the class that an audit's `tables` suggest for each image, as a table for each of the `splits`."""
    warn_of_weak_judge(tables, emit)
    assert tables.labels is not None
    rows = tables.labels.drop_duplicates(["split", "sample"]).sort_values("sample")
    rows = rows.assign(label=rows["suggested"].astype(object))
    return {name: rows.loc[rows["split"] == name, ["label", "confidence"]].reset_index(drop=True) for name in splits}


def _label_table(dataset: Dataset, codes: NDArray[Any], confidence: NDArray[Any]) -> pd.DataFrame:
    """Return a table of the names of the classes `codes`, and their `confidence`."""
    return pd.DataFrame({"label": np.array(dataset.schema.label.classes, object)[codes], "confidence": confidence})


def _with_vote_counts(chosen: pd.DataFrame, dataset: Dataset, split: str, votes: pd.DataFrame) -> pd.DataFrame:
    """Add to the `chosen` labels each image's name and split, and how its votes were divided."""
    tally = _tally(votes)
    sample = votes["sample"].to_numpy()
    chosen_codes = pd.Index(dataset.schema.label.classes).get_indexer(chosen["label"])
    most_votes = tally.groupby("sample")["count"].max().to_numpy()
    return chosen.assign(
        image=dataset.image_names(split).to_pylist(),
        labels=np.bincount(sample),
        agreeing=np.bincount(sample, votes["code"] == chosen_codes[sample]).astype(int),
        split=split,
        source_row=dataset.rows(split, ["source_row"])[0].to_numpy()[dataset.samples(split).annotations.first_row[:-1]],
        most_votes=most_votes,
        is_tied=np.bincount(tally["sample"], tally["count"] == most_votes[tally["sample"]]) > 1,
    )
