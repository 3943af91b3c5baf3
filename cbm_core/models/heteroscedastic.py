"""The heteroscedastic head (Collier et al. 2021): a softmax averaged over Gaussian noise that depends on the image."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

from cbm_core.config import MethodConfig
from cbm_core.schema import Label

MIN_SCALE = 1e-3  # of the independent noise, d
MANY_CLASSES = 100  # above this, the factors are shared by default
NUMBERS_AT_ONCE = {"cpu": 2**21, "cuda": 2**24}  # what a CPU's cache holds, and what keeps a GPU busy


class NoiseConfig(MethodConfig):
    """The keys of the heteroscedastic head."""

    factors: PositiveInt = Field(
        default=4, description="The number of noise factors that the classes share, which is the length of e."
    )
    temperature: PositiveFloat = Field(default=3.0, description="The temperature τ of the softmax.")
    samples: PositiveInt = Field(
        default=1000, description="The number of noise samples that the softmax is averaged over."
    )
    shared_factors: bool | None = Field(
        default=None,
        description="Use v(φ) ⊙ V₀e in place of V(φ) e, which needs far fewer weights. By default this is true above "
        "100 classes.",
    )


class HeteroscedasticHead(nn.Module):
    """An output layer that gives log mean_s softmax((μ + V e_s + d ⊙ z_s) / τ), where μ, V and d depend on its input.

    The samples e_s are Gaussian noise that V spreads over the classes, and z_s is independent noise for each class.
    With shared factors, V e is v ⊙ (V₀ e).

    The images of a batch share the samples. Those for testing are saved with the model, so its predictions are
    deterministic. A large batch is processed in chunks: 256 images with 1,000 samples and 1,000 classes take under 1
    GB, including the backward pass.

    Args:
        width: The number of inputs.
        label: The data's label, which must have classes.
        config: The numbers of factors and samples, and the temperature τ.
    """

    test_noise: Tensor

    def __init__(self, width: int, label: Label, config: NoiseConfig) -> None:
        super().__init__()
        self.config = config
        self.classes = len(label.classes)
        is_shared = self.classes > MANY_CLASSES if config.shared_factors is None else config.shared_factors
        self.mean = nn.Linear(width, self.classes)
        self.scale = nn.Linear(width, self.classes)
        self.loadings = nn.Linear(width, self.classes * (1 if is_shared else config.factors))
        self.shared = nn.Linear(config.factors, self.classes, bias=False) if is_shared else None
        # Saved with the model, so that an image's prediction is the same in any batch and on any machine.
        self.register_buffer("test_noise", torch.randn(config.factors + self.classes, config.samples))

    def forward(self, features: Tensor) -> Tensor:
        """Return (B, classes) log-probabilities for (B, width) `features`. They can be used as logits."""
        noise = torch.randn_like(self.test_noise) if self.training else self.test_noise
        factors, z = noise.split([self.config.factors, self.classes])
        if self.shared is not None:
            factors = (self.shared.weight @ factors)[None]
        outputs = self.mean(features), self.loadings(features), F.softplus(self.scale(features)) + MIN_SCALE
        mean, loadings, scale = (output / self.config.temperature for output in outputs)
        loadings = loadings.unflatten(1, (self.classes, loadings.shape[1] // self.classes))
        rows = max(1, NUMBERS_AT_ONCE[features.device.type] // z.numel())
        if torch.compiler.is_exporting() or len(features) <= rows:
            return _log_mean_softmax(z, factors, mean, loadings, scale)
        log_p: Tensor = _ChunkedLogMeanSoftmax.apply(rows, z, factors, mean, loadings, scale)
        return log_p


def _log_mean_softmax(z: Tensor, factors: Tensor, mean: Tensor, loadings: Tensor, scale: Tensor) -> Tensor:
    """Return the head's (rows, classes) log-probabilities, from terms that are already divided by τ.

    Args:
        z: (classes, samples) the independent noise.
        factors: (factors, samples) the noise e. With shared factors it is V₀ e, (1, classes, samples).
        mean: (rows, classes) μ.
        loadings: (rows, classes, factors) V. With shared factors it is v, (rows, classes, 1).
        scale: (rows, classes) d.
    """
    utilities = torch.addcmul(mean[..., None], scale[..., None], z)  # (rows, classes, samples)
    is_shared = factors.ndim == 3
    utilities = torch.addcmul(utilities, loadings, factors) if is_shared else utilities + loadings @ factors
    return utilities.log_softmax(1).logsumexp(2) - math.log(z.shape[1])


class _ChunkedLogMeanSoftmax(torch.autograd.Function):
    """Computes `_log_mean_softmax` for a few rows at a time, and again in the backward pass, to save memory.

    Nothing that a chunk allocates outlives that chunk. `torch.utils.checkpoint` does not achieve this: its small
    leftover tensors fragment the CPU's heap, so the process still grows by a gigabyte.
    """

    @staticmethod
    def forward(context: Any, rows: int, z: Tensor, factors: Tensor, *per_row: Tensor) -> Tensor:
        """Return the log-probabilities, computed `rows` at a time. `per_row` is the mean, loadings and scale."""
        context.rows = rows
        context.save_for_backward(z, factors, *per_row)
        log_p = torch.empty_like(per_row[0])
        for out, *part in zip(*(tensor.split(rows) for tensor in (log_p, *per_row)), strict=True):
            out.copy_(_log_mean_softmax(z, factors, *part))
        return log_p

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Recompute each chunk, and accumulate its gradients into tensors that were allocated beforehand."""
        z, factors, *per_row = context.saved_tensors
        factors = factors.detach().requires_grad_(context.needs_input_grad[2])
        factors.grad = torch.zeros_like(factors) if factors.requires_grad else None
        totals = [torch.zeros_like(tensor) for tensor in per_row]
        for start in range(0, len(gradients[0]), context.rows):
            rows = slice(start, start + context.rows)
            part = [tensor[rows].detach().requires_grad_() for tensor in per_row]
            for leaf, total in zip(part, totals, strict=True):
                leaf.grad = total[rows]
            with torch.enable_grad():
                _log_mean_softmax(z, factors, *part).backward(gradients[0][rows])
        return None, None, factors.grad, *totals
