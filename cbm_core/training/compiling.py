"""`compile=true`: runs a method's training step through `torch.compile`, and on a GPU as CUDA graphs.

There are these exceptions:

- If images differ in their number of annotation rows, only the backbone is compiled.
- An epoch's short last batch runs uncompiled. With CUDA graphs it is compiled too, which `drop_last=true` avoids.
- There are no CUDA graphs with `micro_batch_size`, with sync norm on several workers, or under Ray before torch 2.14.
- Evaluation, heads on stored features, and methods whose `can_compile` is false are not compiled.
"""

import threading
from typing import Any

import torch
from torch import nn

from cbm_core.batch import Batch
from cbm_core.config import RunConfig
from cbm_core.models.method import Loss, Method
from cbm_core.ranks import Ranks

# Each of `train_sizes` has a full batch and a short one, and each of those can have two sizes of micro-batch.
MOST_SHAPES = 32


class CompiledMethod(nn.Module):
    """Wraps a method, and compiles its `forward` for the training steps.

    The method itself is unchanged, so evaluation is not compiled, and the weights keep their names. Code is compiled
    for exact shapes. PyTorch caches it on disk under a hash of the graph, which holds no learning rate, seed or loss
    weight, so a sweep's trials share it.

    Args:
        method: The method to train.
        config: The stage's config.
        ranks: This worker's place among all workers.
        has_fixed_rows: Whether all training images have the same number of annotation rows. If not, only the backbone
            has fixed shapes, and only the backbone is compiled.
    """

    def __init__(self, method: Method[Any], config: RunConfig, ranks: Ranks, has_fixed_rows: bool) -> None:
        super().__init__()
        self.method = method
        self.config = config
        self.ranks = ranks
        self.compiles_whole_method = has_fixed_rows
        # Replaying a CUDA graph would overwrite the gradients that micro-batches add up. Nor can a graph wait for
        # other ranks, as sync norm does.
        syncs = config.backbone.norm == "sync" and ranks.size > 1
        self.uses_graphs = (
            ranks.device.type == "cuda"
            and not (config.micro_batch_size or syncs)
            and _cuda_graphs_work_on_this_thread()
        )
        options = {"triton.cudagraphs": self.uses_graphs, "fallback_random": True}  # draw as eager code does
        target = method.forward if has_fixed_rows else method.predictor.encoder.network.forward
        self._compiled = torch.compile(target, dynamic=False, options=dict(options))

    def should_compile(self, batch: Batch, micro_batches: int) -> bool:
        """Return whether to compile the step on `batch`, which has this many `micro_batches`. All ranks agree.

        A head on stored features trains in less time than compiling takes. A short last batch runs eagerly, which saves
        a second compilation. But CUDA graphs keep their memory, so with them the short batch gets a graph too, which
        shares that memory.
        """
        fewest_images = batch.global_size // self.ranks.size // micro_batches
        is_full = batch.global_size == self.config.batch_size
        return batch.image.ndim == 4 and fewest_images >= 2 and (is_full or self.uses_graphs)

    def forward(self, batch: Batch, eager: bool) -> dict[str, Loss]:
        """Return the method's losses for `batch`, from the compiled code unless `eager` is true."""
        encoder = self.method.predictor.encoder
        if eager:
            return self.method.forward(batch)
        if self.uses_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            encoder.compiled_network = None if self.compiles_whole_method else self._compiled
            with torch._dynamo.config.patch(recompile_limit=MOST_SHAPES):
                losses: dict[str, Loss] = self._compiled(batch) if self.compiles_whole_method else self.method(batch)
        finally:
            encoder.compiled_network = None
        # Copy the values out of the graph's memory, which its next replay overwrites.
        return {name: Loss(loss.value.clone(), loss.weight) for name, loss in losses.items()}


def _cuda_graphs_work_on_this_thread() -> bool:
    """Return whether CUDA graphs can be used on the calling thread.

    Before version 2.14, PyTorch's graphs fail on any thread but the first to use them. Ray starts a thread for each
    trial.
    """
    return torch.__version__ >= "2.14" or threading.current_thread() is threading.main_thread()
