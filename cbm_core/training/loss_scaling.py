"""Dynamic loss scaling for fp16. Unlike PyTorch's GradScaler, its state can be saved without a wait for the device."""

import torch
from torch import Tensor

FIRST_SCALE, STEPS_BEFORE_GROWTH = 2.0**14, 2000


class LossScale:
    def __init__(self, device: torch.device) -> None:
        self.scale, self.good_steps = torch.tensor(FIRST_SCALE, device=device), torch.zeros((), device=device)

    def state(self) -> dict[str, Tensor]:
        return {"scale": self.scale, "good_steps": self.good_steps}

    def unscale(self, gradients: list[Tensor]) -> None:
        torch._foreach_mul_(gradients, 1 / self.scale)

    def update(self, has_overflowed: Tensor) -> Tensor:
        """Return whether the gradients overflow even unscaled, which no scale can mend."""
        self.good_steps.add_(1).masked_fill_(has_overflowed, 0)
        grows = self.good_steps >= STEPS_BEFORE_GROWTH
        self.good_steps.masked_fill_(grows, 0)
        self.scale.mul_(torch.where(has_overflowed, 0.5, 1.0 + grows))
        return self.scale < 1
