"""Pools of decoders, on threads or in separate processes. Both return batches in the order of submission."""

import ctypes
import math
import mmap
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Protocol

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from cbm_core.errors import DecoderDied
from cbm_core.images.decoding import Pixels
from cbm_shards.hashed_rng import Indices
from cbm_shards.loading.decoder import Decoder
from cbm_shards.loading.decoder_server import LONGEST_MESSAGE, FillRequest, MemoryLayout
from cbm_shards.loading.gpu_upload import Uploader

MOST_PROCESSES = 64  # all their requests and answers then fit in the socket's buffers
SHARDS_PER_MESSAGE = 4096
SECONDS_TO_END = 1
SERVER = "from cbm_shards.loading.decoder_server import main; main()"


class DecoderPool(Protocol):
    """Decoders that prepare batches in the background."""

    def submit(self, samples: Indices, epoch: int, size: int) -> None:
        """Start decoding the images `samples` as one batch, augmented for `epoch`, with sides of `size`."""

    def collect(self) -> Tensor:
        """Wait for the oldest submitted batch, and return its pixels, (B, H, W, 3). The caller may keep them."""

    def prefetch(self, shards: list[int]) -> None:
        """Start downloading the shards with the numbers `shards`, if they are in a bucket."""

    def close(self) -> None:
        """Stop the decoders, and drop any unfinished batches."""


class DecoderThreads:
    """A `DecoderPool` of `count` threads. They start at once, but share the GIL with the caller."""

    def __init__(self, decoder: Decoder, count: int, pin_memory: bool) -> None:
        self._decoder = decoder
        self._count = count
        self._pin_memory = pin_memory
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="cbm-images")
        self._pending: deque[tuple[Tensor, list[Future[None]]]] = deque()

    def submit(self, samples: Indices, epoch: int, size: int) -> None:
        """Allocate a batch for `samples`, and give each thread a part of it to fill."""
        pixels = _empty_pixels((len(samples), size, size, 3), self._decoder.images.dtype, self._pin_memory)
        parts = _split_among(len(samples), self._count)
        tasks = [self._pool.submit(self._decoder.fill, samples[part], epoch, pixels.numpy()[part]) for part in parts]
        self._pending.append((pixels, tasks))

    def collect(self) -> Tensor:
        """Wait for the oldest submitted batch, and return its pixels."""
        pixels, tasks = self._pending.popleft()
        for task in tasks:
            task.result()
        return pixels

    def prefetch(self, shards: list[int]) -> None:
        """Start downloading the `shards`, if they are in a bucket."""
        self._decoder.prefetch(shards)

    def close(self) -> None:
        """Stop the threads."""
        self._pool.shutdown(cancel_futures=True)


