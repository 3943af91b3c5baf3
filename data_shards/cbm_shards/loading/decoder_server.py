"""The program of the decoder processes: a supervisor, and the decoders that it forks.

The decoders take requests from one socket, so whichever is free gets the next. Samples and pixels pass through shared
memory. When a decoder dies or the loader's end of the socket closes, the supervisor ends them all.
"""

import ctypes
import mmap
import os
import pickle
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cbm_core.allocator import keep_freed_memory
from cbm_core.errors import CbmError
from cbm_core.images.decoding import Pixels
from cbm_shards.hashed_rng import Indices
from cbm_shards.loading.decoder import Decoder

LONGEST_MESSAGE = 2**17
PR_SET_PDEATHSIG = 1


class Fill(NamedTuple):
    slot: int
    start: int
    stop: int
    epoch: int
    size: int


@dataclass(frozen=True)
class Layout:
    """Of the shared memory: each slot has room for one batch's samples and pixels."""

    slots: int
    batch_size: int
    image_size: int
    dtype: np.dtype[Any]

    @property
    def bytes(self) -> int:
        return self.slots * (self.batch_size * 8 + self._pixel_bytes)

    def slot(self, memory: mmap.mmap, slot: int, count: int, size: int) -> tuple[Indices, Pixels]:
        """All the slots' samples come first, and then all their pixels."""
        samples = np.frombuffer(memory, np.int64, count, slot * self.batch_size * 8)
        start = self.slots * self.batch_size * 8 + slot * self._pixel_bytes
        return samples, np.frombuffer(memory, self.dtype, count * size * size * 3, start).reshape(count, size, size, 3)

    @property
    def _pixel_bytes(self) -> int:
        return self.batch_size * self.image_size**2 * 3 * self.dtype.itemsize


def supervise(connection: socket.socket, memory_file: int, count: int) -> int:
    """Return the status of the first decoder to end, as a shell would give it."""
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)  # a run that is asked to end needs a last batch before it saves
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the loader's program ignores it, we could not wait for one
    with suppress(OSError):  # a sandbox may refuse
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # waking a decoder then never preempts training
    keep_freed_memory()
    decoder, layout = pickle.load(sys.stdin.buffer)
    memory, supervisor, decoders = mmap.mmap(memory_file, 0), os.getpid(), []
    for _ in range(count):
        if not (process := os.fork()):
            try:
                ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # or a later death would go unnoticed
                if os.getppid() == supervisor:
                    _serve(connection, decoder, layout, memory)
            finally:
                os._exit(1)
        decoders.append(process)

    def end_all() -> None:
        for process in decoders:
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)

    def end_with_the_loader() -> None:
        hang_up = select.poll()
        hang_up.register(connection, select.POLLRDHUP)
        hang_up.poll()
        end_all()

    threading.Thread(target=end_with_the_loader, daemon=True).start()
    first, status = os.wait()
    decoders.remove(first)
    end_all()
    for process in decoders:
        os.waitpid(process, 0)
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def _serve(connection: socket.socket, decoder: Decoder, layout: Layout, memory: mmap.mmap) -> None:
    """A request is a `Fill`, which is answered with its slot and any error, or a list of shards that are due soon."""
    while message := connection.recv(LONGEST_MESSAGE):
        request, failure = pickle.loads(message), None
        if isinstance(request, list):
            decoder.expect(request)
            continue
        slot, start, stop, epoch, size = request
        try:
            samples, pixels = layout.slot(memory, slot, stop, size)
            decoder.fill(samples[start:], epoch, pixels[start:])
        except (CbmError, OSError) as error:
            failure = error
        except Exception:  # a library's own exception may not survive pickling
            failure = CbmError(f"A decoder failed:\n{traceback.format_exc()}")
        connection.send(pickle.dumps((slot, failure)))


def main() -> None:
    connection, memory_file, count = map(int, sys.argv[1:])
    os._exit(supervise(socket.socket(fileno=connection), memory_file, count))
