"""`cbm label-next`."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from cbm_core.answers.concept_values import as_given
from cbm_core.errors import UserError
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import locate, write_text
from cbm_core.storage.spreadsheets import as_csv
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.analysis import data_of, feature_store, launch_for
from cbm_jobs.analyses.worker import doubts_run
from cbm_jobs.common.parameter_types import DataPath, OutputFile, RunPath
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.dataset import Dataset


def label_next(
    run: RunPath,
    out: OutputFile,
    *,
    images: int = 50,
    data: DataPath | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> list[dict[str, Any]]:
    """Write a table to fill in, of the training images whose concepts would teach most. Return them in that order.

    The class with the fewest known values goes next, with the image that the model is least sure of.
    """
    run = find_run(run)
    model, path = load_model(run), locate(out)
    if images < 1:
        raise UserError(f"--images must be at least 1, not {images}.")
    if path.exists():
        raise UserError(f"{out} exists, and may hold someone's answers. Choose another --out.")
    if not model.predictor.predicts_concepts:
        raise UserError(f"A {model.config.method.name} model predicts no concepts. Train sequential on those you have.")
    packed = data_of(run, data)[0]
    folder, schema = packed.folder, schema_for_scoring(model.schema, packed.schema, with_concepts=True)
    if not schema.concepts:
        raise UserError(f"{folder} has no concepts. Label a few images of each class first.")
    dataset = Dataset(folder, schema)
    rows = dataset.samples("train").annotations
    known = np.fmax.reduceat(rows.concepts, rows.first_row[:-1])  # any of an image's rows will do
    is_unknown = np.isnan(known)
    if not is_unknown.any():
        raise UserError(
            "Every concept of every training image has a value. To correct those of a class or of a model, answer in "
            "`cbm report --split train`, and give the saved answers to --image-concepts or to `cbm concepts --answers`."
        )
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    with terminal(quiet) as emit, feature_store(RunFolder(locate(run))) as store:
        doubts = launch_for(run, dataset, resources)(partial(doubts_run, locate(run), folder, schema, store), emit)

    label = rows.label[rows.first_row[:-1]]
    table = pd.DataFrame({"class": label * bool(schema.label.classes), "known": 1 - is_unknown.mean(1)})
    table["doubt"] = (doubts.numpy() * is_unknown).mean(1)
    table["of_class"] = table.groupby("class")["known"].transform("sum")
    table = table[is_unknown.any(1)].sort_values("doubt", ascending=False, kind="stable")
    table["turn"] = table["of_class"].round() + table.groupby("class").cumcount()
    chosen = table.sort_values("turn", kind="stable")[:images]

    names, blank = (
        dataset.image_names("train").take(chosen.index.to_numpy()).to_pylist(),
        {c.name: None for c in schema.concepts},
    )
    given = (as_given(known[n].tolist(), schema.concepts) for n in chosen.index)
    write_text(path, as_csv([{"image": name, **blank, **own} for name, own in zip(names, given, strict=True)]))
    return [
        {"image": name, "doubt": float(row["doubt"])}
        | (
            {"class": classes[label[n]], "labelled_in_class": round(row["of_class"])}
            if (classes := schema.label.classes)
            else {}
        )
        for name, (n, row) in zip(names, chosen.iterrows(), strict=True)
    ]
