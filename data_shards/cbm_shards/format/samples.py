"""Samples that a loader can read: a split, a part of one, or two together."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cbm_core.config import SubsetConfig
from cbm_core.errors import UserError
from cbm_shards.format.annotations import Annotations
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.hashed_rng import Indices, permutation

Features = NDArray[np.float32]


@dataclass(frozen=True)
class Samples(StoredImages):
    annotations: Annotations
    features: Features | None = None  # a frozen backbone's output, to be loaded in place of the pixels

    def without_annotations(self) -> StoredImages:
        return StoredImages(self.index, self.shards, self.bit_depth)

    def take(self, positions: Indices) -> Self:
        """`positions` must be in ascending order."""
        features = None if self.features is None else self.features[positions]
        return replace(
            self, index=self.index[positions], annotations=self.annotations.take(positions), features=features
        )

    def with_one_row_each(self) -> Self:
        rows, first = self.annotations, self.annotations.first_row[:-1]
        own = Annotations(np.arange(len(self) + 1), rows.label[first], rows.concepts[first], rows.privileged[first])
        return replace(self, annotations=own)

    def followed_by(self, other: Self) -> Self:
        index = np.concatenate([self.index, other.index])
        index["shard"][len(self) :] += len(self.shards)
        features = None
        if self.features is not None and other.features is not None:
            features = np.concatenate([self.features, other.features])
        return replace(
            self,
            index=index,
            annotations=self.annotations.followed_by(other.annotations),
            shards=self.shards + other.shards,
            features=features,
        )

    def subset(self, config: SubsetConfig, seed: int) -> Self:
        """For one seed, a smaller subset lies within a larger one. An image counts under its first row's label."""
        if config == SubsetConfig():
            return self
        order = permutation(len(self), "subset", seed)
        if config.per_class is None:
            return self.take(np.sort(order[: max(1, round(config.fraction * len(self)))]))
        labels = self.annotations.label[self.annotations.first_row[order]]
        if labels.dtype.kind == "f":
            raise UserError("subset.per_class needs class labels. Use subset.fraction for a real label.")
        return self.take(np.sort(np.concatenate([order[labels == c][: config.per_class] for c in np.unique(labels)])))
