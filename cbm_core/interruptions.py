"""Lets training save a checkpoint before a signal ends it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cbm_core.errors import Interrupted

GRACE_SECONDS = 25  # Kubernetes kills a pod 30 s after SIGTERM, by default


class Pause:
    """A request to save and end, from a signal handler or another thread."""

    def __init__(self) -> None:
        self.is_asked = self.is_heeded = False

    @contextmanager
    def heeded(self) -> Iterator[None]:
        """Outside such a block nothing would be gained by waiting."""
        self.is_heeded = True
        try:
            yield
        finally:
            self.is_heeded = False
        if self.is_asked:
            raise Interrupted("Asked to end.")


@contextmanager
def pausing_on(*signals: signal.Signals) -> Iterator[Pause]:
    """The block still ends with KeyboardInterrupt. A second signal, or the end of the grace, brings that at once."""
    pause, timer = Pause(), None

    def on_signal(number: int, frame: object) -> None:
        nonlocal timer
        if pause.is_asked or not pause.is_heeded:
            raise KeyboardInterrupt
        pause.is_asked = True
        timer = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), number))
        timer.start()

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, on_signal) for number in signals if is_main}
    try:
        yield pause
    except Interrupted:
        raise KeyboardInterrupt from None
    finally:
        if timer:
            timer.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)


def interrupting_signals() -> list[signal.Signals]:
    """Those that raise KeyboardInterrupt now. A program's own handlers stay its own."""
    return [
        number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is signal.default_int_handler
    ]
