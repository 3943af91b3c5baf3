"""One worker's share of a batch, and the protocols through which the training loop reads data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cbm_core.config import LUMA
from cbm_core.errors import UserError


@dataclass(frozen=True)
class Batch:
    """One worker's images in a training step, with their annotations.

    An image can have several annotation rows, for example from several annotators. So a batch has B images and R ≥ B
    rows, which are grouped by image. A worker's batch can be empty.

    The *global batch* is all workers' images together. A row's weight is one over the number of rows in the global
    batch. So the results of `mean` add up to the global mean, however the images are divided between workers and
    micro-batches.

    Attributes:
        image: (B, 3, H, W) pixels in uint8 or uint16. If the backbone is frozen, it may instead be the backbone's
            stored features, (B, D). Pass it to the encoder, which takes both.
        sample: (B,) each image's position in its split.
        owner: (R,) for each row, the position of its image in this batch.
        row: (R,) each row's position in its split.
        label: (R,) class indices, or real values. For findings it is (R, findings), with 0, 1, and NaN for unknown.
        concepts: (R, k) the values of the k concepts: 0 or 1, a category's index, or a z-score. A missing value is NaN.
        privileged: (R, p) for each privileged column, the index of a category or of a bin. It is −1 if the value is
            missing, or did not occur in training.
        row_weight: (R,) the weights that `mean` uses. In training they include the row's stored weight and the run's
            `class_weights`.
        concept_weight: (R, k) the weights that `concept_means` uses. They are 0 where a concept is missing.
        global_size: The number of images in the global batch.
        jitter: (B, 2) factors of brightness and saturation that the GPU has yet to apply. A method always sees None.
        label_smoothing: The run's setting. `label_loss` applies it, and so should a loss of your own.
    """

    image: Tensor
    sample: Tensor
    owner: Tensor
    row: Tensor
    label: Tensor
    concepts: Tensor
    privileged: Tensor
    row_weight: Tensor
    concept_weight: Tensor
    global_size: int
    jitter: Tensor | None = None
    label_smoothing: float = 0.0

    def __len__(self) -> int:
        """Return the number of images, B."""
        return len(self.sample)

    def per_row(self, per_image: Tensor) -> Tensor:
        """Repeat each image's entry for each of that image's annotation rows.

        Args:
            per_image: A (B, ...) tensor, such as features or logits.

        Returns:
            An (R, ...) tensor, whose entries match those of `label`.
        """
        return per_image if len(self.owner) == len(self) else per_image.index_select(0, self.owner)

    def mean(self, per_row: Tensor) -> Tensor:
        """Return this worker's share of the mean over all rows of the global batch.

        Reduce every loss with this, and not with `Tensor.mean`. The loss is then correct on any number of workers, and
        follows the run's `class_weights`.

        Args:
            per_row: An (R,) tensor, such as each row's loss.

        Returns:
            A tensor of one number. It is 0 for an empty batch.

        Raises:
            UserError: `per_row` has another shape.
        """
        if per_row.shape != self.row_weight.shape:  # broadcasting would give a wrong loss, and no error
            raise UserError(
                f"batch.mean takes one value for each of the {len(self.row)} rows, not the shape {list(per_row.shape)}."
            )
        return (per_row * self.row_weight).sum()

    def concept_means(self, per_row_and_concept: Tensor) -> Tensor:
        """Return this worker's share of each concept's mean, over the global batch's rows that have that concept.

        Args:
            per_row_and_concept: An (R, k) tensor. It must be finite even where a concept is missing.

        Returns:
            A (k,) tensor.
        """
        return (per_row_and_concept * self.concept_weight).sum(0)

    def to(self, device: torch.device) -> Self:
        """Return the batch with all its tensors on `device`."""
        if device == self.image.device == self.label.device:  # a GPU's loader uploads only the images, so check both
            return self
        moved: dict[str, Any] = {name: tensor.to(device, non_blocking=True) for name, tensor in self._tensors().items()}
        return replace(self, **moved)

    def to_gpu(self, device: torch.device, side: torch.cuda.Stream) -> Self:
        """Return the batch on the GPU `device`, with any colour jitter applied.

        The copy runs on the CUDA stream `side`, so that it overlaps with the previous training step.
        """
        with torch.cuda.stream(side):
            moved = self.to(device)
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)
        for tensor in moved._tensors().values():
            tensor.record_stream(main)
        return moved.jittered()

    def jittered(self) -> Self:
        """Return the batch with the pending colour jitter applied to its pixels."""
        if self.jitter is None:
            return self
        pixels = self.image.float()
        brightness, saturation = self.jitter.T[..., None, None, None]
        grey = (LUMA[0] * pixels[:, :1]).add_(pixels[:, 1:2], alpha=LUMA[1]).add_(pixels[:, 2:], alpha=LUMA[2])
        pixels.lerp_(grey, 1 - saturation).mul_(brightness).round_().clamp_(0, torch.iinfo(self.image.dtype).max)
        return replace(self, image=pixels.to(self.image.dtype), jitter=None)

    def slice(self, start: int, stop: int) -> Self:
        """Return the images from position `start` up to `stop`, with their rows. The weights stay as they are."""
        first, last = torch.searchsorted(self.owner, torch.tensor([start, stop])).tolist()
        parts = {
            name: tensor[start:stop] if name in ("image", "sample", "jitter") else tensor[first:last]
            for name, tensor in self._tensors().items()
        }
        return replace(self, **{**parts, "owner": parts["owner"] - start})

    def split(self, parts: int) -> list[Self]:
        """Cut the batch into `parts` micro-batches of nearly equal size, some of which may be empty."""
        if parts == 1:
            return [self]
        cuts = [math.ceil(len(self) * part / parts) for part in range(parts + 1)]
        return [self.slice(start, stop) for start, stop in pairwise(cuts)]

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


class Rows(Protocol):
    """All the annotation rows of a split, as NumPy arrays that are coded as in a `Batch`."""

    @property
    def first_row(self) -> NDArray[np.int64]:
        """(images + 1,) the position of each image's first row, followed by the number of rows."""

    @property
    def label(self) -> NDArray[Any]:
        """(rows,) class indices, or real values."""

    @property
    def concepts(self) -> NDArray[np.float32]:
        """(rows, k) the concepts' values, with NaN where one is missing."""

    @property
    def privileged(self) -> NDArray[np.signedinteger[Any]]:
        """(rows, p) indices of categories or bins, with −1 where a value is missing."""


class BatchSource(Protocol):
    """What the training loop needs from a loader. Every rank gets the same number of batches."""

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]:
        """Yield this rank's batches of `epoch`, skipping the first `start` of them. Both count from 0."""
