"""The actor that passes events, results and stop requests between driver and workers. It imports no PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cbm_core.events import Event


class EventQueue:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.result: object = None
        self.error: Exception | None = None
        self.has_begun = self.has_stop_request = self.has_growth_request = False

    def begin(self) -> None:
        self.has_begun = True

    def post(self, event: Event) -> None:
        self.events.append(event)

    def collect(self) -> tuple[list[Event], bool]:
        events, self.events = self.events, []
        return events, self.has_begun

    def request_stop(self) -> None:
        self.has_stop_request = True

    def request_growth(self) -> None:
        self.has_growth_request = True

    def requests(self) -> tuple[bool, bool]:
        return self.has_stop_request, self.has_growth_request

    def succeed(self, result: object) -> None:
        self.result = result

    def fail(self, error: Exception) -> None:
        self.error = self.error or error  # the first is the cause

    def outcome(self) -> tuple[object, Exception | None]:
        return self.result, self.error


@contextmanager
def open_event_queue() -> Iterator[Any]:
    """On the caller's node, so that it is not lost with a worker's."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here: Any = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    event_queue: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(EventQueue).remote()
    try:
        yield event_queue
    finally:
        ray.kill(event_queue)
