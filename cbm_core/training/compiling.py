"""`compile=true`: a method's losses through `torch.compile`, and on a GPU as CUDA graphs."""

import threading
from typing import Any

import torch
from torch import nn

from cbm_core.batch import Batch
from cbm_core.config import RunConfig
from cbm_core.models.method import Loss, Method
from cbm_core.ranks import Ranks

MOST_SHAPES = 32  # each of `train_sizes` has a full batch and a short one, and each of those two sizes of micro-batch


class CompiledMethod(nn.Module):
    """For training steps only. The method itself stays as it is, so evaluation is eager and weights keep their names.

    Code is compiled for exact shapes. If images differ in their number of annotation rows, only the backbone's shapes
    are fixed, and only it is compiled. PyTorch keeps the code on disk under a hash of the graph, which holds no
    learning rate, seed or loss weight, so a sweep's trials share it.
    """

    def __init__(self, method: Method[Any], config: RunConfig, ranks: Ranks, has_fixed_rows: bool) -> None:
        super().__init__()
        self.method, self.config, self.ranks, self.is_whole = method, config, ranks, has_fixed_rows
        # A graph's next replay overwrites the gradients that micro-batches add up, and sync norm waits on other ranks.
        syncs = config.backbone.norm == "sync" and ranks.size > 1
        self.uses_graphs = (
            ranks.device.type == "cuda" and not (config.micro_batch_size or syncs) and _graphs_work_here()
        )
        options = {"triton.cudagraphs": self.uses_graphs, "fallback_random": True}  # the same draws as eager code
        target = method.forward if has_fixed_rows else method.predictor.encoder.network.forward
        self._compiled = torch.compile(target, dynamic=False, options=dict(options))

    def suits(self, batch: Batch, micro_batches: int) -> bool:
        """The same on every rank. A head on stored features trains in less time than compiling takes.

        A short last batch runs eagerly, which saves compiling twice. CUDA graphs hold on to their memory, so with them
        it gets a graph of its own, which shares that memory.
        """
        fewest_images = batch.global_size // self.ranks.size // micro_batches
        is_full = batch.global_size == self.config.batch_size
        return batch.image.ndim == 4 and fewest_images >= 2 and (is_full or self.uses_graphs)

    def forward(self, batch: Batch, eager: bool) -> dict[str, Loss]:
        encoder = self.method.predictor.encoder
        if eager:
            return self.method.forward(batch)
        if self.uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            encoder.compiled_network = None if self.is_whole else self._compiled
            with torch._dynamo.config.patch(recompile_limit=MOST_SHAPES):
                losses: dict[str, Loss] = self._compiled(batch) if self.is_whole else self.method(batch)
        finally:
            encoder.compiled_network = None
        return {name: Loss(loss.value.clone(), loss.weight) for name, loss in losses.items()}  # out of a graph's memory


def _graphs_work_here() -> bool:
    """Before 2.14, PyTorch's CUDA graphs fail on any thread but the first to use them. Ray starts one per trial."""
    return torch.__version__ >= "2.14" or threading.current_thread() is threading.main_thread()
