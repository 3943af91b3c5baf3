"""Runs a function over a split on all ranks, and gathers its value for every annotation row."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from cbm_core.batch import Batch, BatchSource
from cbm_core.events import Emit, Progress, ignore_event
from cbm_core.ranks import Ranks

Columns = dict[str, Tensor]  # tensors by name, whose first dimension is the annotation row


@torch.no_grad()
def collect_rows(
    per_row: Callable[[Batch], Columns], source: BatchSource, ranks: Ranks, emit: Emit = ignore_event, task: str = ""
) -> Columns:
    """Apply a function to every batch, and join its results from all ranks. Every rank must call this.

    Args:
        per_row: Takes a batch on this rank's device, and returns tensors with an entry for each annotation row.
        source: This rank's batches.
        ranks: The processes that share the work.
        emit: Receives the progress.
        task: The name of the progress bar.

    Returns:
        The tensors for all rows, on the CPU. The rows are in their stored order, so that even the rounding of a sum
        is the same for any number of ranks.
    """
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for done, batch in enumerate(source.batches(), start=1):
        for name, values in {**per_row(batch.to(ranks.device)), "row": batch.row}.items():
            parts[name].append(values)
        emit(Progress(task, done, len(source)))
    # Each column is freed as soon as it is copied, so that the memory holds little more than the result.
    by_rank = ranks.gather({name: torch.cat(parts.pop(name)).cpu() for name in list(parts)})
    stored_order = torch.cat([of_rank.pop("row") for of_rank in by_rank]).argsort()
    return {name: torch.cat([of_rank.pop(name) for of_rank in by_rank])[stored_order] for name in list(by_rank[0])}
