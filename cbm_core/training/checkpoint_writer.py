"""Writes checkpoints on a thread, from a snapshot, while training goes on."""

import threading
import time
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from cbm_core.storage.tensor_files import Tensors, are_finite
from cbm_core.training.checkpoints import Checkpoint, Checkpoints


class CheckpointWriter:
    """Copies the training state to host memory, and saves that snapshot on a background thread.

    Only one checkpoint is written at a time, and the host memory is reused. A snapshot with values that are not finite
    is not written.
    """

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints = checkpoints
        self.seconds_to_save = 0.0  # how long the last write took
        self.saved_points = 0  # how many points of the learning curves the last saved checkpoint holds
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="cbm-checkpoints")
        self._saving: Future[None] | None = None
        self._host: Tensors = {}
        self._is_copied = threading.Event()
        self._is_copied.set()

    def is_busy(self) -> bool:
        """Return whether a write is under way. If the last write has failed, raise its error."""
        if self._saving and self._saving.done():
            self.wait()
        return self._saving is not None

    def start(self, checkpoint: Checkpoint, non_finite: Tensor, buffers: Collection[str]) -> None:
        """Start saving a checkpoint, after any earlier write has finished.

        Call `wait_for_snapshot` before you change any of its tensors, other than the buffers.

        Args:
            checkpoint: The live training state.
            non_finite: The stepper's flag. If it is set, nothing is written.
            buffers: The names of the model's buffers. They are copied at once, since the next forward pass changes
                them.
        """
        self.wait()
        deferred_copies: list[tuple[Tensor, Tensor]] = []

        def copy(name: str, tensor: Tensor, changes_soon: bool = False) -> Tensor:
            """Return the host tensor that will hold a copy of `tensor`, and start or schedule that copy."""
            if name not in self._host:
                self._host[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            if changes_soon or tensor.is_cuda:  # a GPU queues the copy before the next step, so no one waits
                return self._host[name].copy_(tensor, non_blocking=True)
            deferred_copies.append((self._host[name], tensor))
            return self._host[name]

        snapshot = Checkpoint(
            checkpoint.cursor.model_copy(update={"history": list(checkpoint.cursor.history)}),
            {name: copy(f"model/{name}", tensor, name in buffers) for name, tensor in checkpoint.model.items()},
            {name: copy(f"optimizer/{name}", tensor) for name, tensor in checkpoint.optimizer.items()},
            checkpoint.best,  # needs no copy, since it never changes
        )
        flag = copy("non_finite", non_finite, changes_soon=True)
        copied_from_gpu = None
        if non_finite.is_cuda:
            copied_from_gpu = torch.cuda.Event(blocking=True)
            copied_from_gpu.record(torch.cuda.current_stream(non_finite.device))
        self._is_copied.clear()
        self._saving = self._thread.submit(self._save, snapshot, flag, deferred_copies, copied_from_gpu)

    def wait_for_snapshot(self) -> None:
        """Wait until the live tensors have been copied, so that they may change again."""
        self._is_copied.wait()

    def wait(self) -> None:
        """Wait until any write under way has finished. If it failed, raise its error."""
        saving = self._saving
        self._saving = None
        if saving:
            saving.result()

    def close(self) -> None:
        """Finish any write under way without raising its error, and free the host memory."""
        self._thread.shutdown()
        self._host.clear()

    def _save(
        self,
        snapshot: Checkpoint,
        non_finite: Tensor,
        copies: list[tuple[Tensor, Tensor]],
        copied_from_gpu: "torch.cuda.Event | None",
    ) -> None:
        """On the background thread: finish the (target, source) `copies`, and write the snapshot if it is finite."""
        started = time.monotonic()
        try:
            for target, source in copies:
                target.copy_(source)
        finally:
            self._is_copied.set()
        if copied_from_gpu:
            copied_from_gpu.synchronize()
        if not non_finite and are_finite(snapshot.model):  # otherwise the loop's next check stops all ranks
            self.checkpoints.save(snapshot)
            self.saved_points = len(snapshot.cursor.history)
        self.seconds_to_save = time.monotonic() - started
