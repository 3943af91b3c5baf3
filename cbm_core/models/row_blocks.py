"""Ways to work on many rows without a table of rows × classes: in blocks, on demand, or on a sample."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MOST_NUMBERS_WHOLE = 2**23  # a table of outputs up to this size is not cut into blocks
NUMBERS_IN_A_BLOCK = 2**20  # few enough to stay in the CPU's cache


class RowBlock(NamedTuple):
    """Some neighbouring rows of a mean loss."""

    rows: slice
    share: float  # of all rows
    # (concepts,) the factor for each concept's mean loss in this block.
    # It is the block's share of that concept's known values, divided by `share`.
    coverage: Tensor | float = 1.0


def is_large(rows: int, width: int) -> bool:
    """Return whether a table with so many `rows` and this `width` is cut into blocks."""
    return rows * width > MOST_NUMBERS_WHOLE


def rows_at_once(rows: int, width: int) -> int:
    """Return how many of the `rows` of a table with this `width` make a block."""
    return max(1, min(rows, NUMBERS_IN_A_BLOCK // width) if is_large(rows, width) else rows)


def row_blocks(rows: int, width: int, concepts: Tensor | None = None) -> list[RowBlock]:
    """Cut the `rows` of a table with this `width` into blocks. `concepts` (rows, k) has NaN for unknown values."""
    size = rows_at_once(rows, width)
    blocks = [RowBlock(slice(start, start + size), min(size, rows - start) / rows) for start in range(0, rows, size)]
    if concepts is None or len(blocks) <= 1:
        return blocks
    known = torch.stack([(~concepts[block.rows].isnan()).sum(0) for block in blocks])
    shares = known / known.sum(0).clamp(min=1)
    return [block._replace(coverage=share / block.share) for block, share in zip(blocks, shares, strict=True)]


@torch.no_grad()
def mean_over_blocks(mean_of: Callable[[RowBlock], Tensor], blocks: list[RowBlock]) -> Tensor:
    """Return the mean over all rows, from the function `mean_of` that gives it for one of the `blocks`."""
    return torch.stack([block.share * mean_of(block) for block in blocks]).sum(0)


@dataclass(frozen=True)
class LazyRows:
    """A table whose rows are computed, or read from a disk, when they are asked for."""

    shape: tuple[int, ...]
    read: Callable[[Tensor], Tensor]  # from (n,) positions to those n rows

    def __len__(self) -> int:
        """Return the number of rows."""
        return self.shape[0]

    def __getitem__(self, positions: Tensor) -> Tensor:
        """Return the rows at the (n,) `positions`."""
        return self.read(positions)

    def whole_if_small(self) -> "RowTable":
        """Return all rows as a tensor, unless they are too many."""
        return self if is_large(len(self), math.prod(self.shape[1:])) else self[torch.arange(len(self))]


RowTable = Tensor | LazyRows


def likeliest(logits: RowTable) -> Tensor:
    """Return the position of the largest of each row's `logits`."""
    blocks = torch.arange(len(logits)).split(rows_at_once(*logits.shape))
    return torch.cat([logits[positions].argmax(1) for positions in blocks])


def stratified_sample(label: Tensor, most: int) -> Tensor:
    """Return the ascending positions of at most `most` rows, in which each class of `label` keeps its share.

    Every class gets a row, and gives its first ones. Packing has put the rows in a seeded random order, so the sample
    is random. Findings and real labels have no classes, and give the first rows.
    """
    if len(label) <= most or label.is_floating_point():
        return torch.arange(min(most, len(label)), device=label.device)
    _, classes, sizes = label.unique(return_inverse=True, return_counts=True)
    place_in_class = classes.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[classes]
    progress: Tensor = place_in_class / sizes[classes]
    return progress.argsort(stable=True)[:most].sort().values
