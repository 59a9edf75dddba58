"""When to look for expired messages. An expired one is never sent, so moving it out can wait a little."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import count
from math import inf

from hanmq.core.log.segment import Segment

_REREAD_BYTES_A_SECOND = 10 * 2**20
_order = count()


def next_look(expiries: list[float], log_size: int) -> float:
    """For a segment with these left. Each look may read it again, so in a long log it waits for an eighth."""
    expiries = sorted(expiries)
    return min(expiries[len(expiries) // 8], expiries[0] + 0.05 + log_size / _REREAD_BYTES_A_SECOND)


class Timers:
    """Those of a log's segments in memory. The store lists every segment's, in the order of time."""

    __slots__ = ("_heap", "_holds", "_prune_at", "unread")

    def __init__(self, holds: Callable[[Segment], bool]) -> None:
        self._holds = holds
        self._heap: list[tuple[float, int, Segment]] = []
        self._prune_at = 64
        self.unread: tuple[float, int] = (inf, 0)
        """The time and position in the store's list before which no segment is unread."""

    @property
    def next(self) -> float:
        return min(self._heap[0][0], self.unread[0]) if self._heap else self.unread[0]

    def add(self, segment: Segment) -> None:
        # Most messages leave long before their TTL, and their timers must not pile up.
        if len(self._heap) >= self._prune_at:
            self._heap = [entry for entry in self._heap if self._counts(entry[0], entry[2])]
            heapify(self._heap)
            self._prune_at = 2 * len(self._heap) + 64
        if segment.timer < inf:
            heappush(self._heap, (segment.timer, next(_order), segment))

    def pop_due(self, now: float) -> Segment | None:
        while self._heap and self._heap[0][0] <= now:
            when, _, segment = heappop(self._heap)
            if self._counts(when, segment):
                return segment
        return None

    def unread_from(self, when: float, position: int = 0) -> None:
        self.unread = min(self.unread, (when, position))

    def take_unread(self) -> tuple[float, int]:
        """For a caller that reads the store's list from there, and then calls `unread_from`."""
        start, self.unread = self.unread, (inf, 0)
        return start

    def _counts(self, when: float, segment: Segment) -> bool:
        return when == segment.timer and self._holds(segment)
