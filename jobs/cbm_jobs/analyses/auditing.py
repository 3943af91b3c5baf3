"""`cbm audit`."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cbm_core.errors import UserError, some, suggest
from cbm_core.evaluation.label_audit import judge_classes, judge_values
from cbm_core.events import Emit, Notice
from cbm_core.saved.model import SavedModel, load_model
from cbm_core.schema import Label, Schema, schema_for_scoring
from cbm_core.storage.files import Location, PathLike, atomic, local_copy, locate
from cbm_core.storage.spreadsheets import RowsEndingInLineFeeds, inert
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.worker.analyses import audit_run
from cbm_jobs.analyses.analysis import Analysis, data_of, launch_for, record
from cbm_jobs.output import plots
from cbm_jobs.output.terminal import terminal
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.source import NAMES_AN_ANNOTATOR, privileged_column

COLUMNS = ["image", "label", "suggested", "score"]
MOST_SUSPECTS = 10
MEMORISED = 0.99
WEAK = 0.02


def audit(
    run: PathLike,
    out: PathLike,
    *,
    data: PathLike | None = None,
    split: str = "train",
    annotator: str | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write every label of a split to `out`, the most suspect first, and rank the annotators, the best first."""
    model, path = load_model(run), locate(out)
    if not model.predictor.predicts_label:
        raise UserError(f"A {model.config.method.name} model predicts no label, so it cannot judge any.")
    _check_destination(path)
    dataset, suffix = data_of(run, data)
    dataset.split(split)
    label, column = model.schema.label, annotator_column(dataset.schema, annotator)
    launch = launch_for(run, dataset, resolve_resources(workers, cpus_per_worker, gpus_per_worker))
    with terminal(quiet) as emit:
        rows = judged_rows(locate(run), model, dataset, split, column, launch, emit)
        ranked = rows[[*COLUMNS, *(["annotator"] if column else [])]]
        with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
            texts = {name: ranked[name].map(inert, na_action="ignore") for name in ranked.select_dtypes("category")}
            ranked.assign(**texts).to_csv(RowsEndingInLineFeeds(file), index=False, lineterminator="\r\n")
        result = {
            "count": len(rows),
            "disputed": None if label.is_real else int((rows["suggested"] != rows["label"]).sum()),
            "suspects": ranked[:MOST_SUSPECTS].astype(object).replace({np.nan: None}).to_dict("records"),
            "annotator_column": column,
            "annotators": ranked_annotators(rows, label),
        }
        name = f"audit-{split}{suffix}"
        plot = partial(plots.histogram, rows["score"].to_numpy(), "score", f"{name}: how suspect the labels are")
        series = [{"mean_score": float(rows["score"].mean())}]
        record(Analysis(name, result, result["annotators"] or result["suspects"], series, plot), run, emit)
        if column and not annotator:
            emit(Notice(f"The annotators are taken from the column {column}. --annotator names another."))
        if not column and any(feature.categories for feature in dataset.schema.privileged):
            emit(Notice("To rank the annotators too, name their column with --annotator."))
        warn_of_a_poor_judge(rows, label, split == "train" and not suffix, emit)
    return result


def warn_of_a_poor_judge(rows: pd.DataFrame, label: Label, was_trained_on: bool, emit: Emit) -> None:
    if not label.is_real and rows["agrees"].mean() < rows["label"].value_counts(normalize=True).max() + WEAK:
        emit(Notice("The model is hardly better than guessing one class, so it is a poor judge.", warning=True))
    if was_trained_on and rows["agrees"].mean() > MEMORISED:
        text = "The model agrees with nearly every label that it was trained on, and may have memorised wrong ones."
        emit(Notice(f"{text} A run with fewer epochs judges them better.", warning=True))


def _check_destination(path: Location) -> None:
    """An earlier audit may be replaced, but not the table of labels by a slip."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. --out names the CSV file to write.")
    if path.is_file() and path.stat().st_size:
        with local_copy(path) as copy, copy.open("rb") as file:
            if file.readline(100).removesuffix(b"\n").removesuffix(b",annotator") != ",".join(COLUMNS).encode():
                raise UserError(f"{path} exists, and is not an audit as it was written. Choose another --out.")


def annotator_column(schema: Schema, stated: str | None) -> str | None:
    names = [column.name for column in schema.privileged if column.categories]
    if stated is not None and stated not in names:
        hint = suggest(stated, names) if names else "It has none: pack it with --privileged."
        raise UserError(f"--annotator: the data has no categorical privileged column {stated!r}. {hint}")
    likely = [stated] if stated else list(filter(NAMES_AN_ANNOTATOR.fullmatch, names))
    if len(likely) > 1:
        raise UserError(f"Any of {some(likely)} may be the annotators' column. Name it with --annotator.")
    return likely[0] if likely else None


def judged_rows(
    run: Location, model: SavedModel, dataset: Dataset, split: str, column: str | None, launch: Launch, emit: Emit
) -> pd.DataFrame:
    """Every annotation row, the most suspect first."""
    schema = schema_for_scoring(model.schema, dataset.schema, with_concepts=False)
    opinions = launch(partial(audit_run, run, dataset.folder, schema, split), emit)
    stored, label = dataset.rows(split), schema.label
    rows = stored.select(["label", "source_row"]).to_pandas()
    rows["image"] = pd.Categorical.from_codes(opinions["image"], dataset.image_names(split).to_pylist())
    rows["annotator"] = stored[privileged_column(column)].to_pandas() if column else None
    rows["agrees"] = opinions["predicted"] == opinions["label"]
    if label.is_real:
        rows["suggested"], rows["score"] = judge_values(opinions, label.std)
    else:
        codes = pd.factorize(rows["annotator"], use_na_sentinel=False)[0]
        suggested, rows["score"] = judge_classes(opinions, codes, len(label.classes))
        rows["suggested"] = pd.Categorical.from_codes(suggested, label.classes)
        rows["label"] = rows["label"].cat.set_categories(label.classes)
    return rows.sort_values(["score", "source_row"], ascending=[False, True])


def ranked_annotators(rows: pd.DataFrame, label: Label) -> list[dict[str, Any]]:
    measures = {"rows": ("score", "size"), "mean_score": ("score", "mean")}
    measures |= {} if label.is_real else {"model_agreement": ("agrees", "mean")}
    table = rows.groupby("annotator", observed=True).agg(**measures).sort_values("mean_score", kind="stable")
    ranked: list[dict[str, Any]] = table.reset_index().to_dict("records")
    return ranked
