"""Opens the data and the stored features on which a finished run is examined, and warns if they can mislead."""

import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from cbm_core.config import RunConfig
from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_core.ranks import Worker
from cbm_core.saved.model import read_card
from cbm_core.schema import Schema
from cbm_core.storage.files import Location, PathLike, is_writable, to_location
from cbm_distributed.launch.launcher import launcher_for
from cbm_distributed.launch.resources import Resources
from cbm_distributed.launch.shared_storage import run_after_checking_markers
from cbm_distributed.launch.tasks import Launch
from cbm_distributed.run_folder import RunFolder
from cbm_distributed.worker.stage_data import apply_subset
from cbm_jobs.common.terminal import terminal
from cbm_jobs.runs.seen_images import (
    refuse_untraced,
    training_images_before,
    training_images_of,
    without_training_images,
)
from cbm_shards.format.cache_space import cache_home
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.image_identity import content_keys
from cbm_shards.format.manifest import MANIFEST

T = TypeVar("T")


def make_launch(run: PathLike, dataset: Dataset, resources: Resources) -> Launch:
    """Return a function that runs a job on the workers, each of which first checks that it sees the run and the data.

    Args:
        run: The run's folder.
        dataset: The data that the job reads.
        resources: The workers, with their CPUs and GPUs.
    """
    local_files = [
        path for path in (to_location(run) / "model.json", dataset.folder / MANIFEST) if isinstance(path, Path)
    ]

    def launch(job: Callable[[Worker], T], emit: Emit) -> T:
        return launcher_for(resources).run(partial(run_after_checking_markers, local_files, job), emit)

    return launch


@contextmanager
def open_feature_store(run: RunFolder) -> Iterator[Location]:
    """Yield a writable folder for the stored stages of `run`, which is a temporary one if the run is read-only."""
    if store := permanent_store(run):
        yield store
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)


def permanent_store(run: RunFolder) -> Location | None:
    """Return the store that the run trained with, or else a folder inside the run, or None if neither is writable."""
    if run.store().is_dir() and is_writable(run.store()):
        return run.store()
    return run.path / "stages" if is_writable(run.path) else None


def open_run_data(run: PathLike, data: PathLike | None) -> tuple[Dataset, str]:
    """Open the data set `data`, or the one that `run` was trained on if `data` is None.

    Returns:
        The data set, and a suffix for the names of analyses on it. The suffix is "" for the data that the run was
        trained on, and tells any other data apart.

    Raises:
        UserError: If `data` is None, and the run's data is unknown, gone or changed.
    """
    run_record = RunFolder(to_location(run)).record()
    is_named_by_user = data is not None
    if data is None:
        if run_record is None or run_record.data is None:
            raise UserError(f"{run} does not say what it was trained on. Name the data with --data.")
        if not to_location(run_record.data).exists():
            raise UserError(f"{run} was trained on {run_record.data}, which is gone. Name its new place with --data.")
        data = run_record.data
    dataset = Dataset(data)
    fingerprint = dataset.manifest.fingerprint
    is_training_data = run_record is not None and fingerprint == run_record.settings.get("data.fingerprint")
    if not (is_named_by_user or is_training_data):
        raise UserError(f"{dataset.folder} has changed since {run} was trained on it. To use it anyway, pass --data.")
    dataset.verify(checksums=False)
    if (count := dataset.manifest.changed_images) and read_card(run).image_reading == "raw":
        warnings.warn(
            f"{run} was trained on data of format 1, which ignored transparency and TIFF tags. {count:,} images of "
            f"{dataset.folder} have them applied, so they look different from those that it knows.",
            stacklevel=1,
        )
    if is_training_data:
        return dataset, ""
    safe_name = re.sub(r"[^A-Za-z0-9_-]", "_", dataset.folder.name)[:40]
    return dataset, f"-{safe_name}-{fingerprint[:6]}"


def open_data_to_score(run: PathLike, data: PathLike | None, split: str | None, quiet: bool) -> tuple[Dataset, str]:
    """Open a data set to score a run on, without the val and test images that the model has trained on.

    Args:
        run: The run's folder.
        data: The data set, or None for the one that the run was trained on.
        split: A split that must have images left, or None.
        quiet: Show only warnings.

    Returns:
        The data set, and a suffix for the names of analyses on it, which is "" for the run's training data.

    Raises:
        UserError: If the data cannot be found, or the model has trained on every image of `split`.
    """
    folder = RunFolder(to_location(run))
    dataset, suffix = open_run_data(run, data)
    is_training_data = not suffix
    if split:
        dataset.split(split)  # raises if the data lacks it
    if split == "val" and is_training_data and read_card(run).config.retrain:
        raise UserError(f"{run} has trained on every val image, as retrain=true asks. Score the test split.")
    with terminal(quiet) as emit:
        if is_training_data:  # packing keeps its splits apart, so only the runs that this one started from matter
            seen = training_images_before(folder)
        else:
            seen = training_images_of(folder)
            refuse_untraced(seen)
        unseen = without_training_images(dataset, seen, permanent_store(folder) or cache_home(), emit)
    if split and split not in unseen.manifest.splits:
        raise UserError(f"{run} has trained on every {split} image of {dataset.folder}, so a score would mean nothing.")
    return unseen, suffix


def warn_if_model_labelled(model: Schema, data: Schema | None, emit: Emit) -> None:
    """Warn if the concepts were labelled by a vision-language model, and not by people.

    Args:
        model: The schema that the model was trained with.
        data: The schema of the data that it is scored on, if there is any.
        emit: Receives the warning.
    """
    if data and (note := data.labelling_note):
        emit(Notice(f"{note} Scores of concepts, and recorded values, are against that model's labels.", warning=True))
    elif note := model.labelling_note:
        emit(Notice(note, warning=True))


def warn_if_trained_on(run: PathLike, config: RunConfig, dataset: Dataset, split: str, emit: Emit) -> None:
    """Warn if a val or test split still holds images that the model has trained on.

    That happens with val after `retrain`, and with copies of an image in splits that packing did not check.

    Args:
        run: The run's folder.
        config: Its config.
        dataset: The data that is scored.
        split: The split that is scored. Train never draws a warning.
        emit: Receives the warning.
    """
    if split == "train":
        return
    try:
        training_data, _ = open_run_data(run, None)
    except UserError:  # that data is gone
        return
    trained_splits = ("train", "val") if config.retrain else ("train",)
    trained_samples = [apply_subset(training_data.samples(name), name, config) for name in trained_splits]
    scored, *trained = content_keys([dataset.samples(split), *trained_samples])
    if count := np.isin(scored, np.concatenate(trained)).sum():
        emit(Notice(f"The model was trained on {count:,} of these {len(scored):,} {split} images.", warning=True))
