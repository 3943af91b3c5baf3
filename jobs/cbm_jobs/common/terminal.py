"""Shows a job's events on standard error: a live bar in a terminal, and occasional plain lines in a log."""

import sys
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
    """Yield a function that shows notices and progress until the block ends. If `quiet`, it shows only warnings."""
    display = _Display(quiet)
    try:
        yield display.show
    finally:
        display.end_task()


class _Display:
    """Prints notices, and keeps the progress bar of one task at a time."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.console = Console(stderr=True, highlight=False, markup=False, emoji=False)
        self._bar: rich.progress.Progress | None = None
        self._first_progress: Progress | None = None  # of the current task
        self._task_started_at = 0.0
        self._last_line_at = 0.0

    def show(self, event: Event) -> None:
        """Show `event` if it is a notice or a report of progress."""
        if isinstance(event, Notice) and event.warning:
            self.console.print(f"Warning: {event.text}", style="yellow", soft_wrap=True)
        elif isinstance(event, Notice) and not self.quiet:
            self.console.print(event.text, soft_wrap=True)
        elif isinstance(event, Progress) and not self.quiet:
            self._show_progress(event)

    def end_task(self) -> None:
        """Remove the current task's progress bar."""
        if self._bar is not None:
            self._bar.stop()
        self._bar = None
        self._first_progress = None

    def _show_progress(self, progress: Progress) -> None:
        """Update the bar, or print a line if one is due, with the share done and the time left."""
        now = time.monotonic()
        if progress.done >= progress.total:
            self.end_task()
            return
        if self._first_progress is None or self._first_progress.task != progress.task:
            self.end_task()
            self._first_progress = progress
            self._task_started_at = self._last_line_at = now
        parts = [f"{progress.done / progress.total:.0%}", progress.detail]
        # A resumed task does not start at zero, so the speed counts only the work that was seen here.
        if done_here := progress.done - self._first_progress.done:
            seconds_left = (now - self._task_started_at) / done_here * (progress.total - progress.done)
            parts.append(f"{timedelta(seconds=round(seconds_left))} left")
        status = ", ".join(filter(None, parts))

        if self.console.is_interactive:
            bar = self._bar or self._start_bar(progress)
            bar.update(bar.task_ids[0], completed=progress.done, status=status)
        elif now - self._last_line_at >= SECONDS_BETWEEN_LINES:
            self._last_line_at = now
            self.console.print(f"{progress.task}: {status}", soft_wrap=True)

    def _start_bar(self, progress: Progress) -> rich.progress.Progress:
        self._bar = rich.progress.Progress(
            "{task.description}",
            rich.progress.BarColumn(bar_width=20),
            "{task.fields[status]}",
            console=self.console,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # results that go to a file must not be shown above the bar
            refresh_per_second=4,
        )
        self._bar.add_task(progress.task, total=progress.total, status="")
        self._bar.start()
        return self._bar
