"""The actor through which workers reach the driver. Apart, so that its process imports no PyTorch."""

from cbm_core.events import Event


class Mailbox:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.result: object = None
        self.error: Exception | None = None

    def post(self, event: Event) -> None:
        self.events.append(event)

    def collect(self) -> list[Event]:
        events, self.events = self.events, []
        return events

    def succeed(self, result: object) -> None:
        self.result = result

    def fail(self, error: Exception) -> None:
        self.error = self.error or error  # the first is the cause

    def outcome(self) -> tuple[object, Exception | None]:
        return self.result, self.error
