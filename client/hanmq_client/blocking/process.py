"""What becomes of running clients when their process ends or forks."""

import atexit
import functools
import os
import sys
from typing import Any, Protocol

from hanmq_client.session.base import Session
from hanmq_client.session.steps import Steps


class Running(Protocol):
    pid: int

    @property
    def session(self) -> Session: ...
    def run[Result](self, steps: Steps[Result]) -> Result: ...
    def disown(self) -> None: ...


_running: set[Running] = set()
_inherited: list[Running] = []
"""Kept for good, since freeing them would close descriptors that are no longer theirs."""


def adopt(driver: Running) -> None:
    _running.add(driver)
    _watch_forks()
    # A process that `multiprocessing` started ends without running `atexit`.
    if util := sys.modules.get("multiprocessing.util"):
        _close_at_process_end(util, os.getpid())


def release(driver: Running) -> None:
    _running.discard(driver)


def disown_inherited() -> None:
    for driver in _running.copy():
        if driver.pid != os.getpid():
            _inherited.append(driver)
            _running.discard(driver)
            driver.disown()


# Registered this early so that it runs after the program's own, which may still send.
@atexit.register
def _close_all() -> None:
    disown_inherited()
    drivers = _running.copy()
    for driver in drivers:
        driver.session.close_soon()
    for driver in drivers:
        driver.run(driver.session.wait_closed(driver.session.timeout))


@functools.cache
def _close_at_process_end(util: Any, pid: int) -> None:
    """Once in each process, which is what `pid` is for."""
    util.Finalize(None, _close_all, exitpriority=0)


@functools.cache
def _watch_forks() -> None:
    """So that a child which never uses a client does not keep its connection open. A client also notices by itself."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=disown_inherited)
