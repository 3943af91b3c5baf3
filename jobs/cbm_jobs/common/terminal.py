"""Shows events on standard error: a live bar in a terminal, and occasional plain lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
from rich.console import Console

from cbm_core.events import Emit, Event, Notice, Progress

SECONDS_BETWEEN_LINES = 10


@contextmanager
def terminal(quiet: bool = False) -> Iterator[Emit]:
    """When quiet, only warnings are shown."""
    display = _Display(quiet)
    try:
        yield display.show
    finally:
        display.clear()


class _Display:
    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bar: rich.progress.Progress | None = None
        self._first: Progress | None = None
        self._started = self._last_line = 0.0

    def show(self, event: Event) -> None:
        if isinstance(event, Notice) and event.warning:
            self.console.print(f"Warning: {event.text}", style="yellow", soft_wrap=True)
        elif isinstance(event, Notice) and not self.quiet:
            self.console.print(event.text, soft_wrap=True)
        elif isinstance(event, Progress) and not self.quiet:
            self._advance(event)

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.stop()
        self._bar = self._first = None

    def _advance(self, progress: Progress) -> None:
        now = time.monotonic()
        if progress.done >= progress.total:
            self.clear()
            return
        if self._first is None or self._first.task != progress.task:
            self.clear()
            self._first, self._started, self._last_line = progress, now, now
        parts = [f"{progress.done / progress.total:.0%}", progress.detail]
        if gained := progress.done - self._first.done:  # since we began to watch, so a resume is timed rightly
            left = (now - self._started) / gained * (progress.total - progress.done)
            parts.append(f"{timedelta(seconds=round(left))} left")
        status = ", ".join(filter(None, parts))

        if self.console.is_interactive:
            bar = self._bar or self._start_bar(progress)
            bar.update(bar.task_ids[0], completed=progress.done, status=status)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            self.console.print(f"{progress.task}: {status}", soft_wrap=True)

    def _start_bar(self, progress: Progress) -> rich.progress.Progress:
        self._bar = rich.progress.Progress(
            "{task.description}",
            rich.progress.BarColumn(bar_width=20),
            "{task.fields[status]}",
            console=self.console,
            transient=True,
            refresh_per_second=4,
        )
        self._bar.add_task(progress.task, total=progress.total, status="")
        self._bar.start()
        return self._bar
