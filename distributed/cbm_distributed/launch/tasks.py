"""A sweep's tasks, and the queue that hands each one out when the tasks that it needs have finished."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, TypeVar

from cbm_core.errors import CbmError, Diverged, Interrupted, Stopped
from cbm_core.events import Emit, Event
from cbm_core.ranks import Worker

T = TypeVar("T")


class Launch(Protocol):
    """Runs a job on every rank of the caller's workers."""

    def __call__(self, job: Callable[[Worker], T], emit: Emit, /) -> T: ...


@dataclass(frozen=True)
class TaskResult:
    """How a task ended. STOPPED means that the sweep stopped it on purpose."""

    status: Literal["FINISHED", "FAILED", "STOPPED"]
    reason: str | None = None
    seconds: float = 0
    diverged: bool = False  # whether training diverged, in this task or in one that it needed

    @classmethod
    def from_unexpected_error(cls, error: Exception) -> "TaskResult":
        """Return the result of a task that raised an unexpected error, such as MemoryError."""
        return cls("FAILED", f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class Task:
    """A piece of a sweep's work: a shared stage, a trial or an analysis."""

    name: str
    work: Callable[[Launch, Emit], None]
    needs: tuple[str, ...] = ()  # the names of the tasks that must finish first

    def attempt(self, launch: Launch, emit: Emit) -> TaskResult:
        """Do the work with `launch` and `emit`. An expected error becomes the result, and any other is raised."""
        started = time.monotonic()
        try:
            self.work(launch, emit)
        except Interrupted:
            raise
        except (CbmError, OSError) as error:
            return TaskResult(
                status="STOPPED" if isinstance(error, Stopped) else "FAILED",
                reason=str(error),
                seconds=time.monotonic() - started,
                diverged=isinstance(error, Diverged),
            )
        return TaskResult("FINISHED", None, time.monotonic() - started)


class Watcher(Protocol):
    """Is told what happens to each task, to show or record it. Tasks are given by name."""

    def started(self, task: str) -> None:
        """Handle the start, or a restart, of a task."""

    def on_event(self, task: str, event: Event) -> None:
        """Handle an event that a running task has sent."""

    def ended(self, task: str, task_result: TaskResult) -> None:
        """Handle the end of a task. This is also called for a task that is skipped because one that it needs failed."""


class TaskQueue:
    """Hands out a task only after all that it needs has finished, so that no task holds resources while it waits."""

    def __init__(self, tasks: Sequence[Task], watcher: Watcher) -> None:
        self.tasks = {task.name: task for task in tasks}
        self.watcher = watcher
        self.waiting = dict(self.tasks)
        self.results: dict[str, TaskResult] = {}

    def take(self) -> Task | None:
        """Remove and return the first task that is ready to run, or None if none is ready now."""
        ready = (task for task in self.waiting.values() if all(need in self.results for need in task.needs))
        task = next(ready, None)
        return self.waiting.pop(task.name) if task else None

    def put_back(self, name: str) -> None:
        """Return the task called `name` to the front of the queue, to run again."""
        self.waiting = {name: self.tasks[name], **self.waiting}

    def end(self, name: str, task_result: TaskResult) -> None:
        """Record how the task called `name` ended. Unless it finished, also end the tasks that need it."""
        self.results[name] = task_result
        self.watcher.ended(name, task_result)
        if task_result.status != "FINISHED":
            reason = f"It waited for {name}, which {'failed' if task_result.status == 'FAILED' else 'was stopped'}."
            skipped = replace(task_result, reason=f"{reason} {task_result.reason}", seconds=0)
            for task in [task for task in self.waiting.values() if name in task.needs]:
                if self.waiting.pop(task.name, None):
                    self.end(task.name, skipped)
