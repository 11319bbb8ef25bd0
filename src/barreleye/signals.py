"""Graceful shutdown of long-running jobs."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def handle_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that the first SIGINT or SIGTERM sets, so that the job can stop cleanly.

    A second signal goes to the previous handler. Outside the main thread, no handler is installed.
    """
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return
    previous_handlers = {
        signal_number: signal.getsignal(signal_number)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }

    def restore_handlers() -> None:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)

    def request_stop(*_: object) -> None:
        stop.set()
        restore_handlers()

    for signal_number in previous_handlers:
        signal.signal(signal_number, request_stop)
    try:
        yield stop
    finally:
        restore_handlers()
