"""A soft label for each training image, and the base class of the methods that train on a consensus."""

from typing import ClassVar, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from cbm_core.config import MethodConfig
from cbm_core.models.method import Method

MOST_FOLDS = 20


class ImageTargets(nn.Module):
    """A table of class probabilities for each training image, which is saved in checkpoints.

    It holds only each image's likeliest classes, since all 1,000 of ImageNet's would take 5 GB. The table is PyTorch's
    "extra state" rather than a buffer, since DDP would broadcast a buffer at every step.
    """

    device_mark: Tensor  # a dummy buffer, which shows the device that the module was moved to

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes = classes
        self.table = torch.zeros(0, 2, 1)  # (images, 2, kept): [:, 0] has class indices, and [:, 1] probabilities
        self.register_buffer("device_mark", torch.zeros(()), persistent=False)

    def get_extra_state(self) -> Tensor:
        """Return the table, for `state_dict`."""
        return self.table

    def set_extra_state(self, state: Tensor) -> None:
        """Replace the table with a copy of `state`, on this module's device."""
        self.table = state.to(self.device_mark.device, copy=True)

    def forward(self, sample: Tensor) -> Tensor:
        """Return (B, classes) probabilities for the images whose positions in the split are `sample`."""
        classes, shares = self.table[sample].unbind(1)
        return shares.new_zeros(len(sample), self.classes).scatter_add_(1, classes.long(), shares)


class ConsensusConfig(MethodConfig):
    """The keys that say how the consensus is computed."""

    annotator: str | None = Field(
        default=None,
        description="The privileged column that names each label's annotator, like `--annotator` of `cbm audit`.",
    )
    folds: int | None = Field(
        default=None,
        ge=2,
        le=MOST_FOLDS,
        description="The number of folds for the held-out predictions, like `--folds` of `cbm audit`. Each fold "
        "trains the baseline, one after the other.",
    )


ConsensusT = TypeVar("ConsensusT", bound=ConsensusConfig)


class ConsensusMethod(Method[ConsensusT]):
    """Base class of the methods that get each training image's consensus of classes before training starts."""

    Config: ClassVar[type[MethodConfig]] = ConsensusConfig
    needs_classes = reads_privileged = True
    targets: ImageTargets

    def take_consensus(self, classes: Tensor, chances: Tensor) -> None:
        """Store each image's likeliest `classes` and their `chances`, both (images, kept), rescaled to sum to 1."""
        self.targets.set_extra_state(torch.stack([classes.float(), chances / chances.sum(1, keepdim=True)], 1))
