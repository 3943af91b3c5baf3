"""Lets training save a checkpoint before a signal ends it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from cbm_core.errors import Interrupted

GRACE_SECONDS = 25  # Kubernetes kills a pod 30 s after SIGTERM, by default


class StopRequest:
    """A flag that asks training to save a checkpoint and stop. A signal handler or another thread sets it."""

    def __init__(self) -> None:
        self.is_asked = False  # whether someone has asked for a stop
        self.is_watched = False  # whether the running code checks `is_asked`

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Mark a block of code that checks for the request. Raises Interrupted at its end if a stop was asked for.

        Outside such a block nothing would be saved, so a signal ends the process at once.
        """
        self.is_watched = True
        try:
            yield
        finally:
            self.is_watched = False
        if self.is_asked:
            raise Interrupted("Asked to end.")


@contextmanager
def stop_request_on(*signals: signal.Signals) -> Iterator[StopRequest]:
    """Within this block, let `signals` set a StopRequest, which is yielded, so that training can save first.

    After a signal the block still ends with KeyboardInterrupt. A second signal raises that at once, and so does the end
    of GRACE_SECONDS. Outside the main thread, no handlers are installed.
    """
    stop_request = StopRequest()
    timer: threading.Timer | None = None

    def on_signal(number: int, frame: object) -> None:
        nonlocal timer
        if stop_request.is_asked or not stop_request.is_watched:
            raise KeyboardInterrupt
        stop_request.is_asked = True
        timer = threading.Timer(GRACE_SECONDS, os.kill, (os.getpid(), number))
        timer.start()

    is_main_thread = threading.current_thread() is threading.main_thread()
    old_handlers = {number: signal.signal(number, on_signal) for number in signals if is_main_thread}
    try:
        yield stop_request
    except Interrupted:
        raise KeyboardInterrupt from None
    finally:
        if timer:
            timer.cancel()
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def interrupting_signals() -> list[signal.Signals]:
    """Return those of SIGINT and SIGTERM that now raise KeyboardInterrupt.

    A signal for which the calling program has installed another handler is left out, so that its handler stays.
    """
    return [
        number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is signal.default_int_handler
    ]
