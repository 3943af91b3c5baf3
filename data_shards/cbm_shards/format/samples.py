"""`Samples`: the images and annotations that a loader reads."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cbm_core.config import SubsetConfig
from cbm_core.errors import UserError
from cbm_shards.format.annotations import Annotations
from cbm_shards.format.stored_images import StoredImages
from cbm_shards.hashed_rng import Indices, permutation

Features = NDArray[np.float32]  # (images, features)


@dataclass(frozen=True)
class Samples(StoredImages):
    """Stored images with their annotations: a split, a part of a split, or several splits joined."""

    annotations: Annotations
    features: Features | None = None  # a frozen backbone's output, to be loaded in place of the pixels
    # A number for each image, shared by those of one patient and by copies. None if the data set stores no groups.
    groups: Indices | None = None

    def without_annotations(self) -> StoredImages:
        """Return only where the images are stored, which is all that a decoder process needs."""
        return StoredImages(self.index, self.shards, self.bit_depth)

    def take(self, positions: Indices) -> Self:
        """Return the samples at `positions`, which must be in ascending order."""
        features = None if self.features is None else self.features[positions]
        groups = None if self.groups is None else self.groups[positions]
        annotations = self.annotations.take(positions)
        return replace(self, index=self.index[positions], annotations=annotations, features=features, groups=groups)

    def with_one_row_each(self) -> Self:
        """Return these samples with only the first annotation row of each image, and without weights."""
        rows = self.annotations
        first = rows.first_row[:-1]
        kept = Annotations(np.arange(len(self) + 1), rows.label[first], rows.concepts[first], rows.privileged[first])
        return replace(self, annotations=kept)

    def followed_by(self, other: Self) -> Self:
        """Return these samples with `other` appended. Features and groups are kept only if both have them."""
        index = np.concatenate([self.index, other.index])
        index["shard"][len(self) :] += len(self.shards)
        features = None
        if self.features is not None and other.features is not None:
            features = np.concatenate([self.features, other.features])
        groups = None
        if self.groups is not None and other.groups is not None:
            groups = np.concatenate([self.groups, other.groups])
        return replace(
            self,
            index=index,
            annotations=self.annotations.followed_by(other.annotations),
            shards=self.shards + other.shards,
            features=features,
            groups=groups,
        )

    def subset(self, config: SubsetConfig, seed: int) -> Self:
        """Return the random subset that `config` asks for, drawn with `seed`. See `subset_positions`."""
        return self if config == SubsetConfig() else self.take(self.subset_positions(config, seed))

    def subset_positions(self, config: SubsetConfig, seed: int) -> Indices:
        """Return the ascending positions of a random subset: a fraction, or some images per class, as `config` says.

        With the same `seed`, a smaller subset lies within a larger one. An image's class is its first row's label.
        """
        order = permutation(len(self), "subset", seed)
        if config.per_class is None:
            return np.sort(order[: max(1, round(config.fraction * len(self)))])
        labels = self.annotations.label[self.annotations.first_row[order]]
        if labels.dtype.kind == "f":
            raise UserError("subset.per_class needs class labels. Use subset.fraction for findings or a real label.")
        return np.sort(np.concatenate([order[labels == c][: config.per_class] for c in np.unique(labels)]))
