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
        self._loss_sums: dict[str, Tensor] = {}
        self._images = 0
        self._waited = 0.0
        self._started = time.perf_counter()

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.perf_counter()
        for batch in batches:
            self._waited += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def add(self, losses: dict[str, Tensor], images: int) -> None:
        self._images += images
        for name, value in losses.items():
            self._loss_sums[name] = self._loss_sums.get(name, 0) + value * images

    @property
    def images_per_second(self) -> float:
        return self._images / (time.perf_counter() - self._started)

    def read(self) -> dict[str, float]:
        """Every rank must call this at the same step."""
        waited = torch.tensor(self._waited / self.ranks.size, device=self.ranks.device)
        *sums, mean_wait = self.ranks.sum(torch.stack([*self._loss_sums.values(), waited])).tolist()
        values = {f"train/{name}": total / self._images for name, total in zip(self._loss_sums, sums, strict=True)}
        values["speed/images_per_second"] = self.images_per_second
        values["speed/data_wait_fraction"] = min(1.0, mean_wait / (time.perf_counter() - self._started))
        self.restart()
        return values
