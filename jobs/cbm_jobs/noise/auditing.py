"""`cbm audit`."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cbm_core.errors import UserError
from cbm_core.events import Notice
from cbm_core.saved.model import load_model
from cbm_core.storage.files import PathLike, locate
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.audit import AuditOptions
from cbm_jobs.analyses.analysis import Analysis, data_of, record
from cbm_jobs.noise import summaries
from cbm_jobs.noise.judging import Hardware, Tables, judged_tables, splits_named
from cbm_jobs.noise.table_files import REVIEWED, check_destination, replace_table
from cbm_jobs.output import plots
from cbm_jobs.output.audit_tables import confusions_text
from cbm_jobs.output.terminal import terminal
from cbm_shards.format.annotators import annotator_column

OF_LABELS = ["image", "label", "suggested", "score"]
OF_CONCEPTS = ["image", "concept", "value", "suggested", "score"]
MOST_SUSPECTS = 10


def audit(
    run: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    split: str = "train",
    annotator: str | None = None,
    folds: int | None = None,
    parallel: int | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write every label of a split to `out`, the most suspect first, and rank the annotators, the best first.

    If the model predicts concepts, their table goes beside `out`, with `-concepts` in its name.
    """
    model, path = load_model(run), locate(out)
    beside = path.parent / f"{path.name.removesuffix('.csv')}-concepts.csv" if model.predictor.predicts_label else path
    check_destination(path, "an audit")
    if model.predictor.predicts_concepts:
        check_destination(beside, "an audit")
    dataset, suffix = data_of(run, data)
    column = annotator_column(dataset.schema, annotator)
    options = AuditOptions(splits_named(dataset, split), column, folds, concepts=True)
    hardware = Hardware(parallel, workers, cpus_per_worker, gpus_per_worker)
    with terminal(quiet) as emit:
        tables = judged_tables(RunFolder(locate(run)), model, dataset, options, hardware, emit)
        if (rows := tables.concepts if tables.labels is None else tables.labels) is None:
            raise UserError(
                f"A {model.config.method.name} model predicts no label, and only real concepts, which are not audited."
            )
        more = [*["annotator"] * bool(column), "confidence", "split"]
        for place, own, columns in ((path, tables.labels, OF_LABELS), (beside, tables.concepts, OF_CONCEPTS)):
            if own is not None:
                replace_table(place, own[[*columns, *more]].assign(**{REVIEWED: ""}), "an audit")
        result = _result(tables, more, column, str(beside))
        name = f"audit-{split}{suffix}"
        plot = partial(plots.histogram, rows["score"].to_numpy(), "score", f"{name}: how suspect the labels are")
        series = [{"mean_score": float(rows["score"].mean())}]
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
    return result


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
