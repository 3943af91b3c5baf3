"""Runs a function over a split, and gathers its value for every annotation row on every rank."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from cbm_core.batch import Batch, BatchSource
from cbm_core.events import Emit, Progress, ignore
from cbm_core.ranks import Ranks

Columns = dict[str, Tensor]


@torch.no_grad()
def collect(
    per_row: Callable[[Batch], Columns], source: BatchSource, ranks: Ranks, emit: Emit = ignore, task: str = ""
) -> Columns:
    """The rows come on the CPU in stored order, so even sums of them round alike on any number of ranks."""
    local: dict[str, list[Tensor]] = defaultdict(list)
    for done, batch in enumerate(source.batches(), start=1):
        for name, values in {**per_row(batch.to(ranks.device)), "row": batch.row}.items():
            local[name].append(values)
        emit(Progress(task, done, len(source)))
    shares = ranks.gather({name: torch.cat(parts).cpu() for name, parts in local.items()})
    columns = {name: torch.cat([share[name] for share in shares]) for name in local}
    in_order = columns.pop("row").argsort()
    return {name: values[in_order] for name, values in columns.items()}
