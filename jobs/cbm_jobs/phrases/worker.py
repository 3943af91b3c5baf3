"""What the workers run for `cbm concepts`: they store frozen backbones' features for the whole data set."""

from collections.abc import Sequence
from typing import NamedTuple

from cbm_core.config import RunConfig
from cbm_core.ranks import Worker
from cbm_core.saved.model import create_method, move_to_device
from cbm_core.storage.feature_files import FinishedFeatures, select_rows
from cbm_core.storage.files import Location
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.torch_settings import torch_settings
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Features
from cbm_shards.hashed_rng import Indices


class FeaturePass(NamedTuple):
    """One pass of a frozen backbone over some parts of a data set."""

    config: RunConfig  # names the backbone, and says how it sees the images
    parts: Sequence[str]  # keys of `Dataset.parts()`


class StoredFeatures(NamedTuple):
    """Where the features of one part of a data set are stored."""

    finished: FinishedFeatures
    kept: Indices | None  # the stored rows that belong to the data set, if it is a layer that has dropped images

    def read(self) -> Features:
        """Return the features (images, width), mapped into memory."""
        return select_rows(self.finished.read(), self.kept)


def store_features(
    passes: Sequence[FeaturePass], data: Location, store: Location, worker: Worker
) -> list[dict[str, StoredFeatures]]:
    """Compute and store the features of each pass, unless they are stored already. Every rank must call this.

    Args:
        passes: The backbones, and the parts to run each on.
        data: The packed data set.
        store: The folder for the features.
        worker: This rank.

    Returns:
        For each pass, where each part's features are, by the part's name.
    """
    dataset = Dataset(data)
    results = []
    for config, part_names in passes:
        with torch_settings(config, worker, trains=False):
            encoder = create_method(config, dataset.schema, store=store).predictor.encoder
            move_to_device(encoder, config, worker.ranks)
            stored = {}
            for name in part_names:
                part, split = dataset.parts()[name]
                finished, _ = FeatureStage(encoder, config, part, split, store, worker).ensure()
                stored[name] = StoredFeatures(finished, part.kept(split))
            results.append(stored)
    return results
