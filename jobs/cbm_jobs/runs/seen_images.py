"""Which images a model has trained on, itself or through `init_from`, and data for scoring it without them."""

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
from cbm_core.storage.files import Location, check_version, locate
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
    signatures: Signatures
    unknown: tuple[str, ...] = ()  # the runs of the chain whose training images could not be found


NOTHING = SeenImages(np.zeros((0, SIGNATURE_BYTES), np.uint8))


def seen_before(config: RunConfig, at_hand: Dataset | None = None) -> SeenImages:
    """The images that the run named by `init_from`, and each run before it, has trained on. See `seen_by`."""
    if config.init_from is None or locate(config.init_from).is_file():
        return NOTHING
    return seen_by(RunFolder(locate(config.init_from)), at_hand)


def seen_by(run: RunFolder, at_hand: Dataset | None = None) -> SeenImages:
    """The images that a finished run, and each run before it, has trained on.

    A run that has not noted them is traced through its data, which may be the data set `at_hand`, in a new place.
    """
    if not (run.path / "model.json").is_file():  # an earlier run of a chain may have been deleted
        return NOTHING._replace(unknown=(str(run.path),))
    trained, inherited = _read(run)
    if trained is None and (dataset := _data_of(run, at_hand)):
        trained = _training_images(dataset, read_card(run.path).config)
    if trained is None:
        return inherited._replace(unknown=(str(run.path), *inherited.unknown))
    return inherited._replace(signatures=np.concatenate([trained, inherited.signatures]))


def inherited_by(run: RunFolder) -> SeenImages:
    """The images that the runs before a finished run have trained on."""
    return _read(run)[1]


def save_seen(run: RunFolder, config: RunConfig, dataset: Dataset, inherited: SeenImages) -> None:
    """Note in a run that has begun what it trains on and inherits, and which rows of `dataset` it is scored on.

    If the data stores no signatures, they would cost a pass over its images, so `seen_by` makes them only when needed.
    """
    tensors = {"inherited": torch.from_numpy(inherited.signatures)}
    if dataset.has_signatures("train"):
        tensors["trained"] = torch.from_numpy(_training_images(dataset, config))
    metadata = {"format_version": str(FORMAT_VERSION), "unknown": json.dumps(inherited.unknown)}
    save_tensors(run.path / FILE_NAME, tensors, metadata)
    if (record := run.record()) and record.settings["data.fingerprint"] != dataset.manifest.fingerprint:
        run.write_record(record.model_copy(update={"scored_on": row_checksums(dataset)}))


def refuse_untraced(seen: SeenImages) -> None:
    """Raise if a run's training images are unknown because its data is gone, since val and test may now hold them."""
    if os.environ.get(IMAGES_ARE_NEW) == "1":
        return
    for run in seen.unknown:
        if (record := RunFolder(locate(run)).record()) and record.data:
            raise UserError(
                f"{run} was trained on {record.data}, which is gone or has changed. So its training images may be in "
                "this val or test split, and make the scores too high. Put that data back, or train the run again. "
                f"If you are sure that it trained on none of these val and test images, set {IMAGES_ARE_NEW}=1."
            )


def unseen_data(dataset: Dataset, seen: SeenImages, store: Location, emit: Emit) -> Dataset:
    """Return the data without the val and test images that are `seen`. If any are, it is a layer in `store`."""
    for run in seen.unknown:
        text = f"{run} does not say which images it trained on."
        emit(Notice(f"{text} Scores are too high if some of those are in val or test.", warning=True))
    if not (found := find_seen(dataset, seen.signatures)):
        return dataset
    for split, is_seen in found.items():
        text = f"The model has already trained on {is_seen.sum():,} of the {len(is_seen):,} {split} images"
        emit(Notice(f"{text}, so no score counts them.", warning=bool(is_seen.all())))
    is_out_of_reach = isinstance(dataset.folder, Path) and not isinstance(store, Path)  # a bucket cannot name a folder
    return without_seen(dataset, found, cache_home() if is_out_of_reach else store)


def _training_images(dataset: Dataset, config: RunConfig) -> Signatures:
    parts = [dataset.unlabelled.signatures("train")] if dataset.unlabelled else []
    for split in ("train", "val") if config.retrain else ("train",):
        parts.append(dataset.signatures(split)[dataset.samples(split).subset_positions(config.subset, config.seed)])
    return np.concatenate(parts)


def _read(run: RunFolder) -> tuple[Signatures | None, SeenImages]:
    """The run's own training images, if it has noted them, and those that it inherits."""
    if not (path := run.path / FILE_NAME).is_file():
        return None, seen_before(read_card(run.path).config)
    tensors, metadata = load_with_metadata(path)
    check_version(path, {"format_version": int(metadata["format_version"])}, FORMAT_VERSION)
    inherited = SeenImages(tensors["inherited"].numpy(), tuple(json.loads(metadata["unknown"])))
    return tensors["trained"].numpy() if "trained" in tensors else None, inherited


def _data_of(run: RunFolder, at_hand: Dataset | None) -> Dataset | None:
    """The data that the run trained on, if it is `at_hand` or still in its place."""
    if (record := run.record()) is None or record.data is None:
        return None
    if at_hand and at_hand.manifest.fingerprint == record.settings["data.fingerprint"]:
        return at_hand
    try:
        dataset = Dataset(record.data)
    except UserError:
        return None
    return dataset if dataset.manifest.fingerprint == record.settings["data.fingerprint"] else None
