"""Makes a worker save and end when its driver gets SIGTERM, a node is about to be taken away, or the run can grow."""

import os
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import ray

from cbm_core.interruptions import StopRequest
from cbm_distributed.launch.ray_internals import draining_nodes

SECONDS_BETWEEN_CHECKS = 1


@contextmanager
def watching_for_stop(
    event_queue: Any, nodes: Collection[str], before_exit: Callable[[], object] = lambda: None
) -> Iterator[StopRequest]:
    """Yield a stop request, which a background thread sets when this worker should end.

    The training loop then saves a checkpoint. Outside that loop there is nothing to save, so the process exits at once.

    Args:
        event_queue: The `EventQueue` actor that holds the driver's requests.
        nodes: The ids of the job's nodes. The worker ends if any of them is about to be taken away.
        before_exit: Is called just before the process exits without a checkpoint.
    """
    stop_request = StopRequest()
    is_over = threading.Event()

    def watch() -> None:
        with suppress(ray.exceptions.RayError):  # the driver is gone, and Ray ends this process
            while not is_over.wait(SECONDS_BETWEEN_CHECKS):
                must_stop, can_grow = ray.get(event_queue.requests.remote())
                if can_grow and stop_request.is_watched:  # outside the training loop, a restart would lose work
                    stop_request.is_asked = True
                if must_stop or not draining_nodes().isdisjoint(nodes):
                    stop_request.is_asked = True
                    # Give the job one more second to finish, or to enter the training loop.
                    if not (stop_request.is_watched or is_over.wait(SECONDS_BETWEEN_CHECKS) or stop_request.is_watched):
                        before_exit()
                        os._exit(1)
                    return

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield stop_request
    finally:
        is_over.set()
