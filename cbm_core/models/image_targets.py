"""A soft label for each training image, which checkpoints keep."""

from typing import ClassVar, TypeVar

import torch
from pydantic import Field
from torch import Tensor, nn

from cbm_core.config import MethodConfig
from cbm_core.models.method import Method

MOST_FOLDS = 20


class ImageTargets(nn.Module):
    """Only each image's likeliest classes, since all 1,000 of ImageNet's would take 5 GB.

    It is extra state and no buffer, since DDP would broadcast a buffer at every step.
    """

    device_mark: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.classes, self.table = classes, torch.zeros(0, 2, 1)  # (images, class and its share, kept)
        self.register_buffer("device_mark", torch.zeros(()), persistent=False)

    def get_extra_state(self) -> Tensor:
        return self.table

    def set_extra_state(self, state: Tensor) -> None:
        self.table = state.to(self.device_mark.device, copy=True)

    def forward(self, sample: Tensor) -> Tensor:
        """(B, classes)"""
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


class OnConsensus(Method[ConsensusT]):
    """A method that is given each image's probable classes, before any step of training."""

    Config: ClassVar[type[MethodConfig]] = ConsensusConfig
    needs_classes = reads_privileged = True
    targets: ImageTargets

    def take_consensus(self, classes: Tensor, chances: Tensor) -> None:
        self.targets.set_extra_state(torch.stack([classes.float(), chances / chances.sum(1, keepdim=True)], 1))
