"""Replacements for batch norm that do not depend on how a batch is cut between ranks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

__all__ = ["BatchNorm", "running_statistics", "use_group_norm", "use_sync_norm"]


class _FusedActivation(nn.Module):
    """timm folds dropout and the activation into its norm layers, so a replacement must keep them."""

    def _take_over(self, old: BatchNorm) -> None:
        self.weight, self.bias = old.weight, old.bias
        self.drop: nn.Module = getattr(old, "drop", nn.Identity())
        self.act: nn.Module = getattr(old, "act", nn.Identity())

    def _activate(self, normalised: Tensor) -> Tensor:
        activated: Tensor = self.act(self.drop(normalised))
        return activated


class _GroupNorm(nn.GroupNorm, _FusedActivation):
    def __init__(self, old: BatchNorm) -> None:
        # Several channels to a group, so that a 1×1 map is not normalised to nothing.
        groups = math.gcd(32, old.num_features // math.gcd(4, old.num_features))
        super().__init__(groups, old.num_features, old.eps, old.affine)
        self._take_over(old)

    def forward(self, inputs: Tensor) -> Tensor:
        return self._activate(super().forward(inputs))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: Tensor) -> Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradients[0])


class _SyncNorm(BatchNorm, _FusedActivation):
    """PyTorch's SyncBatchNorm refuses CPUs, and under bf16 an empty rank sends statistics of another size."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, old: BatchNorm) -> None:
        super().__init__(old.num_features, old.eps, old.momentum)
        self._take_over(old)
        self.load_state_dict(old.state_dict())
        self.train(old.training)

    def _check_input_dim(self, inputs: Tensor) -> None:
        """Any number of spatial dimensions will do."""

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return self._activate(super().forward(inputs))
        values = inputs.movedim(1, -1).reshape(-1, self.num_features).float()
        own_mean = values.sum(0) / max(1, len(values))
        spread = (values - own_mean).square().sum(0).double()
        own_sum = own_mean.double() * len(values)  # in doubles from here, where large sums cancel
        local = torch.stack([own_sum, spread + own_sum * own_mean, torch.full_like(own_sum, len(values))])
        total, squares, count = _SumOverRanks.apply(local)
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
        with torch.no_grad():
            rate = (count > 1).float() * (self.momentum or 0.1)
            self.running_mean.lerp_(mean.float(), rate)
            self.running_var.lerp_((variance * count / (count - 1).clamp(min=1)).float(), rate)
        centred = inputs.movedim(1, -1) - mean.float()
        normalised = centred * (self.weight * (variance + self.eps).rsqrt().float()) + self.bias
        return self._activate(normalised.movedim(-1, 1).to(inputs.dtype))


@contextmanager
def running_statistics(network: nn.Module, when: bool) -> Iterator[None]:
    """For a batch of one image, which has no statistics of its own."""
    norms = [m for m in network.modules() if isinstance(m, BatchNorm) and m.training] if when else []
    for norm in norms:
        norm.training = False
    try:
        yield
    finally:
        for norm in norms:
            norm.training = True


def use_group_norm(network: nn.Module) -> None:
    _replace_batch_norms(network, _GroupNorm)


def use_sync_norm(network: nn.Module) -> None:
    _replace_batch_norms(network, _SyncNorm)


def _replace_batch_norms(network: nn.Module, replacement: Callable[[BatchNorm], nn.Module]) -> None:
    for path, module in list(network.named_modules()):
        if isinstance(module, BatchNorm):
            network.set_submodule(path, replacement(module))
