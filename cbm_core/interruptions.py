"""Lets training save a checkpoint before a signal ends it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cbm_core.errors import Interrupted

GRACE_SECONDS = 25  # Kubernetes kills a pod 30 s after SIGTERM, by default


class StopRequest:
    """A request to save and end, from a signal handler or another thread."""

    def __init__(self) -> None:
        self.is_asked = self.is_watched = False

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Outside such a block nothing would be gained by waiting."""
        self.is_watched = True
        try:
            yield
        finally:
            self.is_watched = False
        if self.is_asked:
            raise Interrupted("Asked to end.")


@contextmanager
def stop_request_on(*signals: signal.Signals) -> Iterator[StopRequest]:
    """The block still ends with KeyboardInterrupt. A second signal, or the end of the grace, brings that at once."""
    stop_request, timer = StopRequest(), None

    def on_signal(number: int, frame: object) -> None:
        nonlocal timer
        if stop_request.is_asked or not stop_request.is_watched:
            raise KeyboardInterrupt
        stop_request.is_asked = True
        timer = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), number))
        timer.start()

    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, on_signal) for number in signals if is_main}
    try:
        yield stop_request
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
