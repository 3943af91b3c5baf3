"""The progress, curve points and messages that a worker sends to the terminal and to the run's history."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    task: str
    done: int
    total: int
    detail: str = ""
    can_pause: bool = False  # whether the task saves a checkpoint and ends when it is asked to


@dataclass(frozen=True)
class Point:
    """Values on the learning curves, at an optimizer step."""

    step: int
    time: float
    values: dict[str, float]


@dataclass(frozen=True)
class Notice:
    text: str
    warning: bool = False


Event = Progress | Point | Notice
Emit = Callable[[Event], None]


def ignore(event: Event) -> None:
    """For ranks that nobody watches."""
