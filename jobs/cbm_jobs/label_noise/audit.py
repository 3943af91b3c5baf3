"""The job behind `cbm audit`, which finds wrong labels and unreliable annotators."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, cast

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice, ignore_event
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import Location, as_name_list, to_location
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis, store_analyses
from cbm_jobs.analyses.run_data import open_data_to_score, open_run_data
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import (
    Column,
    DataPath,
    DecimalMark,
    InputFile,
    Name,
    OutputFile,
    RunPath,
)
from cbm_jobs.common.terminal import terminal
from cbm_jobs.label_noise import summaries
from cbm_jobs.label_noise.concept_scores import FEWEST_LISTED, LISTED_SCORE, MOST_LISTED
from cbm_jobs.label_noise.display import confusions_text
from cbm_jobs.label_noise.judging import AuditTables, Hardware, compute_audit_tables, resolve_splits
from cbm_jobs.label_noise.output_files import (
    REVIEWED,
    SPOT_CHECK,
    check_table_replaceable,
    is_table_replaceable,
    replace_table,
)
from cbm_jobs.label_noise.results import AuditResult, Suspect
from cbm_jobs.label_noise.spot_checks import item_columns, read_review, sample_numbers, with_verdicts
from cbm_jobs.label_noise.worker import AuditOptions
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.dataset import Dataset
from cbm_shards.tables.table_files import TableFile

LABEL_COLUMNS = ["image", "label", "suggested", "score"]
CONCEPT_COLUMNS = ["image", "concept", "value", "suggested", "score"]
MOST_SUSPECTS = 10


def audit(
    run: RunPath,
    out: OutputFile,
    *,
    data: DataPath | None = None,
    split: Literal["train", "val", "test", "all"] = "train",
    reviewed: InputFile | Sequence[InputFile] = (),
    sheet: Name | None = None,
    encoding: Name | None = None,
    decimal: DecimalMark | None = None,
    annotator: Column | None = None,
    folds: int | None = None,
    parallel: int | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> AuditResult:
    """Find the labels and concept values that are probably wrong, and rank the annotators.

    Each value is compared with the other annotators' answers and with a judge, which is a model that did not train on
    that image. If the run predicts concepts, their table is written beside `out`, with `-concepts` in its name.
    If there are over 500,000 concept values, it lists only the suspects. The same call resumes an audit.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        out: The CSV file that gets every label, the most suspect first. If it already holds a person's review, it is
            read and left as it is.
        data: The packed data set to audit. By default, the one that the run was trained on.
        split: The split to audit.
        reviewed: A table in which a person has filled in the column "reviewed". Verdicts on the random sample narrow
            the range for the number of wrong labels.
        sheet: The sheet to read in a workbook, if several sheets have the needed columns.
        encoding: The encoding of the files, such as cp1250, if the detected one is wrong.
        decimal: The decimal mark of the tables, a point or a comma, if it cannot be detected.
        annotator: The privileged column that names the annotators. By default, it is found by its name.
        folds: Judge the train split with this many networks like the run's, each trained without one fold. By
            default, linear heads on a frozen or pretrained backbone judge it, and otherwise 3 networks.
        parallel: The number of folds to train at a time. By default, as many as fit.
        workers: The number of data-parallel workers, for each fold and for reading the images. More than one runs on
            Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Show only warnings.

    Returns:
        The range for the number of wrong labels, the most suspect labels, the annotators with the most reliable
        first, and the same figures for the concepts.

    Raises:
        UserError: If the data does not fit the model, a review cannot be read, or `out` holds some other file.
    """
    run = find_run(run)
    model = load_model(run)
    labels_path = concepts_path = to_location(out)
    paths = [labels_path]
    if model.predictor.predicts_label and model.predictor.predicts_concepts:
        concepts_path = labels_path.parent / f"{labels_path.name.removesuffix('.csv')}-concepts.csv"
        paths.append(concepts_path)
    dataset, suffix = open_data_to_score(run, data, None, quiet)
    whole_dataset, _ = open_run_data(run, data)  # a review may also name images that this run cannot judge
    column = annotator_column(dataset.schema, annotator)
    options = AuditOptions(resolve_splits(dataset, split), column, folds, concepts=True)
    hardware = Hardware(parallel, workers, cpus_per_worker, gpus_per_worker)

    with terminal(quiet) as emit:
        files = [TableFile(file, sheet, encoding, decimal) for file in as_name_list(reviewed)]
        reviews = [read_review(file, whole_dataset, emit) for file in files]
        for path in paths:  # before the slow part, so that a typing mistake is refused at once
            _read_review_in_output(path, whole_dataset, ignore_event)
        tables = compute_audit_tables(RunFolder(to_location(run)), model, dataset, options, hardware, emit)
        if tables.labels is None and tables.concepts is None:
            raise UserError(
                f"A {model.config.method.name} model predicts no label, and only real concepts, which are not audited."
            )

        # A person may have saved a review in the meantime, so the files are read again.
        in_outputs = {path: _read_review_in_output(path, whole_dataset, emit) for path in paths}
        listed = _concepts_to_list(tables, emit)
        for path, rows in ((labels_path, tables.labels), (concepts_path, listed)):
            if rows is not None and in_outputs[path] is None:
                replace_table(path, _table_to_review(rows, column), "an audit")
        for path, review in in_outputs.items():
            if review is not None:
                text = f"{path} holds a review, so it is read and left as it is, with its earlier scores."
                emit(Notice(f"{text} For a new table, choose another --out, and pass this one as --reviewed."))
                reviews.append(review)
        tables = tables._replace(
            labels=with_verdicts(tables.labels, reviews), concepts=with_verdicts(tables.concepts, reviews)
        )

        result = _summarise(tables, listed, column, str(concepts_path))
        _warn_of_incomplete_reviews(tables, result, emit)
        store_analyses(_analysis(f"audit-{split}{suffix}", tables, result), run, emit)
        if column and not annotator:
            emit(Notice(f"The annotators are taken from the column {column}. --annotator names another."))
        if not column and any(feature.categories for feature in dataset.schema.privileged):
            emit(Notice("To rank the annotators too, name their column with --annotator."))
        if dataset.schema.concepts and not model.predictor.predicts_concepts:
            emit(Notice("To audit the concepts too, use a run that predicts them, such as one of `sequential`."))
        summaries.warn_of_weak_judge(tables, emit)
    return result


def _read_review_in_output(path: Location, dataset: Dataset, emit: Emit) -> pd.DataFrame | None:
    """Return the verdicts that a person has put in the output file `path`, or None if the file may be replaced.

    Raises:
        UserError: If the file is neither an unchanged audit nor a review.
    """
    if is_table_replaceable(path):
        return None
    try:
        review = read_review(TableFile(path), dataset, emit)
    except UserError as error:
        raise UserError(
            f"{path} exists, and is not an audit as it was written. Choose another --out, or fix the file so that it "
            f"can be read as a review.\n{error}"
        ) from None
    if review.empty:
        check_table_replaceable(path, "an audit")
    return review


def _shown_columns(rows: pd.DataFrame, annotator: str | None) -> pd.DataFrame:
    """Return the columns of the labels' or the concepts' table that users see. `annotator` is the data's column."""
    first = CONCEPT_COLUMNS if "concept" in rows else LABEL_COLUMNS
    last = ["annotator", "confidence", "split"] if annotator else ["confidence", "split"]
    return rows[first + last]