class DecoderProcesses:
    """A `DecoderPool` of processes, for Linux. The caller's process runs no thread for it, and no work per image.

    Args:
        decoder: What each process runs.
        count: The number of processes.
        layout: The shared memory. It needs one slot more than there are batches in progress, since a GPU may still be
            reading the previous batch.
        pin_memory: Return batches in pinned memory.
        gpu: If given, batches are copied straight to this device.
    """

    def __init__(
        self, decoder: Decoder, count: int, layout: MemoryLayout, pin_memory: bool, gpu: torch.device | None
    ) -> None:
        self._count = min(count, MOST_PROCESSES)
        self._layout = layout
        self._pin_memory = pin_memory
        self._connection, server_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.settimeout(None)  # whatever default the program has set
        with server_end, _memory_file() as memory_file, _memory_file() as setup_file:
            os.ftruncate(memory_file, layout.bytes)
            self._memory = mmap.mmap(memory_file, 0)
            with os.fdopen(setup_file, "wb", closefd=False) as setup:
                cloudpickle.dump((decoder, layout), setup)  # an augmentation may be defined in a notebook
                setup.seek(0)
            # A new program, since forking one that runs CUDA, Ray or OpenMP is unsafe, and multiprocessing's
            # `spawn` would run the user's script again.
            self.supervisor = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVER, *map(str, (server_end.fileno(), memory_file, self._count))],
                stdin=setup_file,
                pass_fds=(server_end.fileno(), memory_file),
                env={**os.environ, **_one_thread_each(), "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # so that Ctrl-C reaches only the run, even while they start
            )
        self._uploader = Uploader(self._memory, gpu) if gpu else None
        self._stop_decoders = weakref.finalize(
            self, _stop_decoders, self.supervisor, self._connection, self._uploader, os.getpid()
        )
        self._pending: deque[tuple[int, Pixels]] = deque()
        self._unanswered = [0] * layout.slots  # the open requests of each slot
        self._next_slot = 0
        self._failures: dict[int, Exception] = {}

    def submit(self, samples: Indices, epoch: int, size: int) -> None:
        """Put `samples` into the next slot of shared memory, and send a request for each part of the batch."""
        slot = self._next_slot
        self._next_slot = (slot + 1) % self._layout.slots
        if self._uploader:
            self._uploader.wait_for(slot)
        shared_samples, pixels = self._layout.slot(self._memory, slot, len(samples), size)
        shared_samples[:] = samples
        self._pending.append((slot, pixels))
        for part in _split_among(len(samples), self._count):
            self._unanswered[slot] += 1
            self._send(FillRequest(slot, part.start, part.stop, epoch, size))

    def collect(self) -> Tensor:
        """Wait for the oldest submitted batch, and return a copy of its pixels. Raise any error of its decoders."""
        slot, pixels = self._pending.popleft()
        while self._unanswered[slot]:
            answered, failure = self._receive()
            self._unanswered[answered] -= 1
            if failure:
                self._failures.setdefault(answered, failure)
        if slot in self._failures:
            raise self._failures.pop(slot)
        if self._uploader:
            return self._uploader.upload(slot, pixels)
        copy = _empty_pixels(pixels.shape, pixels.dtype, self._pin_memory)
        copy.numpy()[...] = pixels
        return copy

    def prefetch(self, shards: list[int]) -> None:
        """Ask a decoder to start downloading the `shards`."""
        for start in range(0, len(shards), SHARDS_PER_MESSAGE):
            self._send(shards[start : start + SHARDS_PER_MESSAGE])

    def close(self) -> None:
        """Stop the processes."""
        self._stop_decoders()

    def _send(self, request: object) -> None:
        """Send a `request` to whichever decoder is free."""
        with suppress(ConnectionError):  # the next `collect` reports it
            self._connection.send(pickle.dumps(request), socket.MSG_NOSIGNAL)

    def _receive(self) -> tuple[int, Exception | None]:
        """Wait for an answer, and return its slot and any error. Raise `DecoderDied` if the processes have ended."""
        with suppress(ConnectionError):
            if message := self._connection.recv(LONGEST_MESSAGE):
                answer: tuple[int, Exception | None] = pickle.loads(message)
                return answer
        status = self.supervisor.wait()
        if 0 <= status <= 128:
            raise DecoderDied(f"A decoder process ended with status {status}.")
        signal_number = -status if status < 0 else status - 128
        cause = ", which usually means that memory ran out" if signal_number == signal.SIGKILL else ""
        raise DecoderDied(f"A decoder process was ended by {signal.Signals(signal_number).name}{cause}.")


def _stop_decoders(
    supervisor: "subprocess.Popen[bytes]", connection: socket.socket, uploader: Uploader | None, owner: int
) -> None:
    """End the decoder processes and unpin their memory, if this is the process `owner` that started them."""
    if os.getpid() != owner:  # a fork of the owner inherits this finalizer, and must not stop the decoders
        return
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # closing is not enough while such a fork is alive
    try:
        supervisor.wait(timeout=SECONDS_TO_END)
    except subprocess.TimeoutExpired:  # it is still starting
        os.killpg(supervisor.pid, signal.SIGKILL)
        supervisor.wait()
    if uploader:
        uploader.close()


@contextmanager
def _memory_file() -> Iterator[int]:
    """Yield the descriptor of a nameless file in memory. Nothing is left behind, and /dev/shm does not limit it."""
    # Conda's Python lacks os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"cbm-decoders", 1)  # close on exec
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _one_thread_each() -> dict[str, str]:
    """Return the environment variables that limit the numerical libraries to one thread."""
    return dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def _split_among(images: int, decoders: int) -> list[slice]:
    """Divide a batch of `images` into at most one slice for each of the `decoders`."""
    size = max(1, math.ceil(images / decoders))
    return [slice(start, min(start + size, images)) for start in range(0, images, size)]


def _empty_pixels(shape: tuple[int, ...], dtype: np.dtype[np.uint8 | np.uint16], pin_memory: bool) -> Tensor:
    return torch.empty(shape, dtype=torch.uint16 if dtype == np.uint16 else torch.uint8, pin_memory=pin_memory)
