"""The progress, curve points and messages that a worker sends to the terminal and to the run's history."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """How far a task has got, for a progress bar."""

    task: str
    done: int
    total: int
    detail: str = ""  # shown beside the bar, such as the speed
    can_pause: bool = False  # whether the task saves a checkpoint and stops when it is asked to


@dataclass(frozen=True)
class Point:
    """The values of the learning curves at one optimizer step."""

    step: int
    time: float  # in seconds since the Unix epoch
    values: dict[str, float]  # by curve, such as "train/loss"


@dataclass(frozen=True)
class Notice:
    """A message or a warning for the user."""

    text: str
    warning: bool = False


Event = Progress | Point | Notice
Emit = Callable[[Event], None]  # the callback through which all work reports its events


def ignore_event(event: Event) -> None:
    """Discard `event`. This is the `Emit` callback for work that nobody watches."""