def _concepts_to_list(tables: AuditTables, emit: Emit) -> pd.DataFrame | None:
    """Return the rows for the table of concepts: all values or, if they are many, those that a person can act on."""
    rows, sample = tables.scored_concepts, tables.concepts
    if rows is None or sample is None or len(sample) == sum(tables.concept_counts.values()):
        return rows
    suspects = int((rows["score"] > LISTED_SCORE).sum())
    if suspects > MOST_LISTED:
        text = f"The table of concepts lists only the {MOST_LISTED:,} most suspect values, and there are more."
        emit(Notice(f"{text} To find the next ones, clean these, and audit the cleaned layer.", warning=True))
    items = [sample[key] for key in item_columns(sample)]
    is_in_spot_check = sample_numbers(sample).notna().groupby(items, observed=True).transform("any")
    is_suspect = np.arange(len(rows)) < min(max(suspects, FEWEST_LISTED), MOST_LISTED)
    return rows[is_suspect | is_in_spot_check.reindex(rows.index, fill_value=False)]


def _table_to_review(rows: pd.DataFrame, annotator: str | None) -> pd.DataFrame:
    """Return the table to write, with the random sample numbered and an empty column for a person's verdicts."""
    table = _shown_columns(rows, annotator)
    if "random" in rows:  # a real label is never simply right or wrong, so it has no random sample
        table = table.assign(**{SPOT_CHECK: sample_numbers(rows)})
    return table.assign(**{REVIEWED: ""})


