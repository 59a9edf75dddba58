"""A bound on the input that all connections together have read and not yet handed to a queue.

Past it, only two of those that hold much may read on, so that some large frame always gets whole.
"""

from collections.abc import Callable

_FREE_BYTES = 64 * 1024
_OVERDRAFTS = 2

Resume = Callable[[], None]


class InputBudget:
    def __init__(self, limit: int) -> None:
        self._limit, self._total = limit, 0
        self._held: dict[Resume, int] = {}
        self._overdrawn: dict[Resume, float] = {}
        self._waiting: dict[Resume, None] = {}

    def hold(self, resume: Resume, size: int, now: float) -> bool:
        """Say how much a connection holds, and learn if it may read on. If not, `resume` is called when it may."""
        size *= size > _FREE_BYTES
        if not size and resume not in self._held:
            return True
        before = self._held.pop(resume, 0)
        self._total += size - before
        self._waiting.pop(resume, None)
        if size:
            self._held[resume] = size
        if size < before:
            self._overdrawn.pop(resume, None)
            self._wake(now)
        if not size or self._total <= self._limit or self._overdraw(resume, now):
            return True
        self._waiting[resume] = None
        return False

    def park(self, resume: Resume, size: int, now: float) -> bool:
        """The same for one that waits for a queue, and so must take no other's turn to read on."""
        self.hold(resume, size, now)
        if self._overdrawn.pop(resume, None) is not None:
            self._wake(now)
        self._waiting.pop(resume, None)
        return size <= _FREE_BYTES or self._total <= self._limit

    @property
    def exhausted(self) -> bool:
        """Whether no more may be parked."""
        return self._total > 2 * self._limit

    def blocks_others(self, resume: Resume, since: float) -> bool:
        """Whether a connection has kept others waiting from that time on."""
        return bool(self._waiting) and self._overdrawn.get(resume, since) < since

    def _overdraw(self, resume: Resume, now: float) -> bool:
        if len(self._overdrawn) < _OVERDRAFTS:
            self._overdrawn.setdefault(resume, now)
        return resume in self._overdrawn

    def _wake(self, now: float) -> None:
        for resume in list(self._waiting):
            if self._total > self._limit and not self._overdraw(resume, now):
                return
            resume()
