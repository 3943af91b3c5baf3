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
from cbm_core.storage.files import json_digest

RANDOM_LABEL_SHARE = 0.3
HIDDEN_UNITS = 64
X_GRID = torch.linspace(0, 1, 501)[:, None]
TRUE_MARGINAL = (1 - RANDOM_LABEL_SHARE) * torch.sin(2 * math.pi * X_GRID)


class ToyTrial(NamedTuple):
    """One data set, and the two linear models that were fitted to it."""

    x: Tensor  # (points, 1)
    y: Tensor  # (points, 1)
    fits: dict[str, Tensor]  # the predictions on X_GRID, from the "no_pi" and from the "pi" features

    def rmse(self, features: str) -> float:
        """Return the root mean squared distance between the true marginal and the fit on "pi" or "no_pi" `features`."""
        return F.mse_loss(self.fits[features], TRUE_MARGINAL).sqrt().item()


class ToySetting(Record):
    """The parameters of the simulation."""

    noises: tuple[NonNegativeFloat, ...] = Field(default=(0.1, 0.5, 1.0, 1.5, 2.0), min_length=1)  # sizes of ε
    points: PositiveInt = 2500  # in each data set
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 32
    lr: PositiveFloat = 1e-2
    ridge: PositiveFloat = 1e-3  # the L2 penalty of the linear fit
    trials: int = Field(default=20, ge=2)  # data sets for each level of noise
    seed: NonNegativeInt = 0

    def trial(self, noise: float, number: int) -> ToyTrial:
        """Draw data set `number` with this level of `noise`, and fit it on features learnt with and without PI.

        Both kinds of features get the same data, initial weights and order of batches.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(json_digest([self.seed, number]), 16))
            x = torch.rand(self.points, 1)
            a = (torch.rand(self.points, 1) < RANDOM_LABEL_SHARE).float()
            y = (1 - a) * torch.sin(2 * math.pi * x) + a * (2 * torch.rand_like(x) - 1) + noise * torch.randn_like(x)
            random_state = torch.get_rng_state()
            fits = {}
            for name, privileged in {"no_pi": torch.zeros_like(a), "pi": a}.items():
                torch.set_rng_state(random_state)
                fits[name] = self._fit_ridge(self._train_features(x, privileged, y), x, y)
        return ToyTrial(x, y, fits)

    def _train_features(self, x: Tensor, a: Tensor, y: Tensor) -> nn.Module:
        """Train the features φ(x) under a tower that also reads `a`, and return φ. Without PI, `a` is all zeros."""
        phi = nn.Sequential(nn.Linear(1, HIDDEN_UNITS), nn.Tanh(), nn.Linear(HIDDEN_UNITS, HIDDEN_UNITS), nn.Tanh())
        tower = nn.Sequential(nn.Linear(HIDDEN_UNITS + 1, HIDDEN_UNITS), nn.Tanh(), nn.Linear(HIDDEN_UNITS, 1))
        optimizer = torch.optim.Adam([*phi.parameters(), *tower.parameters()], self.lr, fused=True)
        for _ in range(self.epochs):
            for rows in torch.randperm(self.points).split(self.batch_size):
                optimizer.zero_grad()
                F.mse_loss(tower(torch.cat([phi(x[rows]), a[rows]], 1)), y[rows]).backward()
                optimizer.step()
        return phi

    @torch.no_grad()
    def _fit_ridge(self, phi: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        """Fit a ridge regression from the frozen features φ(x) to y, and return its predictions on X_GRID."""
        features = phi(x).double()
        centre = features.mean(0)
        features = features - centre
        gram = features.T @ features / len(x) + self.ridge * torch.eye(HIDDEN_UNITS)
        weights = torch.linalg.solve(gram, features.T @ y.double() / len(x))
        fit: Tensor = ((phi(X_GRID) - centre) @ weights + y.mean()).float()
        return fit
