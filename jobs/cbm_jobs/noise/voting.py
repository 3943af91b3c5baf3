"""`cbm consensus`."""

from typing import Any

import numpy as np
import pandas as pd
import torch

from cbm_core.errors import UserError, check_choice
from cbm_core.events import Emit, Notice
from cbm_core.noise.agreement import agreement
from cbm_core.noise.answers import Question
from cbm_core.noise.verdicts import judge_answers
from cbm_core.saved.model import load_model
from cbm_core.storage.files import PathLike, locate
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.audit import AuditOptions
from cbm_jobs.noise.judging import Hardware, judged_tables, splits_named
from cbm_jobs.noise.summaries import warn_of_doubts
from cbm_jobs.noise.table_files import check_destination, replace_table
from cbm_jobs.output.terminal import terminal
from cbm_shards.format.annotators import annotator_codes, annotator_column, annotators_of
from cbm_shards.format.dataset import Dataset

METHODS = ("dawid-skene", "majority")
COLUMNS = ["image", "label", "confidence", "labels", "agreeing", "split"]


def consensus(
    data: PathLike,
    out: PathLike,
    *,
    method: str = "dawid-skene",
    run: PathLike | None = None,
    split: str = "train",
    annotator: str | None = None,
    folds: int | None = None,
    parallel: int | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write one label for each image to `out`, the least sure first. A `run` adds its model as one more voice."""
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
    if run is None and all(dataset.split(name).rows == dataset.split(name).images for name in splits):
        raise UserError("Every image has one label, so there is nothing to weigh. --run RUN adds a model's voice.")

    with terminal(quiet) as emit:
        if run is None:
            chosen = [
                _by_majority(dataset, name) if method == "majority" else _by_records(dataset, name, column)
                for name in splits
            ]
        else:
            hardware = Hardware(parallel, workers, cpus_per_worker, gpus_per_worker)
            chosen = _with_the_model(dataset, run, AuditOptions(splits, column, folds, False), hardware, emit)
        table = pd.concat([_described(dataset, *own) for own in zip(splits, chosen, strict=True)], ignore_index=True)
        table = table.sort_values("confidence", kind="stable").astype({"image": "category", "label": "category"})
        replace_table(path, table[COLUMNS], "a consensus")
        if (ties := int(table["is_tied"].sum())) and method == "majority":
            emit(Notice(f"{ties:,} images have a tie, which goes to the class that is given most often overall.", True))
    rows = dataset.samples(splits[0]).annotations
    return {
        "method": method if run is None else "model",
        "images": len(table),
        "wrong": None if method == "majority" else float((1 - table["confidence"]).sum()),
        "overruled": int((table["agreeing"] < table["most"]).sum()),
        "agreement": agreement(rows.images, rows.label),
        "least_sure": table[COLUMNS][:10].astype(object).to_dict("records"),
    }


def _votes(dataset: Dataset, split: str) -> pd.DataFrame:
    """For each image, its classes with the most votes first."""
    rows = dataset.samples(split).annotations
    votes = pd.DataFrame({"sample": rows.images, "code": rows.label}).value_counts(sort=False).reset_index()
    votes["overall"] = np.bincount(rows.label)[votes["code"]]
    return votes.sort_values(["sample", "count", "overall", "code"], ascending=[True, False, False, True])


def _by_majority(dataset: Dataset, split: str) -> pd.DataFrame:
    first = _votes(dataset, split).drop_duplicates("sample")
    shares = first["count"].to_numpy() / np.diff(dataset.samples(split).annotations.first_row)
    return _chosen(dataset, first["code"].to_numpy(), shares)


def _by_records(dataset: Dataset, split: str, column: str | None) -> pd.DataFrame:
    rows, classes = dataset.samples(split).annotations, len(dataset.schema.label.classes)
    given = torch.from_numpy(rows.label).long()
    prior = (given.bincount(minlength=classes) + 1.0).log().expand(dataset.split(split).images, -1)
    found = judge_answers(
        [Question(prior, given)], annotators_of(rows, dataset.schema, column, annotator_codes(dataset, split, column))
    )
    return _chosen(dataset, found.likeliest[:, 0].numpy(), found.chances[:, 0].numpy())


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


def _described(dataset: Dataset, split: str, chosen: pd.DataFrame) -> pd.DataFrame:
    rows, votes = dataset.samples(split).annotations, _votes(dataset, split)
    codes, most = (
        pd.Index(dataset.schema.label.classes).get_indexer(chosen["label"]),
        votes.groupby("sample")["count"].max(),
    )
    return chosen.assign(
        image=dataset.image_names(split).to_pylist(),
        labels=np.diff(rows.first_row),
        agreeing=np.bincount(rows.images, rows.label == codes[rows.images]).astype(int),
        split=split,
        most=most,
        is_tied=np.bincount(votes["sample"], votes["count"] == most.to_numpy()[votes["sample"]]) > 1,
    )
