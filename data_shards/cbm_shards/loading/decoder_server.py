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


class FillRequest(NamedTuple):
    """Asks a decoder to fill the images from `start` up to `stop` of the batch in one slot."""

    slot: int
    start: int
    stop: int
    epoch: int
    size: int


@dataclass(frozen=True)
class MemoryLayout:
    """The layout of the decoders' shared memory. Each slot has room for one batch's sample numbers and pixels."""

    slots: int
    batch_size: int
    image_size: int
    dtype: np.dtype[Any]

    @property
    def bytes(self) -> int:
        """The size of the whole shared memory."""
        return self.slots * (self.batch_size * 8 + self._pixel_bytes)

    def slot(self, memory: mmap.mmap, slot: int, count: int, size: int) -> tuple[Indices, Pixels]:
        """Return views of one `slot` of `memory`: `count` sample numbers, and pixels of shape (count, size, size, 3).

        The sample numbers of all slots come first in the memory, and then the pixels of all slots.
        """
        samples = np.frombuffer(memory, np.int64, count, slot * self.batch_size * 8)
        start = self.slots * self.batch_size * 8 + slot * self._pixel_bytes
        return samples, np.frombuffer(memory, self.dtype, count * size * size * 3, start).reshape(count, size, size, 3)

    @property
    def _pixel_bytes(self) -> int:
        return self.batch_size * self.image_size**2 * 3 * self.dtype.itemsize


def supervise(connection: socket.socket, memory_file: int, count: int) -> int:
    """Fork the decoders, wait until one of them ends, and then end the others.

    The pickled `Decoder` and `MemoryLayout` are read from standard input.

    Args:
        connection: The socket to the loader.
        memory_file: The descriptor of the shared memory.
        count: The number of decoders.

    Returns:
        The exit status of the first decoder to end, which is 128 plus the signal's number if it was killed.
    """
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)  # a run that is asked to end needs a last batch before it saves
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the loader's program ignores it, we could not wait for one
    with suppress(OSError):  # a sandbox may refuse
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # waking a decoder then never preempts training
    keep_freed_memory()
    decoder, layout = pickle.load(sys.stdin.buffer)
    memory = mmap.mmap(memory_file, 0)
    supervisor = os.getpid()
    decoders = []
    for _ in range(count):
        if not (process := os.fork()):
            try:
                ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # die with the supervisor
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


def _serve(connection: socket.socket, decoder: Decoder, layout: MemoryLayout, memory: mmap.mmap) -> None:
    """Handle requests until the socket closes.

    A `FillRequest` is answered with its slot and any error. A list of shards to prefetch gets no answer.
    """
    while message := connection.recv(LONGEST_MESSAGE):
        request = pickle.loads(message)
        failure = None
        if isinstance(request, list):
            decoder.prefetch(request)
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
    """Run the supervisor, with the socket, the shared memory and the number of decoders from the command line."""
    connection, memory_file, count = map(int, sys.argv[1:])
    os._exit(supervise(socket.socket(fileno=connection), memory_file, count))
