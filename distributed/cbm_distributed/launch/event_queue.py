"""The actor between the driver and its workers. Apart, so that its process imports no PyTorch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cbm_core.events import Event


class Mailbox:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.result: object = None
        self.error: Exception | None = None
        self.has_begun = self.is_pausing = False

    def begin(self) -> None:
        self.has_begun = True

    def post(self, event: Event) -> None:
        self.events.append(event)

    def collect(self) -> tuple[list[Event], bool]:
        events, self.events = self.events, []
        return events, self.has_begun

    def pause(self) -> None:
        self.is_pausing = True

    def pauses(self) -> bool:
        return self.is_pausing

    def succeed(self, result: object) -> None:
        self.result = result

    def fail(self, error: Exception) -> None:
        self.error = self.error or error  # the first is the cause

    def outcome(self) -> tuple[object, Exception | None]:
        return self.result, self.error


@contextmanager
def open_mailbox() -> Iterator[Any]:
    """On the caller's node, so that it is not lost with a worker's."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    here: Any = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    mailbox: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()
    try:
        yield mailbox
    finally:
        ray.kill(mailbox)
