"""Stores a pretrained backbone's output for a whole data set, for a job that goes on with it outside the workers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cbm_core.config import RunConfig
from cbm_core.ranks import Worker
from cbm_core.saved.model import create_method, place
from cbm_core.storage.files import Location, local_copy
from cbm_distributed.worker.features import FeatureStage
from cbm_distributed.worker.training import torch_settings
from cbm_shards.format.dataset import Dataset
from cbm_shards.format.samples import Features
from cbm_shards.hashed_rng import Indices


class StoredFeatures(NamedTuple):
    path: Location
    kept: Indices | None  # where a layer has dropped images

    def read(self) -> Features:
        with local_copy(self.path) as copy:
            features: Features = np.lib.format.open_memmap(copy, mode="r")
        return features if self.kept is None else features[self.kept]


def embed(
    passes: Sequence[tuple[RunConfig, Sequence[str]]], data: Location, store: Location, worker: Worker
) -> list[dict[str, StoredFeatures]]:
    """Each pass has a frozen backbone's config, and the names of the data's parts to run it on."""
    dataset, results = Dataset(data), []
    for config, names in passes:
        with torch_settings(config, worker, trains=False):
            encoder = create_method(config, dataset.schema, store=store).predictor.encoder
            place(encoder, config, worker.ranks)
            stored = {}
            for name in names:
                part, split = dataset.parts()[name]
                stage = FeatureStage(encoder, config, part, split, store, worker)
                stage.features()
                stored[name] = StoredFeatures(stage.path, part.kept(split))
            results.append(stored)
    return results
