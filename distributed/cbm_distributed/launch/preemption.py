"""Has a worker save and end when its driver gets SIGTERM, or when one of its nodes is about to be taken away."""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from cbm_core.interruptions import Pause
from cbm_distributed.launch.capacity import draining_nodes

SECONDS_BETWEEN_LOOKS = 1


@contextmanager
def watching(mailbox: Any, nodes: Collection[str], before_exit: Callable[[], object] = lambda: None) -> Iterator[Pause]:
    """Where nobody heeds the pause there is nothing to save, and the process ends at once."""
    pause, is_over = Pause(), threading.Event()

    def watch() -> None:
        with suppress(ray.exceptions.RayError):  # the driver is gone, and Ray ends this process
            while not is_over.wait(SECONDS_BETWEEN_LOOKS):
                if ray.get(mailbox.pauses.remote()) or not draining_nodes().isdisjoint(nodes):
                    pause.is_asked = True
                    if not (pause.is_heeded or is_over.wait(SECONDS_BETWEEN_LOOKS) or pause.is_heeded):
                        before_exit()
                        os._exit(1)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield pause
    finally:
        is_over.set()
