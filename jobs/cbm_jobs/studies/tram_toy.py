"""Appendix H of Collier et al.: does privileged information give better features for a noisy sine?

y = (1 − a) sin 2πx + a v + ε, with x ~ U(0, 1), a ~ Bernoulli(0.3) and v ~ U(−1, 1).
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cbm_core.schema import Record
from cbm_core.storage.files import digest

RANDOM_SHARE = 0.3
WIDTH = 64
GRID = torch.linspace(0, 1, 501)[:, None]
MARGINAL = (1 - RANDOM_SHARE) * torch.sin(2 * math.pi * GRID)


class Trial(NamedTuple):
    x: Tensor
    y: Tensor
    fits: dict[str, Tensor]  # on GRID, by the kind of features

    def rmse(self, features: str) -> float:
        return F.mse_loss(self.fits[features], MARGINAL).sqrt().item()


class ToySetting(Record):
    noises: tuple[NonNegativeFloat, ...] = Field(default=(0.1, 0.5, 1.0, 1.5, 2.0), min_length=1)
    points: PositiveInt = 2500
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 32
    lr: PositiveFloat = 1e-2
    ridge: PositiveFloat = 1e-3
    trials: int = Field(default=20, ge=2)
    seed: NonNegativeInt = 0

    def trial(self, noise: float, number: int) -> Trial:
        """Both kinds of features get the same data, initial weights and order."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(digest([self.seed, number]), 16))
            x, a = torch.rand(self.points, 1), (torch.rand(self.points, 1) < RANDOM_SHARE).float()
            y = (1 - a) * torch.sin(2 * math.pi * x) + a * (2 * torch.rand_like(x) - 1) + noise * torch.randn_like(x)
            start, fits = torch.get_rng_state(), {}
            for name, seen in {"no_pi": torch.zeros_like(a), "pi": a}.items():
                torch.set_rng_state(start)
                fits[name] = self._linear_fit(self._features(x, seen, y), x, y)
        return Trial(x, y, fits)

    def _features(self, x: Tensor, a: Tensor, y: Tensor) -> nn.Module:
        """φ under a tower. Without privileged information the same tower reads zeros."""
        phi = nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
        tower = nn.Sequential(nn.Linear(WIDTH + 1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
        optimizer = torch.optim.Adam([*phi.parameters(), *tower.parameters()], self.lr, fused=True)
        for _ in range(self.epochs):
            for rows in torch.randperm(self.points).split(self.batch_size):
                optimizer.zero_grad()
                F.mse_loss(tower(torch.cat([phi(x[rows]), a[rows]], 1)), y[rows]).backward()
                optimizer.step()
        return phi

    @torch.no_grad()
    def _linear_fit(self, phi: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        features = phi(x).double()
        centre = features.mean(0)
        features = features - centre
        gram = features.T @ features / len(x) + self.ridge * torch.eye(WIDTH)
        weights = torch.linalg.solve(gram, features.T @ y.double() / len(x))
        fit: Tensor = ((phi(GRID) - centre) @ weights + y.mean()).float()
        return fit
