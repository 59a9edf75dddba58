"""Stopping consumers on SIGTERM and SIGINT, without taking those signals from the program or its children."""

import functools
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from hanmq_client.session.base import Session

_DEFAULTS: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}

# A process has one handler for a signal, and may run several consumers.
_running: list[tuple[Session, int]] = []
_usual: dict[int, Any] = {}
_masks: dict[int, set[Any]] = {}


@contextmanager
def closing_on_signal(session: Session) -> Iterator[None]:
    """A first signal closes the session in good order. A second gives up on its handlers, and has its usual effect."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    _running.append(entry := (session, os.getpid()))
    if on_main_thread:
        _watch_forks()
        for number in _DEFAULTS:
            # None is a handler that was not set from Python, as uWSGI's are, and could not be put back.
            if signal.getsignal(number) not in (None, _stop) and number not in _usual:
                _usual[number] = signal.signal(number, _stop)
    try:
        yield
    finally:
        _running.remove(entry)
        if on_main_thread and not _running:
            _restore()


def _stop(number: int, frame: FrameType | None) -> None:
    # Whoever set a handler after ours may have put ours back, when there was no more use for it.
    usual = _usual.get(number, _DEFAULTS[number] if signal.getsignal(number) is _stop else None)
    sessions = [session for session, pid in _running if pid == os.getpid()]
    again = all(session.closing for session in sessions)
    for session in sessions:
        if again:
            session.stop_waiting_for_handlers()
        session.close_soon()
    # asyncio's own handler only cancels a task, which would not get past a handler that blocks the loop.
    if getattr(getattr(usual, "func", None), "__module__", None) == "asyncio.runners":
        usual = signal.default_int_handler
    if callable(usual) and (again or usual is not signal.default_int_handler):
        usual(number, frame)  # such as that of a web server, which must stop too
    elif again and usual is signal.SIG_DFL:
        signal.signal(number, usual)
        signal.raise_signal(number)


def _restore() -> None:
    for number in list(_usual):
        # One that was set after ours stays, and may call ours.
        if signal.getsignal(number) is _stop:
            signal.signal(number, _usual[number])
        del _usual[number]


@functools.cache
def _watch_forks() -> None:
    """A child runs no consumer. Python forgets a signal that comes during the fork, so it is held back."""

    def hold_back() -> None:
        if _usual:
            _masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)

    def let_through() -> None:
        if (mask := _masks.pop(threading.get_ident(), None)) is not None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_restore)
        os.register_at_fork(before=hold_back, after_in_parent=let_through, after_in_child=let_through)
