"""`cbm label-next`."""

from collections.abc import Mapping
from functools import partial
from typing import NotRequired, TypedDict

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from cbm_core.answers.concept_values import decode_values
from cbm_core.errors import UserError
from cbm_core.events import Notice
from cbm_core.saved.model import load_model
from cbm_core.saved.run_address import find_run
from cbm_core.schema import schema_for_scoring
from cbm_core.storage.files import Location, to_location, write_text
from cbm_core.storage.spreadsheets import as_csv
from cbm_distributed.launch.resources import resolve_resources
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.analyses.run_data import make_launch, open_feature_store, open_run_data
from cbm_jobs.analyses.worker import measure_concept_uncertainty
from cbm_jobs.common.label_studio import Control, ReviewTask, check_project_folder, write_project
from cbm_jobs.common.parameter_types import DataPath, OutputFile, OutputFolder, RunPath
from cbm_jobs.common.terminal import terminal
from cbm_shards.format.dataset import Dataset

CANNOT_TELL = "cannot tell"

ImageToLabel = TypedDict(
    "ImageToLabel",
    {
        "image": str,  # The image's name in the data set.
        "doubt": float,  # How unsure the model is of the image's unknown concepts, averaged over all its concepts.
        "class": NotRequired[str],  # The image's class, if the label has classes.
        "labelled_in_class": NotRequired[int],  # How many images' worth of concepts are known in that class.
    },
)


def label_next(
    run: RunPath,
    out: OutputFile,
    *,
    images: int = 50,
    data: DataPath | None = None,
    label_studio: OutputFolder | None = None,
    workers: int = 1,
    cpus_per_worker: int | None = None,
    gpus_per_worker: float | None = None,
    quiet: bool = False,
) -> list[ImageToLabel]:
    """Write a table to fill in, with the training images whose concepts would teach the model most.

    The class with the fewest known values goes next, with its image that the model is least sure of.

    Args:
        run: A finished run's folder, a sweep's folder for its winner, or an MLflow address such as models:/birds/1.
        out: The CSV file to write, which must not exist. Fill it in, and give it to cbm pack as --image-concepts.
        images: How many images to list.
        data: The packed data set whose training images are listed. By default, the run's own data.
        label_studio: A folder that gets the same images as tasks for Label Studio, with the model's values filled in,
            and their labelling config. Give its JSON export to cbm pack as --image-concepts.
        workers: The number of data-parallel workers. More than one runs on Ray Train.
        cpus_per_worker: The CPU cores of each worker. By default, an equal share of the machine's cores.
        gpus_per_worker: The GPUs of each worker. By default 1 if this machine has a GPU, and otherwise 0.
        quiet: Print only warnings.

    Returns:
        The listed images, the most useful first.

    Raises:
        UserError: If `out` exists, the model predicts no concepts, or no concept is unknown.
    """
    run = find_run(run)
    model = load_model(run)
    path = to_location(out)
    if images < 1:
        raise UserError(f"--images must be at least 1, not {images}.")
    if path.exists():
        raise UserError(f"{out} exists, and may hold someone's answers. Choose another --out.")
    if label_studio is not None:
        check_project_folder(to_location(label_studio))
    if not model.predictor.predicts_concepts:
        raise UserError(f"A {model.config.method.name} model predicts no concepts. Train sequential on those you have.")
    packed = open_run_data(run, data)[0]
    folder = packed.folder
    schema = schema_for_scoring(model.schema, packed.schema, with_concepts=True)
    if not schema.concepts:
        raise UserError(f"{folder} has no concepts. Label a few images of each class first.")
    dataset = Dataset(folder, schema)
    rows = dataset.samples("train").annotations
    known = np.fmax.reduceat(rows.concepts, rows.first_row[:-1])  # (images, k), from any of an image's rows
    is_unknown = np.isnan(known)
    if not is_unknown.any():
        raise UserError(
            "Every concept of every training image has a value. To correct those of a class or of a model, answer in "
            "`cbm report --split train`, and give the saved answers to --image-concepts or to `cbm concepts --answers`."
        )
    resources = resolve_resources(workers, cpus_per_worker, gpus_per_worker)
    with terminal(quiet) as emit, open_feature_store(RunFolder(to_location(run))) as store:
        doubts, likeliest = make_launch(run, dataset, resources)(
            partial(measure_concept_uncertainty, to_location(run), folder, schema, store), emit
        )

    classes = schema.label.classes
    label = rows.strata[rows.first_row[:-1]]
    chosen = _rank_images(np.zeros_like(label) if schema.label.is_real else label, is_unknown, doubts.numpy())[:images]
    names = dataset.image_names("train").take(chosen.index.to_numpy()).to_pylist()
    empty_cells = dict.fromkeys(concept.name for concept in schema.concepts)
    table = []
    listed = []
    for name, (sample, row) in zip(names, chosen.iterrows(), strict=True):
        table.append({"image": name, **empty_cells, **decode_values(known[sample].tolist(), schema.concepts)})
        image: ImageToLabel = {"image": name, "doubt": float(row["doubt"])}
        if classes:
            image["class"] = classes[label[sample]]
            image["labelled_in_class"] = round(row["known_in_class"])
        listed.append(image)
    write_text(path, as_csv(table))
    if label_studio is not None:
        samples = chosen.index.to_numpy()
        values = np.where(is_unknown[samples], likeliest.numpy()[samples], known[samples])
        with terminal(quiet) as emit:
            emit(
                Notice(_write_tasks(to_location(label_studio), dataset, dict(zip(samples, names, strict=True)), values))
            )
    return listed


def _write_tasks(folder: Location, dataset: Dataset, names: Mapping[int, str], values: NDArray[np.float32]) -> str:
    """Write a task for each of the training images that `names` has by position, with these (images, k) `values`."""
    concepts = dataset.schema.concepts
    controls = []
    for concept in concepts:
        choices = list(dict.fromkeys([*(concept.categories or ("yes", "no")), CANNOT_TELL]))
        controls.append(Control(concept.name, concept.name, None if concept.kind == "real" else choices))
    tasks = []
    for (sample, name), codes in zip(names.items(), values, strict=True):
        suggestions = decode_values(codes.tolist(), concepts)
        suggestions |= {c.name: "yes" if suggestions[c.name] else "no" for c in concepts if c.kind == "binary"}
        tasks.append(ReviewTask("train", sample, name, {"image": name}, suggestions))
    return write_project(folder, "next", dataset, controls, tasks)


def _rank_images(label: NDArray[np.int64], is_unknown: NDArray[np.bool_], doubts: NDArray[np.float32]) -> pd.DataFrame:
    """Return the images that have unknown concepts, the most useful first. The index is an image's position.

    `label` has each image's class, and `is_unknown` and `doubts` are (images, k).
    """
    table = pd.DataFrame({"class": label, "known": 1 - is_unknown.mean(1), "doubt": (doubts * is_unknown).mean(1)})
    table["known_in_class"] = table.groupby("class")["known"].transform("sum")
    table = table[is_unknown.any(1)].sort_values("doubt", ascending=False, kind="stable")
    table["turn"] = table["known_in_class"].round() + table.groupby("class").cumcount()
    return table.sort_values("turn", kind="stable")
