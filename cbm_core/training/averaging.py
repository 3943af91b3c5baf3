"""An exponential moving average (EMA) of the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class AveragedWeights:
    """It holds only the tensors that training changes, where timm's and PyTorch's own copy the whole model."""

    def __init__(self, live: Mapping[str, Tensor], decay: float) -> None:
        self.live, self.decay = live, decay
        self.averages = {name: tensor.detach().clone() for name, tensor in live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        """The decay starts low, so that a short run's average is not mostly its initial weights."""
        decay = min(self.decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(list(self.averages.values()), list(self.live.values()), 1 - decay)

    @torch.no_grad()
    def apply(self) -> None:
        torch._foreach_copy_(list(self.live.values()), list(self.averages.values()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        before = [tensor.detach().clone() for tensor in self.live.values()]
        self.apply()
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(list(self.live.values()), before)
