"""Choose each image's annotator and sample its label, from a hash of the seed and of their names.

The labels therefore do not depend on the number of workers, or on restarts.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat

from cbm_core.config import Seed
from cbm_core.schema import Record
from cbm_shards.hashed_rng import Indices, Reals, uniform

RANDOM_LABELLER = "random"
Keys = NDArray[np.uint64]


def hash_names(names: Iterable[str]) -> Keys:
    """Return a 64-bit hash of each of `names`, to use as a key for random draws."""
    return np.frombuffer(b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names), "<u8")


class Draws(Record):
    """The settings of a relabelling's random choices. Its methods take `images` as the hashes of their names.

    With `beta`, every model labels every image, as in ImageNet-PI. Without it, each image gets one annotator, as in the
    TRAM paper, and a `random_share` of the images get a uniformly random label.
    """

    seed: Seed = 0
    random_share: float = Field(default=0, ge=0, lt=1)
    beta: PositiveFloat | None = None

    def images_of(self, images: Keys, models: Sequence[str]) -> dict[str, Indices]:
        """Return for each annotator the positions in `images` that it labels. The order of `models` does not matter."""
        if self.beta:
            return dict.fromkeys(models, np.arange(len(images)))
        draw = (uniform("annotator", self.seed, images) - self.random_share) / (1 - self.random_share)
        chosen = np.floor(draw * len(models)).clip(-1, len(models) - 1)
        return {name: np.flatnonzero(chosen == n) for n, name in enumerate([RANDOM_LABELLER, *sorted(models)], -1)}

    def labels(self, log_p: Reals, images: Keys, annotator: str) -> Indices:
        """Sample the `annotator`'s label for each of `images` from softmax(log_p / T). `log_p` is (images, classes).

        The temperature T is 1 or, with `beta`, is drawn from Gamma(shape 1, rate β).
        """
        keys = self.seed, images, hash_names([annotator])
        scaled = log_p - log_p.max(1, keepdims=True)
        if self.beta:
            scaled /= np.maximum(-np.log1p(-uniform("temperature", *keys)) / self.beta, 1e-12)[:, None]
        cumulative = np.exp(scaled).cumsum(1)
        return np.asarray((cumulative[:, :-1] <= (uniform("label", *keys) * cumulative[:, -1])[:, None]).sum(1))

    def random_labels(self, images: Keys, classes: int) -> Indices:
        """Return a uniformly random label for each of `images`, from 0 to `classes` - 1."""
        return (uniform("random label", self.seed, images) * classes).astype(np.int64)
