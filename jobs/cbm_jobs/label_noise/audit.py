"""`cbm audit`."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, cast

import numpy as np
import pandas as pd

from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice, ignore
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.storage.files import Location, listed, locate
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import Analysis, data_of, data_to_score, record
from cbm_jobs.common import plots
from cbm_jobs.common.parameter_types import Column, DataPath, InputFile, OutputFile, RunPath, Shown
from cbm_jobs.common.terminal import terminal
from cbm_jobs.label_noise import summaries
from cbm_jobs.label_noise.display import confusions_text
from cbm_jobs.label_noise.judging import Hardware, Tables, judged_tables, splits_named
from cbm_jobs.label_noise.output_files import REVIEWED, SPOT_CHECK, check_destination, is_replaceable, replace_table
from cbm_jobs.label_noise.results import AuditResult
from cbm_jobs.label_noise.returned_tables import TableFile
from cbm_jobs.label_noise.spot_checks import read_review, sample_numbers, with_verdicts
from cbm_jobs.label_noise.worker import AuditOptions
from cbm_shards.format.annotators import annotator_column
from cbm_shards.format.dataset import Dataset

OF_LABELS = ["image", "label", "suggested", "score"]
OF_CONCEPTS = ["image", "concept", "value", "suggested", "score"]
MOST_SUSPECTS = 10


def audit(
    run: RunPath,
    out: OutputFile,
    *,
    data: DataPath | None = None,
    split: Literal["train", "val", "test", "all"] = "train",
    reviewed: InputFile | Sequence[InputFile] = (),
    sheet: Annotated[str, Shown("NAME")] | None = None,
    encoding: Annotated[str, Shown("NAME")] | None = None,
    decimal: Annotated[str, Shown("MARK")] | None = None,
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
    model, path = load_model(run), locate(out)
    beside = path.parent / f"{path.name.removesuffix('.csv')}-concepts.csv" if model.predictor.predicts_label else path
    dataset, suffix = data_to_score(run, data, None, quiet)
    whole = data_of(run, data)[0]  # a review may also name images that this run cannot judge
    places = [path, beside] if model.predictor.predicts_concepts and beside != path else [path]
    files = [TableFile(file, sheet, encoding, decimal) for file in listed(reviewed)]
    column = annotator_column(dataset.schema, annotator)
    options = AuditOptions(splits_named(dataset, split), column, folds, concepts=True)
    hardware = Hardware(parallel, workers, cpus_per_worker, gpus_per_worker)
    with terminal(quiet) as emit:
        reviews = [read_review(file, whole, emit) for file in files]
        for place in places:  # before the long part, so that a typing mistake is refused at once
            _review_at(place, whole, ignore)
        tables = judged_tables(RunFolder(locate(run)), model, dataset, options, hardware, emit)
        if (rows := tables.concepts if tables.labels is None else tables.labels) is None:
            raise UserError(
                f"A {model.config.method.name} model predicts no label, and only real concepts, which are not audited."
            )
        more = [*["annotator"] * bool(column), "confidence", "split"]
        kept = {place: review for place in places if (review := _review_at(place, whole, emit)) is not None}
        for place, table, columns in ((path, tables.labels, OF_LABELS), (beside, tables.concepts, OF_CONCEPTS)):
            if table is not None and place not in kept:
                replace_table(place, _for_review(table, [*columns, *more]), "an audit")
        for place in kept:
            text = f"{place} holds a review, so it is read and left as it is, with its earlier scores."
            emit(Notice(f"{text} For a new table, choose another --out, and pass this one as --reviewed."))
        reviews += kept.values()
        tables = tables._replace(
            labels=with_verdicts(tables.labels, reviews), concepts=with_verdicts(tables.concepts, reviews)
        )
        result = _result(tables, more, column, str(beside))
        _warn_of_unused_reviews(tables, result, emit)
        name = f"audit-{split}{suffix}"
        plot = partial(plots.histogram, rows["score"].to_numpy(), "score", f"{name}: how suspect the labels are")
        series = [{"mean_score": float(rows["score"].mean()), **_shares(result)}]
        flat = [
            {k: confusions_text(v) if k == "confusions" else v for k, v in row.items()} for row in result["annotators"]
        ]
        record(
            Analysis(name, result, flat or result["suspects"] or result["concepts"]["suspects"], series, plot),
            run,
            emit,
        )
        if column and not annotator:
            emit(Notice(f"The annotators are taken from the column {column}. --annotator names another."))
        if not column and any(feature.categories for feature in dataset.schema.privileged):
            emit(Notice("To rank the annotators too, name their column with --annotator."))
        if dataset.schema.concepts and not model.predictor.predicts_concepts:
            emit(Notice("To audit the concepts too, use a run that predicts them, such as one of `sequential`."))
        summaries.warn_of_doubts(tables, emit)
    return cast(AuditResult, result)


def _review_at(path: Location, dataset: Dataset, emit: Emit) -> pd.DataFrame | None:
    """The verdicts in the table that we are about to write, or None if it may be replaced. Anything else is refused."""
    if is_replaceable(path):
        return None
    try:
        review = read_review(TableFile(path), dataset, emit)
    except UserError as error:
        raise UserError(
            f"{path} exists, and is not an audit as it was written. Choose another --out, or make it a review that "
            f"can be read.\n{error}"
        ) from None
    if review.empty:
        check_destination(path, "an audit")
    return review


def _for_review(rows: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
    """A real label is never simply right or wrong, so it has no random sample."""
    marks = {SPOT_CHECK: sample_numbers(rows)} if "random" in rows else {}
    return rows[columns].assign(**marks, **{REVIEWED: ""})


def _warn_of_unused_reviews(tables: Tables, result: dict[str, Any], emit: Emit) -> None:
    for rows, size, noun in ((tables.labels, result, "labels"), (tables.concepts, result["concepts"], "concepts")):
        if rows is None or size.get("reviewed") != 0 or "verdict" not in rows or rows["verdict"].isna().all():
            continue
        numbers = sample_numbers(rows).dropna()
        done = rows["verdict"][numbers.index].notna().sum()
        text = (
            f"The review of the {noun} does not give their total yet: it has {done} of the {len(numbers)} random rows "
            f"of this data and split. Fill in those that the column {SPOT_CHECK} numbers, from 1 upwards."
        )
        emit(Notice(text, warning=True))


def _shares(result: dict[str, Any]) -> dict[str, float]:
    """The ranges, for MLflow."""
    sizes = {"wrong": result, "wrong_concepts": result["concepts"] or {}}
    return {
        f"{name}_{end}": size[end] / size["count"]
        for name, size in sizes.items()
        for end in ("low", "high")
        if end in size
    }


def _result(tables: Tables, more: list[str], column: str | None, concepts_file: str) -> dict[str, Any]:
    labels, concepts = tables.labels, tables.concepts
    result: dict[str, Any] = {"count": 0, "wrong": None, "disputed": None, "suspects": [], "concepts": None}
    if labels is not None:
        result |= {"count": len(labels), "suspects": _first(labels[[*OF_LABELS, *more]])}
        if summaries.has_classes(labels):
            result |= summaries.size_of_the_problem(labels, "label")
            splits = {
                name: summaries.size_of_the_problem(own, "label")
                for name, own in labels.groupby("split", observed=True)
            }
            result |= {"splits": splits, "doubted_classes": summaries.doubted_classes(labels)}
    if concepts is not None:
        result["concepts"] = {
            **summaries.size_of_the_problem(concepts, "value"),
            "file": concepts_file,
            "suspects": _first(concepts[[*OF_CONCEPTS, *more]]),
            "by_concept": summaries.by_concept(concepts),
        }
    annotators = {"annotator_column": column, "annotators": summaries.ranked_annotators(tables)}
    return {**result, "judge": tables.judge, "folds": tables.folds, **annotators}


def _first(rows: pd.DataFrame) -> summaries.Rows:
    first: summaries.Rows = rows[:MOST_SUSPECTS].astype(object).replace({np.nan: None}).to_dict("records")
    return first
