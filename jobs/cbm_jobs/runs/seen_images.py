"""Keeps track of the images that a model has trained on, so that it is never scored on them.

They include the images of the run that its `init_from` names, of the run before that one, and so on.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from cbm_core.config import RunConfig
from cbm_core.errors import UserError
from cbm_core.events import Emit, Notice
from cbm_core.saved.model import read_card
from cbm_core.storage.files import Location, check_format_version, to_location
from cbm_core.storage.tensor_files import load_with_metadata, save_tensors
from cbm_distributed.run_folder import RunFolder
from cbm_jobs.runs.unseen_layers import find_seen, without_seen
from cbm_shards.format.cache_space import cache_home
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.image_identity import SIGNATURE_BYTES, Signatures
from cbm_shards.format.row_checksums import row_checksums

FORMAT_VERSION = 1
FILE_NAME = "trained_on.safetensors"
IMAGES_ARE_NEW = "CBM_IMAGES_ARE_NEW"


class SeenImages(NamedTuple):
    """A set of training images, each known by a signature of its pixels."""

    signatures: Signatures
    unknown: tuple[str, ...] = ()  # the runs of the chain whose training images could not be found


NO_IMAGES = SeenImages(np.zeros((0, SIGNATURE_BYTES), np.uint8))


def inherited_training_images(config: RunConfig, candidate: Dataset | None = None) -> SeenImages:
    """Return the training images of the run that `config.init_from` names, and of the runs before that one.

    `candidate` is as for `training_images_of`.
    """
    if config.init_from is None or to_location(config.init_from).is_file():
        return NO_IMAGES
    return training_images_of(RunFolder(to_location(config.init_from)), candidate)


def training_images_of(run: RunFolder, candidate: Dataset | None = None) -> SeenImages:
    """Return the training images of a finished `run`, and of the runs that it started from.

    If the run has not stored them, they are read from its data. `candidate` is a data set that may be that data, moved.
    """
    if not (run.path / "model.json").is_file():  # an earlier run of a chain may have been deleted
        return NO_IMAGES._replace(unknown=(str(run.path),))
    trained, inherited = _read_stored(run)
    if trained is None and (dataset := _find_training_data(run, candidate)):
        trained = _training_images(dataset, read_card(run.path).config)
    if trained is None:
        return inherited._replace(unknown=(str(run.path), *inherited.unknown))
    return inherited._replace(signatures=np.concatenate([trained, inherited.signatures]))


def training_images_before(run: RunFolder) -> SeenImages:
    """Return the training images of the runs that a finished `run` started from, without those of `run` itself."""
    return _read_stored(run)[1]


def save_training_images(run: RunFolder, config: RunConfig, dataset: Dataset, inherited: SeenImages) -> None:
    """Store in a run's folder which images it trains on, and which rows it is scored on.

    Old data sets have no signatures. Those would cost a pass over all images, so they are made only when needed.

    Args:
        run: A run that has begun.
        config: Its config, which may choose a subset of the data.
        dataset: Its data, without the val and test images that are `inherited`.
        inherited: The training images of the runs that it starts from.
    """
    tensors = {"inherited": torch.from_numpy(inherited.signatures)}
    if dataset.has_signatures("train"):
        tensors["trained"] = torch.from_numpy(_training_images(dataset, config))
    metadata = {"format_version": str(FORMAT_VERSION), "unknown": json.dumps(inherited.unknown)}
    save_tensors(run.path / FILE_NAME, tensors, metadata)
    if (record := run.record()) and record.settings["data.fingerprint"] != dataset.manifest.fingerprint:
        run.write_record(record.model_copy(update={"scored_on": row_checksums(dataset)}))


def refuse_untraced(seen: SeenImages) -> None:
    """Raise if `seen` lacks a run's images because its data is gone. They could now be in val or test."""
    if os.environ.get(IMAGES_ARE_NEW) == "1":
        return
    for run in seen.unknown:
        if (record := RunFolder(to_location(run)).record()) and record.data:
            raise UserError(
                f"{run} was trained on {record.data}, which is gone or has changed. So its training images may be in "
                "this val or test split, and make the scores too high. Put that data back, or train the run again. "
                f"If you are sure that it trained on none of these val and test images, set {IMAGES_ARE_NEW}=1."
            )


def without_training_images(dataset: Dataset, seen: SeenImages, store: Location, emit: Emit) -> Dataset:
    """Return a data set without the val and test images that a model has trained on.

    Args:
        dataset: The data to score on.
        seen: The model's training images.
        store: Where to write the layer that leaves them out.
        emit: Gets a notice of how many are left out.

    Returns:
        `dataset` itself if it has none of them, and otherwise the layer.
    """
    for run in seen.unknown:
        text = f"{run} does not say which images it trained on."
        emit(Notice(f"{text} Scores are too high if some of those are in val or test.", warning=True))
    if not (found := find_seen(dataset, seen.signatures)):
        return dataset
    for split, is_seen in found.items():
        text = f"The model has already trained on {is_seen.sum():,} of the {len(is_seen):,} {split} images"
        emit(Notice(f"{text}, so no score counts them.", warning=bool(is_seen.all())))
    # A layer in a bucket cannot refer to a local data set.
    is_out_of_reach = isinstance(dataset.folder, Path) and not isinstance(store, Path)
    return without_seen(dataset, found, cache_home() if is_out_of_reach else store)


def _training_images(dataset: Dataset, config: RunConfig) -> Signatures:
    """Return the signatures of the images of `dataset` that a run with this `config` trains on."""
    parts = [dataset.unlabelled.signatures("train")] if dataset.unlabelled else []
    for split in ("train", "val") if config.retrain else ("train",):
        parts.append(dataset.signatures(split)[dataset.samples(split).subset_positions(config.subset, config.seed)])
    return np.concatenate(parts)


def _read_stored(run: RunFolder) -> tuple[Signatures | None, SeenImages]:
    """Return the training images of `run` itself, or None if it has not stored them, and those that it inherits."""
    if not (path := run.path / FILE_NAME).is_file():
        return None, inherited_training_images(read_card(run.path).config)
    tensors, metadata = load_with_metadata(path)
    check_format_version(path, {"format_version": int(metadata["format_version"])}, FORMAT_VERSION)
    inherited = SeenImages(tensors["inherited"].numpy(), tuple(json.loads(metadata["unknown"])))
    return tensors["trained"].numpy() if "trained" in tensors else None, inherited


def _find_training_data(run: RunFolder, candidate: Dataset | None) -> Dataset | None:
    """Return the data that `run` trained on, if that is `candidate` or is unchanged in its old place."""
    if (record := run.record()) is None or record.data is None:
        return None
    if candidate and candidate.manifest.fingerprint == record.settings["data.fingerprint"]:
        return candidate
    try:
        dataset = Dataset(record.data)
    except UserError:
        return None
    return dataset if dataset.manifest.fingerprint == record.settings["data.fingerprint"] else None
