"""Replacements for batch norm whose results do not depend on how a batch is divided between ranks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from cbm_core.models.sync_norm import NormaliseOverRanks, moments_over_ranks

__all__ = ["BatchNorm", "running_statistics", "use_group_norm", "use_sync_norm"]


class _FusedActivation(nn.Module):
    """Keeps the dropout and the activation that timm builds into its batch-norm layers, when one is replaced."""

    def _copy_layers_from(self, old: BatchNorm) -> None:
        self.weight = old.weight
        self.bias = old.bias
        self.drop: nn.Module = getattr(old, "drop", nn.Identity())
        self.act: nn.Module = getattr(old, "act", nn.Identity())

    def _activate(self, normalised: Tensor) -> Tensor:
        activated: Tensor = self.act(self.drop(normalised))
        return activated


class _GroupNorm(nn.GroupNorm, _FusedActivation):
    """Group norm with the weights and the activation of the batch-norm layer that it replaces."""

    def __init__(self, old: BatchNorm) -> None:
        # A group gets several channels, because a single channel of a 1×1 map would be normalised to zero.
        groups = math.gcd(32, old.num_features // math.gcd(4, old.num_features))
        super().__init__(groups, old.num_features, old.eps, old.affine)
        self._copy_layers_from(old)

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalise `inputs`, and apply the activation."""
        return self._activate(super().forward(inputs))


class _SyncNorm(BatchNorm, _FusedActivation):
    """Batch norm with the statistics of all ranks' images.

    PyTorch's SyncBatchNorm does not serve: it refuses CPUs, it waits for the GPU in every layer, and under bf16 a rank
    with no images sends statistics of another size.
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, old: BatchNorm) -> None:
        super().__init__(old.num_features, old.eps, old.momentum)
        self._copy_layers_from(old)
        self.load_state_dict(old.state_dict())
        self.train(old.training)

    def _check_input_dim(self, inputs: Tensor) -> None:
        """Accept any number of spatial dimensions."""

    def forward(self, inputs: Tensor) -> Tensor:
        """Normalise `inputs`, and apply the activation. In training, every rank must call this together."""
        if not self.training:
            return self._activate(super().forward(inputs))
        with torch.no_grad():
            mean, variance, count = moments_over_ranks(inputs)
            rate = (count > 1) * (self.momentum or 0.1)
            self.running_mean.lerp_(mean, rate)
            self.running_var.lerp_(variance * (count / (count - 1).clamp(min=1)), rate)
        return self._activate(NormaliseOverRanks.apply(inputs, self.weight, self.bias, mean, variance, count, self.eps))


@contextmanager
def running_statistics(network: nn.Module, when: bool) -> Iterator[None]:
    """If `when` is true, make the batch-norm layers of `network` use their running statistics within this block.

    This is for a batch of one image, which is too small to have statistics.
    """
    norms = (
        [module for module in network.modules() if isinstance(module, BatchNorm) and module.training] if when else []
    )
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True


def use_group_norm(network: nn.Module) -> None:
    """Replace every batch-norm layer of `network` with group norm, in place."""
    _replace_batch_norms(network, _GroupNorm)


def use_sync_norm(network: nn.Module) -> None:
    """Replace every batch-norm layer of `network` with one that uses all ranks' statistics, in place."""
    _replace_batch_norms(network, _SyncNorm)


def _replace_batch_norms(network: nn.Module, replacement: Callable[[BatchNorm], nn.Module]) -> None:
    for path, module in list(network.named_modules()):
        if isinstance(module, BatchNorm):
            network.set_submodule(path, replacement(module))
