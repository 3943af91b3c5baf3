"""Measures the losses, the speed and the time spent waiting for data during training."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.ranks import Ranks


class Meter:
    """Collects the losses and timings of the training steps since it was last read."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.restart()

    def restart(self) -> None:
        """Forget the steps so far, and restart the clock."""
        self._steps: list[tuple[dict[str, Tensor], int]] = []
        self.images = 0
        self._waited = 0.0
        self._started = time.perf_counter()

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield the `batches`, and add up the time spent waiting for each."""
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def add(self, losses: dict[str, Tensor], images: int) -> None:
        """Record one step: this rank's share of its `losses`, and the number of `images` in its global batch."""
        self.images += images
        self._steps.append((losses, images))  # summed only in `read`, which saves GPU kernels at every step

    @property
    def images_per_second(self) -> float:
        """The speed of all ranks together, since the last restart."""
        return self.images / (time.perf_counter() - self._started)

    def read(self) -> dict[str, float]:
        """Return the mean losses and the speed over all ranks, by curve name, and restart.

        Every rank must call this at the same step.
        """
        waited = torch.tensor(self._waited / self.ranks.size, device=self.ranks.device)
        terms: dict[str, list[tuple[Tensor, int]]] = {}
        for losses, images in self._steps:
            for name, value in losses.items():
                terms.setdefault(name, []).append((value, images))
        local_sums = [_weighted_sum(pairs) for pairs in terms.values()]
        *sums, mean_wait = self.ranks.sum(torch.stack([*local_sums, waited])).tolist()
        values = {f"train/{name}": total / self.images for name, total in zip(terms, sums, strict=True)}
        values["speed/images_per_second"] = self.images_per_second
        values["speed/data_wait_fraction"] = min(1.0, mean_wait / (time.perf_counter() - self._started))
        self.restart()
        return values


def _weighted_sum(pairs: list[tuple[Tensor, int]]) -> Tensor:
    """Return the sum of value × images over the (value, images) `pairs`."""
    values = torch.stack([value for value, _ in pairs])
    return (values * values.new_tensor([images for _, images in pairs])).sum()
