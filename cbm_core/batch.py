"""One rank's share of a global batch."""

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
    """B images with their R >= B annotation rows, grouped by image.

    The weights are one over a count in the *global* batch. A weighted sum is therefore this part's
    share of the global mean, however the batch is cut between ranks and micro-batches.
    """

    image: Tensor  # (B, 3, H, W) uint8 or uint16; or (B, D), a frozen backbone's stored features
    sample: Tensor  # (B,) each image's position in its split
    owner: Tensor  # (R,) each row's image, as a position in this batch
    row: Tensor  # (R,) each row's position in its split
    label: Tensor  # (R,) class index or real value
    concepts: Tensor  # (R, k) 0 or 1, category index or z-score; NaN where missing
    privileged: Tensor  # (R, p) category or bin index; -1 where missing or unseen in training
    row_weight: Tensor  # (R,) in training, times the weight of the row and of its class
    concept_weight: Tensor  # (R, k) zero where missing
    global_size: int  # images on all ranks together
    jitter: Tensor | None = None  # (B, 2) brightness and saturation, where a GPU is yet to apply them
    label_smoothing: float = 0.0  # for `label_loss` to apply

    def __len__(self) -> int:
        return len(self.sample)

    def per_row(self, per_image: Tensor) -> Tensor:
        """Repeat each image's value for each of its rows."""
        return per_image if len(self.owner) == len(self) else per_image.index_select(0, self.owner)

    def mean(self, per_row: Tensor) -> Tensor:
        """This part's share of the mean over all rows of the global batch."""
        if per_row.shape != self.row_weight.shape:  # broadcasting would give a wrong loss, and no error
            raise UserError(
                f"batch.mean takes one value for each of the {len(self.row)} rows, not the shape {list(per_row.shape)}."
            )
        return (per_row * self.row_weight).sum()

    def concept_means(self, per_row_and_concept: Tensor) -> Tensor:
        """The same for each concept, over the rows where that concept is known."""
        return (per_row_and_concept * self.concept_weight).sum(0)

    def to(self, device: torch.device) -> Self:
        if device == self.image.device == self.label.device:  # a GPU's loader brings only the images there
            return self
        return replace(self, **{k: v.to(device, non_blocking=True) for k, v in self._tensors().items()})

    def to_gpu(self, device: torch.device, side: torch.cuda.Stream) -> Self:
        """Copy on a side stream, so that the copy overlaps with the step before."""
        with torch.cuda.stream(side):
            moved = self.to(device)
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)
        for tensor in moved._tensors().values():
            tensor.record_stream(main)
        return moved.jittered()

    def jittered(self) -> Self:
        if self.jitter is None:
            return self
        pixels, (brightness, saturation) = self.image.float(), self.jitter.T[..., None, None, None]
        grey = (LUMA[0] * pixels[:, :1]).add_(pixels[:, 1:2], alpha=LUMA[1]).add_(pixels[:, 2:], alpha=LUMA[2])
        pixels.lerp_(grey, 1 - saturation).mul_(brightness).round_().clamp_(0, torch.iinfo(self.image.dtype).max)
        return replace(self, image=pixels.to(self.image.dtype), jitter=None)

    def slice(self, start: int, stop: int) -> Self:
        """The images from `start` to `stop`, with their rows."""
        first, last = torch.searchsorted(self.owner, torch.tensor([start, stop])).tolist()
        parts = {
            name: tensor[start:stop] if name in ("image", "sample", "jitter") else tensor[first:last]
            for name, tensor in self._tensors().items()
        }
        return replace(self, **{**parts, "owner": parts["owner"] - start})

    def split(self, parts: int) -> list[Self]:
        """Cut into nearly equal parts, some of which may be empty."""
        if parts == 1:
            return [self]
        cuts = (-(-len(self) * part // parts) for part in range(parts + 1))
        return [self.slice(start, stop) for start, stop in pairwise(cuts)]

    def _tensors(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


class Rows(Protocol):
    """All the annotation rows of a split, coded as in a batch."""

    @property
    def first_row(self) -> NDArray[np.int64]:
        """Of each image, and then the number of rows."""

    @property
    def label(self) -> NDArray[Any]: ...

    @property
    def concepts(self) -> NDArray[np.float32]: ...

    @property
    def privileged(self) -> NDArray[np.signedinteger[Any]]: ...


class BatchSource(Protocol):
    """What the loop needs of a loader. Every rank gets the same number of batches."""

    def __len__(self) -> int: ...

    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]: ...
