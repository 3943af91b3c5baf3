"""Decoders on threads or in processes of their own. Either kind gives batches back in the order of asking."""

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
from cbm_shards.loading.decoder_server import LONGEST_MESSAGE, Fill, Layout
from cbm_shards.loading.uploads import Uploader

MOST_PROCESSES = 64  # all their requests and answers then fit in the socket's buffers
SHARDS_PER_MESSAGE = 4096
SECONDS_TO_END = 1
SERVER = "from cbm_shards.loading.decoder_server import main; main()"


class DecoderPool(Protocol):
    def submit(self, samples: Indices, epoch: int, size: int) -> None: ...

    def collect(self) -> Tensor:
        """The oldest batch's pixels, (B, H, W, 3), in memory that the caller may keep."""

    def expect(self, shards: list[int]) -> None: ...

    def close(self) -> None: ...


class DecoderThreads:
    """They start at once, but share the GIL with the caller."""

    def __init__(self, decoder: Decoder, count: int, pin_memory: bool) -> None:
        self._decoder, self._count, self._pin_memory = decoder, count, pin_memory
        self._pool = ThreadPoolExecutor(count, thread_name_prefix="cbm-images")
        self._pending: deque[tuple[Tensor, list[Future[None]]]] = deque()

    def submit(self, samples: Indices, epoch: int, size: int) -> None:
        pixels = _empty((len(samples), size, size, 3), self._decoder.images.dtype, self._pin_memory)
        parts = _parts(len(samples), self._count)
        tasks = [self._pool.submit(self._decoder.fill, samples[part], epoch, pixels.numpy()[part]) for part in parts]
        self._pending.append((pixels, tasks))

    def collect(self) -> Tensor:
        pixels, tasks = self._pending.popleft()
        for task in tasks:
            task.result()
        return pixels

    def expect(self, shards: list[int]) -> None:
        self._decoder.expect(shards)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class DecoderProcesses:
    """For Linux. The caller's process runs no thread for them, and does no work for each image.

    `layout` needs a slot more than there are batches under way, since a GPU may still be reading the last one.
    """

    def __init__(
        self, decoder: Decoder, count: int, layout: Layout, pin_memory: bool, gpu: torch.device | None
    ) -> None:
        self._count, self._layout, self._pin_memory = min(count, MOST_PROCESSES), layout, pin_memory
        self._connection, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._connection.settimeout(None)  # whatever default the program has set
        with theirs, _memory_file() as memory_file, _memory_file() as setup_file:
            os.ftruncate(memory_file, layout.bytes)
            self._memory = mmap.mmap(memory_file, 0)
            with os.fdopen(setup_file, "wb", closefd=False) as setup:
                cloudpickle.dump((decoder, layout), setup)  # an augmentation may be defined in a notebook
                setup.seek(0)
            # A new program, since forking one that runs CUDA, Ray or OpenMP is unsafe, and multiprocessing's
            # `spawn` would run the user's script again.
            self.supervisor = subprocess.Popen(
                [sys.executable, "-P", "-c", SERVER, *map(str, (theirs.fileno(), memory_file, self._count))],
                stdin=setup_file,
                pass_fds=(theirs.fileno(), memory_file),
                env={**os.environ, **_one_thread_each(), "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                process_group=0,  # so that Ctrl-C reaches only the run, even while they start
            )
        self._uploader = Uploader(self._memory, gpu) if gpu else None
        self._end = weakref.finalize(self, _end, self.supervisor, self._connection, self._uploader, os.getpid())
        self._pending: deque[tuple[int, Pixels]] = deque()
        self._unanswered, self._next_slot = [0] * layout.slots, 0
        self._failures: dict[int, Exception] = {}

    def submit(self, samples: Indices, epoch: int, size: int) -> None:
        slot, self._next_slot = self._next_slot, (self._next_slot + 1) % self._layout.slots
        if self._uploader:
            self._uploader.wait_for(slot)
        shared_samples, pixels = self._layout.slot(self._memory, slot, len(samples), size)
        shared_samples[:] = samples
        self._pending.append((slot, pixels))
        for part in _parts(len(samples), self._count):
            self._unanswered[slot] += 1
            self._send(Fill(slot, part.start, part.stop, epoch, size))

    def collect(self) -> Tensor:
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
        copy = _empty(pixels.shape, pixels.dtype, self._pin_memory)
        copy.numpy()[...] = pixels
        return copy

    def expect(self, shards: list[int]) -> None:
        for start in range(0, len(shards), SHARDS_PER_MESSAGE):
            self._send(shards[start : start + SHARDS_PER_MESSAGE])

    def close(self) -> None:
        self._end()

    def _send(self, request: object) -> None:
        with suppress(ConnectionError):  # the next `collect` reports it
            self._connection.send(pickle.dumps(request), socket.MSG_NOSIGNAL)

    def _receive(self) -> tuple[int, Exception | None]:
        with suppress(ConnectionError):
            if message := self._connection.recv(LONGEST_MESSAGE):
                answer: tuple[int, Exception | None] = pickle.loads(message)
                return answer
        status = self.supervisor.wait()
        if 0 <= status <= 128:
            raise DecoderDied(f"A decoder process ended with status {status}.")
        ending = -status if status < 0 else status - 128
        cause = ", which usually means that memory ran out" * (ending == signal.SIGKILL)
        raise DecoderDied(f"A decoder process was ended by {signal.Signals(ending).name}{cause}.")


def _end(
    supervisor: "subprocess.Popen[bytes]", connection: socket.socket, uploader: Uploader | None, owner: int
) -> None:
    if os.getpid() != owner:  # a fork of the owner has a copy of this, but the decoders are not its own
        return
    with connection, suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)  # closing would not do, if such a fork is alive
    try:
        supervisor.wait(timeout=SECONDS_TO_END)
    except subprocess.TimeoutExpired:  # it is still starting
        os.killpg(supervisor.pid, signal.SIGKILL)
        supervisor.wait()
    if uploader:
        uploader.close()


@contextmanager
def _memory_file() -> Iterator[int]:
    """Shared memory that has no name, so none is left behind, and that is not limited by the size of /dev/shm."""
    # Conda's Python lacks os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"cbm-decoders", 1)  # close on exec
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _one_thread_each() -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def _parts(images: int, decoders: int) -> list[slice]:
    each = max(1, math.ceil(images / decoders))
    return [slice(start, min(start + each, images)) for start in range(0, images, each)]


def _empty(shape: tuple[int, ...], dtype: np.dtype[np.uint8 | np.uint16], pin_memory: bool) -> Tensor:
    return torch.empty(shape, dtype=torch.uint16 if dtype == np.uint16 else torch.uint8, pin_memory=pin_memory)
