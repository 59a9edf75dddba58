"""Stopping consumers on SIGTERM and SIGINT."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# A process has one handler for a signal, and may run several consumers.
_stops: list[Callable[[], None]] = []
_usual: dict[signal.Signals, Any] = {}


@contextmanager
def on_stop_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on SIGTERM or SIGINT. Afterwards a second signal has its usual effect."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if on_main_thread else ()
    _stops.append(stop)
    for number in numbers if not _usual else ():
        _usual[number] = signal.signal(number, _stop_all)
    try:
        yield
    finally:
        _stops.remove(stop)
        if numbers and not _stops:
            _restore()


def _stop_all(number: int, _: object) -> None:
    if not _stops:
        # The last consumer ran on another thread, which cannot change a signal's handler.
        _restore()
        signal.raise_signal(number)
    for stop in list(_stops):
        stop()


def _restore() -> None:
    while _usual:
        signal.signal(*_usual.popitem())
