"""The heteroscedastic head (Collier et al. 2021): a softmax averaged over Gaussian noise that depends on the image."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cbm_core.methods import MethodConfig
from cbm_core.schema import Label

LEAST_SCALE = 1e-3
MANY_CLASSES = 100
NUMBERS_AT_ONCE = {"cpu": 2**21, "cuda": 2**24}  # what a CPU's cache holds, and what keeps a GPU busy


class NoiseConfig(MethodConfig):
    factors: PositiveInt = 4
    temperature: PositiveFloat = 3.0
    samples: PositiveInt = 1000
    shared_factors: bool | None = None


class HeteroscedasticHead(nn.Module):
    """log mean_s softmax((μ + V e_s + d ⊙ z_s) / τ). With shared factors, V e is v ⊙ (V₀ e)."""

    test_noise: Tensor

    def __init__(self, width: int, label: Label, config: NoiseConfig) -> None:
        super().__init__()
        self.config, self.classes = config, len(label.classes)
        is_shared = self.classes > MANY_CLASSES if config.shared_factors is None else config.shared_factors
        self.mean = nn.Linear(width, self.classes)
        self.scale = nn.Linear(width, self.classes)
        self.loadings = nn.Linear(width, self.classes * (1 if is_shared else config.factors))
        self.shared = nn.Linear(config.factors, self.classes, bias=False) if is_shared else None
        # Saved with the model, so that an image's prediction is the same in any batch and on any machine.
        self.register_buffer("test_noise", torch.randn(config.factors + self.classes, config.samples))

    def forward(self, features: Tensor) -> Tensor:
        """Log-probabilities, which serve as logits. The images of a batch share the draws."""
        noise = torch.randn_like(self.test_noise) if self.training else self.test_noise
        factors, own = noise.split([self.config.factors, self.classes])
        if self.shared is not None:
            factors = self.shared.weight @ factors
        outputs = self.mean(features), self.loadings(features), F.softplus(self.scale(features)) + LEAST_SCALE
        rows = max(1, NUMBERS_AT_ONCE[features.device.type] // own.numel())
        parts = list(zip(*((output / self.config.temperature).split(rows) for output in outputs), strict=True))
        average: Callable[..., Tensor] = self._average
        if len(parts) > 1 and torch.is_grad_enabled():  # the backward pass works each part out again
            average = partial(checkpoint, average, use_reentrant=False, preserve_rng_state=False)
        return torch.cat([average(*part, factors, own) for part in parts])

    def _average(self, mean: Tensor, loadings: Tensor, scale: Tensor, factors: Tensor, own: Tensor) -> Tensor:
        utilities = torch.addcmul(mean[..., None], scale[..., None], own)  # (rows, classes, samples)
        if self.shared is None:
            utilities = utilities + loadings.unflatten(1, (self.classes, len(factors))) @ factors
        else:
            utilities = torch.addcmul(utilities, loadings[..., None], factors)
        return utilities.log_softmax(1).logsumexp(2) - math.log(own.shape[1])