def _top_suspects(rows: pd.DataFrame, annotator: str | None) -> list[Suspect]:
    top = _shown_columns(rows[:MOST_SUSPECTS], annotator)
    suspects: list[Suspect] = top.astype(object).replace({np.nan: None}).to_dict("records")
    return suspects


def _summarise(
    tables: AuditTables, listed: pd.DataFrame | None, annotator: str | None, concepts_file: str
) -> AuditResult:
    """Build the audit's result from its `tables`, and from the concept values that are `listed` in `concepts_file`.

    `annotator` is the data's column of annotators, if it has one.
    """
    labels, concepts = tables.labels, tables.concepts
    result: dict[str, Any] = {"count": 0, "wrong": None, "disputed": None, "suspects": [], "concepts": None}
    if labels is not None:
        result["count"] = len(labels)
        result["suspects"] = _top_suspects(labels, annotator)
        if summaries.has_classes(labels):
            result.update(summaries.summarise_noise(labels, "label"))
            result["splits"] = {
                split: summaries.summarise_noise(rows, "label")
                for split, rows in labels.groupby("split", observed=True)
            }
            result["doubted_classes"] = summaries.doubted_classes(labels)
    if concepts is not None and listed is not None:
        result["concepts"] = {
            **summaries.summarise_concept_sample(concepts, sum(tables.concept_counts.values())),
            "file": concepts_file,
            "listed": len(listed),
            "suspects": _top_suspects(listed, annotator),
            "by_concept": summaries.noise_by_concept(concepts, tables.concept_counts),
        }
    result["judge"] = tables.judge
    result["folds"] = tables.folds
    result["annotator_column"] = annotator
    result["annotators"] = summaries.ranked_annotators(tables)
    return cast(AuditResult, result)


def _warn_of_incomplete_reviews(tables: AuditTables, result: AuditResult, emit: Emit) -> None:
    """Warn if a person has given verdicts, but too few of them on the random sample to narrow the range."""
    for rows, summary, noun in ((tables.labels, result, "labels"), (tables.concepts, result["concepts"], "concepts")):
        has_verdicts = rows is not None and "verdict" in rows and rows["verdict"].notna().any()
        if rows is None or summary is None or not has_verdicts or summary.get("reviewed") != 0:
            continue
        sample = sample_numbers(rows).dropna()
        done = rows["verdict"][sample.index].notna().sum()
        text = (
            f"The review of the {noun} does not give their total yet: it has {done} of the {len(sample)} random rows "
            f"of this data and split. Fill in the rows that have a number in the column {SPOT_CHECK}, from 1 upwards."
        )
        emit(Notice(text, warning=True))


def _analysis(name: str, tables: AuditTables, result: AuditResult) -> Analysis:
    """Return what the run stores of the audit: a table of the annotators or suspects, and a histogram of the scores."""
    rows = tables.concepts if tables.labels is None else tables.labels
    assert rows is not None
    metrics = {"mean_score": float(rows["score"].mean())}
    for prefix, summary in (("wrong", result), ("wrong_concepts", result["concepts"])):
        if summary is not None and "low" in summary:
            metrics[f"{prefix}_low"] = summary["low"] / summary["count"]
            metrics[f"{prefix}_high"] = summary["high"] / summary["count"]
    annotators = [
        {**annotator, "confusions": confusions_text(annotator["confusions"])}
        if "confusions" in annotator
        else annotator
        for annotator in result["annotators"]
    ]
    concept_suspects = result["concepts"]["suspects"] if result["concepts"] else []
    plot = partial(_score_histogram, rows["score"], f"{name}: how suspect the labels are")
    return Analysis(name, result, annotators or result["suspects"] or concept_suspects, [metrics], plot)


def _score_histogram(scores: pd.Series, title: str) -> Figure:
    figure, (axes,) = plots.new_figure(1, 6.5, 4, title)
    axes.hist(scores.to_numpy(), bins=40)
    axes.set(xlabel="score", ylabel="annotations")
    return figure
