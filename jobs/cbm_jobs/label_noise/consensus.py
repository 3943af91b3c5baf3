"""`cbm consensus`."""

from typing import Any, Literal, cast

import numpy as np
import pandas as pd
import torch

from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice
from cbm_core.label_noise.agreement import agreement
from cbm_core.label_noise.annotations import Question
from cbm_core.label_noise.verdicts import judge_answers
from cbm_core.label_noise.voices import is_voice
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import PathLike, locate
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.common.parameter_types import Column, DataPath, OutputFile, RunPath
from cbm_jobs.common.terminal import terminal
from cbm_jobs.label_noise.judging import Hardware, judged_tables, splits_named
from cbm_jobs.label_noise.output_files import check_destination, replace_table
from cbm_jobs.label_noise.results import ConsensusResult
from cbm_jobs.label_noise.summaries import warn_of_doubts
from cbm_jobs.label_noise.worker import AuditOptions
from cbm_shards.format.annotations import is_reviewed
from cbm_shards.format.annotators import annotator_codes, annotator_column, split_annotators
from cbm_shards.format.dataset import Dataset

METHODS = ("dawid-skene", "majority")
COLUMNS = ["image", "label", "confidence", "labels", "agreeing", "split"]


def consensus(
    data: DataPath,
    out: OutputFile,
    *,
    method: Literal["dawid-skene", "majority"] = "dawid-skene",
    run: RunPath | None = None,
    split: Literal["train", "val", "test", "all"] = "train",
    annotator: Column | None = None,
    folds: int | None = None,
    parallel: int | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> ConsensusResult:
    """Combine the annotators' labels into one label for each image, with its confidence.

    Args:
        data: A packed data set with class labels.
        out: The CSV file that gets one label for each image, the least sure first. A file that a person has edited is
            not replaced.
        method: How to combine the labels. Dawid-Skene weighs each annotator by how reliable they are, and the
            majority counts all annotators alike.
        run: Add this run's model as one more voter. A finished run's folder, a sweep's folder for its winner, or an
            MLflow address such as models:/birds/1.
        split: The split whose images get a label.
        annotator: The privileged column that names the annotators. By default, it is found by its name.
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
        UserError: If the label is real, every image has one label and no `run` is given, or `out` has been edited.
    """
    run = None if run is None else find_run(run)
    check_choice("--method", method, METHODS)
    dataset, path = Dataset(data), locate(out)
    check_destination(path, "a consensus")
    splits, column = splits_named(dataset, split), annotator_column(dataset.schema, annotator)
    if dataset.schema.label.is_real:
        raise UserError(f"A consensus needs class labels, and {dataset.schema.label.name} is real.")
    if run is not None and method == "majority":
        raise UserError("A majority has no place for a model's voice. Leave out --run, or --method.")
    if run is None and folds is not None:
        raise UserError("--folds needs --run.")
    votes = {name: _votes(dataset, name, column) for name in splits}
    if run is None and all(len(votes[name]) == dataset.split(name).images for name in splits):
        raise UserError("Every image has one label, so there is nothing to weigh. --run RUN adds a model's voice.")

    with terminal(quiet) as emit:
        if repeats := sum(dataset.split(name).rows - len(votes[name]) for name in splits):
            emit(Notice(f"{repeats:,} rows repeat a person's vote on an image. Each person has one voice."))
        if run is None:
            chosen = [
                _by_majority(dataset, votes[name])
                if method == "majority"
                else _by_records(dataset, name, column, votes[name])
                for name in splits
            ]
        else:
            hardware = Hardware(parallel, workers, cpus_per_worker, gpus_per_worker)
            chosen = _with_the_model(dataset, run, AuditOptions(splits, column, folds, False), hardware, emit)
        table = pd.concat(
            [_described(dataset, name, votes[name], part) for name, part in zip(splits, chosen, strict=True)],
            ignore_index=True,
        )
        table = table.sort_values("confidence", kind="stable").astype({"image": "category", "label": "category"})
        replace_table(path, table[COLUMNS], "a consensus")
        if (ties := int(table["is_tied"].sum())) and method == "majority":
            emit(Notice(f"{ties:,} images have a tie, which goes to the class that is given most often overall.", True))
    everyone = pd.concat(votes, names=["split"]).reset_index()
    image = everyone.groupby(["split", "sample"]).ngroup().to_numpy()
    return cast(
        ConsensusResult,
        {
            "method": method if run is None else "model",
            "images": len(table),
            "wrong": None if method == "majority" else float((1 - table["confidence"]).sum()),
            "overruled": int((table["agreeing"] < table["most"]).sum()),
            "agreement": agreement(image, everyone["code"].to_numpy()),
            "least_sure": table[COLUMNS][:10].astype(object).to_dict("records"),
        },
    )


def _votes(dataset: Dataset, split: str, column: str | None) -> pd.DataFrame:
    """The sample and the class's code of each vote. One person has one vote for an image."""
    rows = dataset.samples(split).annotations
    counts = is_voice(rows.images, annotator_codes(dataset, split, column), rows.label)
    return pd.DataFrame({"sample": rows.images[counts], "code": rows.label[counts]})


def _tally(votes: pd.DataFrame) -> pd.DataFrame:
    """For each image, its classes with their `count`, the most votes first."""
    tally = votes.value_counts(sort=False).reset_index()
    tally["overall"] = np.bincount(votes["code"])[tally["code"]]
    return tally.sort_values(["sample", "count", "overall", "code"], ascending=[True, False, False, True])


def _by_majority(dataset: Dataset, votes: pd.DataFrame) -> pd.DataFrame:
    first = _tally(votes).drop_duplicates("sample")
    return _chosen(dataset, first["code"].to_numpy(), first["count"].to_numpy() / np.bincount(votes["sample"]))


def _by_records(dataset: Dataset, split: str, column: str | None, votes: pd.DataFrame) -> pd.DataFrame:
    rows, classes = dataset.samples(split).annotations, len(dataset.schema.label.classes)
    frequencies = torch.from_numpy(np.bincount(votes["code"], minlength=classes) + 1.0)
    prior = frequencies.log().expand(dataset.split(split).images, -1)
    found = judge_answers(
        [Question(prior, torch.from_numpy(rows.label).long())], split_annotators(dataset, split, column)
    )
    first = rows.first_row[:-1]
    is_settled = is_reviewed(dataset.rows(split), None)[first]
    codes = np.where(is_settled, rows.label[first], found.suggested[:, 0].numpy()[first])
    return _chosen(dataset, codes, np.where(is_settled, np.float32(1), found.cautious_confidence[:, 0].numpy()[first]))


def _chosen(dataset: Dataset, codes: Any, confidence: Any) -> pd.DataFrame:
    return pd.DataFrame({"label": np.array(dataset.schema.label.classes, object)[codes], "confidence": confidence})


def _with_the_model(
    dataset: Dataset, run: PathLike, options: AuditOptions, hardware: Hardware, emit: Emit
) -> list[pd.DataFrame]:
    if not (model := load_model(run)).predictor.predicts_label:
        raise UserError(f"A {model.config.method.name} model predicts no label, so it has no voice here.")
    tables = judged_tables(RunFolder(locate(run)), model, dataset, options, hardware, emit)
    warn_of_doubts(tables, emit)
    assert tables.labels is not None
    rows = tables.labels.drop_duplicates(["split", "sample"]).sort_values("sample")
    rows = rows.assign(label=rows["suggested"].astype(object))
    return [rows.loc[rows["split"] == name, ["label", "confidence"]].reset_index(drop=True) for name in options.splits]


def _described(dataset: Dataset, split: str, votes: pd.DataFrame, chosen: pd.DataFrame) -> pd.DataFrame:
    tally, sample = _tally(votes), votes["sample"].to_numpy()
    codes = pd.Index(dataset.schema.label.classes).get_indexer(chosen["label"])
    most = tally.groupby("sample")["count"].max().to_numpy()
    return chosen.assign(
        image=dataset.image_names(split).to_pylist(),
        labels=np.bincount(sample),
        agreeing=np.bincount(sample, votes["code"] == codes[sample]).astype(int),
        split=split,
        most=most,
        is_tied=np.bincount(tally["sample"], tally["count"] == most[tally["sample"]]) > 1,
    )
