"""An exponential moving average (EMA) of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class AveragedWeights:
    """An exponential moving average, with this `decay`, of the tensors in `live`, which training changes in place.

    The versions in timm and PyTorch copy the whole model, even its frozen weights.
    """

    def __init__(self, live: Mapping[str, Tensor], decay: float) -> None:
        self.live = live
        self.decay = decay
        self.averages = {name: tensor.detach().clone() for name, tensor in live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Move the averages towards the live tensors, after the optimizer step numbered `step`.

        The decay starts low, so that a short run's average is not mostly its initial weights.
        """
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.averages.values()), list(self.live.values()), 1 - decay)

    @torch.no_grad()
    def apply(self) -> None:
        """Overwrite the live tensors with their averages."""
        torch._foreach_copy_(list(self.live.values()), list(self.averages.values()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the live tensors their averaged values within this block, and restore them afterwards."""
        before = [tensor.detach().clone() for tensor in self.live.values()]
        self.apply()
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(list(self.live.values()), before)
