"""Losses, throughput and time spent waiting for data, over the steps since the last reading."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from cbm_core.batch import Batch
from cbm_core.ranks import Ranks


class Meter:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.restart()

    def restart(self) -> None:
        self._steps: list[tuple[dict[str, Tensor], int]] = []
        self.images = 0
        self._waited = 0.0
        self._started = time.perf_counter()

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def add(self, losses: dict[str, Tensor], images: int) -> None:
        self.images += images
        self._steps.append((losses, images))  # they are summed when read, which saves kernels at every step

    @property
    def images_per_second(self) -> float:
        return self.images / (time.perf_counter() - self._started)

    def read(self) -> dict[str, float]:
        """Every rank must call this at the same step."""
        waited = torch.tensor(self._waited / self.ranks.size, device=self.ranks.device)
        terms: dict[str, list[tuple[Tensor, int]]] = {}
        for losses, images in self._steps:
            for name, value in losses.items():
                terms.setdefault(name, []).append((value, images))
        own = [_weighted_sum(pairs) for pairs in terms.values()]
        *sums, mean_wait = self.ranks.sum(torch.stack([*own, waited])).tolist()
        values = {f"train/{name}": total / self.images for name, total in zip(terms, sums, strict=True)}
        values["speed/images_per_second"] = self.images_per_second
        values["speed/data_wait_fraction"] = min(1.0, mean_wait / (time.perf_counter() - self._started))
        self.restart()
        return values


def _weighted_sum(pairs: list[tuple[Tensor, int]]) -> Tensor:
    values = torch.stack([value for value, _ in pairs])
    return (values * values.new_tensor([images for _, images in pairs])).sum()
