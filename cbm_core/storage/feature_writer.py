"""Stores features on other threads, so that the thread that launches a GPU's kernels does not wait for a write."""

import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from torch import Tensor

from cbm_core.errors import CbmError
from cbm_core.storage.feature_files import PARTS_AT_ONCE, JoinedFile, part_path
from cbm_core.storage.files import Location
from cbm_core.storage.tensor_files import save_snapshot

PART_BYTES = 2**23  # a part is written when it has this size,
PART_SECONDS = 10  # or took this long to compute, so that a crash loses little


class FeatureWriter:
    """Collects the features of consecutive images into parts, and writes those in the background.

    It is a context manager. When its block ends, even with an error, everything that was added is written.

    Args:
        folder: Where the parts go.
        joined: A local file that gets the features too, if any.
        overflow_message: If given, features that are not finite are not written, and raise an error with this text.
    """

    def __init__(self, folder: Location, joined: JoinedFile | None, overflow_message: str | None) -> None:
        self.folder = folder
        self.joined = joined
        self.overflow_message = overflow_message
        self.written: list[range] = []  # the images of each part
        self._threads = ThreadPoolExecutor(PARTS_AT_ONCE, thread_name_prefix="cbm-features")
        self._writes: deque[Future[None]] = deque()
        self._images = range(0)  # those of the part that is being collected
        self._pieces: list[Tensor] = []
        self._last_copy: torch.cuda.Event | None = None
        self._begun_at = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._threads:
            self._end_part()
        if error is None:
            for write in self._writes:
                write.result()

    def add(self, start: int, features: Tensor) -> None:
        """Take the `features` of the images from `start` on. This waits only if the store is slower than the device."""
        if start != self._images.stop:
            self._end_part()
            self._images = range(start, start)
        piece = features.to("cpu", non_blocking=True)
        if features.is_cuda:
            copy = torch.cuda.Event(blocking=True)
            copy.record(torch.cuda.current_stream(features.device))
            self._last_copy = copy
        self._pieces.append(piece)
        self._images = range(self._images.start, start + len(features))
        if len(self._images) * features[0].nbytes >= PART_BYTES or time.monotonic() - self._begun_at > PART_SECONDS:
            self._end_part()
        while self._writes and (self._writes[0].done() or len(self._writes) > 2 * PARTS_AT_ONCE):
            self._writes.popleft().result()

    def _end_part(self) -> None:
        """Start writing what has been collected."""
        images, pieces = self._images, self._pieces
        self._images, self._pieces = images[len(images) :], []
        self._begun_at = time.monotonic()
        if pieces:
            self._writes.append(self._threads.submit(self._write, images, pieces, self._last_copy))

    def _write(self, images: range, pieces: list[Tensor], last_copy: "torch.cuda.Event | None") -> None:
        """On a background thread: wait until the `pieces` have left the GPU, and write them as one part."""
        if last_copy:
            last_copy.synchronize()
        features = np.concatenate([piece.numpy() for piece in pieces])  # PyTorch would start threads of its own
        if self.overflow_message and not np.isfinite(features).all():
            raise CbmError(self.overflow_message)
        save_snapshot(part_path(self.folder, images), {"features": torch.from_numpy(features)})
        if self.joined:
            self.joined.fill(images, features)
        self.written.append(images)
