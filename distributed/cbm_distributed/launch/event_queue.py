"""The actor that passes events, results and stop requests between driver and workers. It imports no PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cbm_core.events import Event


class EventQueue:
    """A mailbox between the driver and the workers of one job. It runs as a Ray actor."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.result: object = None
        self.error: Exception | None = None
        self.nodes: list[str] = []  # the id of each worker's node, once the workers have started
        self.has_stop_request = False
        self.has_growth_request = False

    def begin(self, nodes: list[str]) -> None:
        """Record that the workers have started, on the `nodes` with these ids."""
        self.nodes = nodes

    def post(self, event: Event) -> None:
        """Queue a worker's event for the driver."""
        self.events.append(event)

    def collect(self) -> tuple[list[Event], bool]:
        """Remove and return the queued events, and say whether the workers have started."""
        events, self.events = self.events, []
        return events, bool(self.nodes)

    def request_stop(self) -> None:
        """Ask the workers to save a checkpoint and end."""
        self.has_stop_request = True

    def request_growth(self) -> None:
        """Ask the workers to save a checkpoint and end, so that the job can restart with more workers."""
        self.has_growth_request = True

    def requests(self) -> tuple[bool, bool]:
        """Return whether a stop was requested, and whether a restart with more workers was."""
        return self.has_stop_request, self.has_growth_request

    def succeed(self, result: object) -> None:
        """Store the job's result."""
        self.result = result

    def fail(self, error: Exception) -> None:
        """Store the job's error. Only the first is kept, because it is the cause of any others."""
        self.error = self.error or error

    def outcome(self) -> tuple[object, Exception | None, list[str]]:
        """Return the stored result and the stored error, either of which may be None, and the workers' nodes."""
        return self.result, self.error, self.nodes


@contextmanager
def open_event_queue() -> Iterator[Any]:
    """Yield a handle to a new `EventQueue` actor. It runs on the caller's node, to outlive a worker's node."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here: Any = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    event_queue: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(EventQueue).remote()
    try:
        yield event_queue
    finally:
        ray.kill(event_queue)
