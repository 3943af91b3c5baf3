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
    """One at a time, into host memory that is used again. A snapshot that is not finite is not written."""

    def __init__(self, checkpoints: Checkpoints) -> None:
        self.checkpoints, self.seconds_to_save = checkpoints, 0.0
        self.saved_points = 0  # of the cursor's history
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="cbm-checkpoints")
        self._saving: Future[None] | None = None
        self._host: Tensors = {}
        self._is_copied = threading.Event()
        self._is_copied.set()

    def is_busy(self) -> bool:
        """This and `wait` raise the error of a write that has failed."""
        if self._saving and self._saving.done():
            self.wait()
        return self._saving is not None

    def start(self, checkpoint: Checkpoint, non_finite: Tensor, buffers: Collection[str]) -> None:
        """The next forward pass changes the model's `buffers`. Call `wait_for_snapshot` before changing the rest."""
        self.wait()
        later: list[tuple[Tensor, Tensor]] = []

        def copy(name: str, tensor: Tensor, changes_soon: bool = False) -> Tensor:
            if name not in self._host:
                self._host[name] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
            if changes_soon or tensor.is_cuda:  # a GPU queues the copy ahead of the next step, and nothing waits
                return self._host[name].copy_(tensor, non_blocking=True)
            later.append((self._host[name], tensor))
            return self._host[name]

        snapshot = Checkpoint(
            checkpoint.cursor.model_copy(update={"history": list(checkpoint.cursor.history)}),
            {name: copy(f"model/{name}", tensor, name in buffers) for name, tensor in checkpoint.model.items()},
            {name: copy(f"optimizer/{name}", tensor) for name, tensor in checkpoint.optimizer.items()},
            checkpoint.best,  # a snapshot already
        )
        flag, arrival = copy("non_finite", non_finite, changes_soon=True), None
        if non_finite.is_cuda:
            arrival = torch.cuda.Event(blocking=True)
            arrival.record(torch.cuda.current_stream(non_finite.device))
        self._is_copied.clear()
        self._saving = self._thread.submit(self._save, snapshot, flag, later, arrival)

    def wait_for_snapshot(self) -> None:
        self._is_copied.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        """Finish the write under way, without raising its error."""
        self._thread.shutdown()
        self._host.clear()

    def _save(
        self,
        snapshot: Checkpoint,
        non_finite: Tensor,
        copies: list[tuple[Tensor, Tensor]],
        arrival: "torch.cuda.Event | None",
    ) -> None:
        started = time.monotonic()
        try:
            for target, source in copies:
                target.copy_(source)
        finally:
            self._is_copied.set()
        if arrival:
            arrival.synchronize()
        if not non_finite and are_finite(snapshot.model):  # if not, all ranks stop at their next common check
            self.checkpoints.save(snapshot)
            self.saved_points = len(snapshot.cursor.history)
        self.seconds_to_save = time.monotonic() - started
