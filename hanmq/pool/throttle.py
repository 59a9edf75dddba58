"""Keeps calls that compute from fighting over the interpreter, while calls that wait run wide.

Threads that compute share one core, so a second only slows the first and everything else in the
process. Two rules decide when a call that may compute can start:

- not while another is computing, which its thread's processor clock shows;
- no faster than the processor time of earlier calls could be paid, since a call may wait first.

Code that computes outside the interpreter's lock, as zlib and numpy do, may use every core.
"""

import os
import sys
import threading
import time

LIGHT_CALL = 0.00025
"""Calls that take less processor time than this are never held back."""

_COMPUTING_AFTER = 0.002
_LOOK_PERIOD = 0.005
_FIRST_GUESS = 0.01
_SLACK = 0.002
_LONGEST_HOLD = 1.0
_PROMPT_WAKES = 10


class Meter:
    """The processor time of the call that the current thread is starting."""

    __slots__ = ("_clock", "_started", "used")

    def __init__(self) -> None:
        # Where one thread cannot read another's clock, only finished calls are measured.
        readable = hasattr(time, "pthread_getcpuclockid")
        self._clock = time.pthread_getcpuclockid(threading.get_ident()) if readable else None
        self._started = time.thread_time()
        self.used = 0.0

    def is_computing(self) -> bool:
        """Whether it has been since the last look. Any thread may ask."""
        before = self.used
        if self._clock is not None:
            self.used = time.clock_gettime(self._clock) - self._started
        return self.used > _COMPUTING_AFTER and self.used - before > _COMPUTING_AFTER / 10

    def total(self) -> float:
        return time.thread_time() - self._started


class Throttle:
    """The pool calls it with its lock held."""

    def __init__(self) -> None:
        self._running: set[Meter] = set()
        self._heavy: set[Meter] = set()
        self._computing: set[Meter] = set()
        self._next_look = self._paid_at = self._started_at = 0.0
        self._prompt_wakes = 0

    def start(self, cost: float | None, now: float) -> Meter:
        """`cost` is the processor time that the call is expected to take, if that is known."""
        meter = Meter()
        self._running.add(meter)
        if cost is None or cost >= LIGHT_CALL:
            if not self._heavy:
                self._paid_at = now
            self._heavy.add(meter)
            cost = _FIRST_GUESS / len(self._heavy) if cost is None else 1.25 * cost / self._cores
            self._paid_at, self._started_at = max(self._paid_at, now) + cost, now
        return meter

    def finish(self, meter: Meter) -> None:
        for group in (self._running, self._heavy, self._computing):
            group.discard(meter)

    def look(self, now: float) -> set[Meter]:
        """The calls that are computing."""
        if now >= self._next_look:
            self._next_look = now + max(_LOOK_PERIOD, len(self._running) / 25_000)
            self._computing = {meter for meter in self._running if meter.is_computing()}
        return self._computing

    def pause(self, now: float) -> float:
        """How long to wait before asking again; 0 if a call that may compute can start."""
        if len(self._computing) >= self._cores:
            return 2 * _LOOK_PERIOD
        return min(max(0, self._paid_at - _SLACK - now), 2 * _LOOK_PERIOD) if self._heavy else 0

    def has_held_too_long(self, now: float) -> bool:
        """A call that computes without end must not keep other lanes from starting one."""
        return now - self._started_at > _LONGEST_HOLD

    def woke(self, late: float) -> None:
        """A thread that waited out a `pause` got the interpreter back this much after it."""
        if self._computing:
            self._prompt_wakes = self._prompt_wakes + 1 if late < sys.getswitchinterval() / 2 else 0

    @property
    def _cores(self) -> int:
        return (os.cpu_count() or 1) if self._prompt_wakes >= _PROMPT_WAKES else 1
