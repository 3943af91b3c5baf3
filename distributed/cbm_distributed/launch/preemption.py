"""Has a worker save and end when its driver gets SIGTERM, a node is about to be taken away, or the run can grow."""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from cbm_core.interruptions import StopRequest
from cbm_distributed.launch.capacity import draining_nodes

SECONDS_BETWEEN_LOOKS = 1


@contextmanager
def watching(
    event_queue: Any, nodes: Collection[str], before_exit: Callable[[], object] = lambda: None
) -> Iterator[StopRequest]:
    """Outside the training loop there is nothing to save, and the process ends at once."""
    stop_request, is_over = StopRequest(), threading.Event()

    def watch() -> None:
        with suppress(ray.exceptions.RayError):  # the driver is gone, and Ray ends this process
            while not is_over.wait(SECONDS_BETWEEN_LOOKS):
                must_stop, can_grow = ray.get(event_queue.requests.remote())
                if can_grow and stop_request.is_watched:  # not elsewhere, which would lose work
                    stop_request.is_asked = True
                if must_stop or not draining_nodes().isdisjoint(nodes):
                    stop_request.is_asked = True
                    if not (stop_request.is_watched or is_over.wait(SECONDS_BETWEEN_LOOKS) or stop_request.is_watched):
                        before_exit()
                        os._exit(1)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield stop_request
    finally:
        is_over.set()
