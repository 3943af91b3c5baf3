"""A sweep's tasks, and the queue that hands each one out when the tasks that it needs have finished."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from cbm_core.errors import CbmError, Interrupted, Stopped
from cbm_core.events import Emit, Event
from cbm_core.ranks import Worker

T = TypeVar("T")


class Launch(Protocol):
    """Runs a job on every rank of the caller's workers."""

    def __call__(self, job: Callable[[Worker], T], emit: Emit, /) -> T: ...


@dataclass(frozen=True)
class TaskResult:
    status: Literal["FINISHED", "FAILED", "STOPPED"]
    reason: str | None = None
    seconds: float = 0

    @classmethod
    def unforeseen(cls, error: Exception) -> "TaskResult":
        """Such as for want of memory."""
        return cls("FAILED", f"{type(error).__name__}: {error}")


@dataclass(frozen=True)
class Task:
    name: str
    work: Callable[[Launch, Emit], None]
    needs: tuple[str, ...] = ()  # of earlier tasks

    def attempt(self, launch: Launch, emit: Emit) -> TaskResult:
        started = time.monotonic()
        try:
            self.work(launch, emit)
        except Interrupted:
            raise
        except (CbmError, OSError) as error:
            return TaskResult(
                "STOPPED" if isinstance(error, Stopped) else "FAILED", str(error), time.monotonic() - started
            )
        return TaskResult("FINISHED", None, time.monotonic() - started)


class Watcher(Protocol):
    def started(self, task: str) -> None: ...

    def heard(self, task: str, event: Event) -> None: ...

    def ended(self, task: str, task_result: TaskResult) -> None:
        """Also for a task that never started, because one that it needs did not finish."""


class TaskQueue:
    """Hands out a task only once all that it needs is finished, so that none holds resources while it waits."""

    def __init__(self, tasks: Sequence[Task], watcher: Watcher) -> None:
        self.tasks, self.watcher = {task.name: task for task in tasks}, watcher
        self.waiting = dict(self.tasks)
        self.results: dict[str, TaskResult] = {}

    def take(self) -> Task | None:
        ready = (task for task in self.waiting.values() if all(need in self.results for need in task.needs))
        task = next(ready, None)
        return task and self.waiting.pop(task.name)

    def put_back(self, name: str) -> None:
        self.waiting = {name: self.tasks[name], **self.waiting}

    def end(self, name: str, task_result: TaskResult) -> None:
        self.results[name] = task_result
        self.watcher.ended(name, task_result)
        if task_result.status != "FINISHED":
            reason = f"It waited for {name}, which {'failed' if task_result.status == 'FAILED' else 'was stopped'}."
            for task in [task for task in self.waiting.values() if name in task.needs]:
                if self.waiting.pop(task.name, None):
                    self.end(task.name, TaskResult(task_result.status, f"{reason} {task_result.reason}"))
