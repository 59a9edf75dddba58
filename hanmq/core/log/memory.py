"""The account of segments in memory, across all logs.

resident   not in the store, so it must stay
cached     in the store, and let go oldest first
pinned     its batch has been let go, but its log still needs its entry
"""

from collections import OrderedDict
from typing import Protocol

from hanmq.core.log.segment import Segment

ENTRY_COST = 600
_BATCH_COST = 400


class Shelf(Protocol):
    def forget(self, segment: Segment) -> bool:
        """Drop a segment's entry, unless it is needed."""


class Memory:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.resident = self.cached = self.pinned = 0
        self._cache: OrderedDict[Segment, Shelf] = OrderedDict()

    @property
    def used(self) -> int:
        return self.resident + self.cached + self.pinned

    @property
    def room(self) -> int:
        return self.limit - self.resident

    @property
    def cache_limit(self) -> int:
        # It fills only the first half: the disk is quick to read, and freed memory is seldom returned whole.
        # With no cache at all, each read of a segment would deliver only a little of it.
        return max(self.limit // 16, self.limit // 2 - self.resident)

    def keep(self, segment: Segment, shelf: Shelf) -> None:
        """Count a segment as it now is, and as the newest. `release` it before changing its batch."""
        if segment.cost:
            self.release(segment)
        segment.cost = cost = ENTRY_COST + (_BATCH_COST + segment.weight if segment.batch is not None else 0)
        if segment.in_store:
            self._cache[segment] = shelf
            self.cached += cost
        else:
            self.resident += cost

    def release(self, segment: Segment) -> None:
        if self._cache.pop(segment, None) is not None:
            self.cached -= segment.cost
        elif segment.batch is None:
            self.pinned -= segment.cost
        else:
            self.resident -= segment.cost
        segment.cost = 0

    def reserve(self, cost: int) -> None:
        """Count messages that are in no segment yet; a negative cost takes that back."""
        self.resident += cost

    def trim(self, spare: int) -> None:
        """Bring the cache within its limit, but for the `spare` newest."""
        while len(self._cache) > spare and self.cached > self.cache_limit:
            segment, shelf = next(iter(self._cache.items()))
            self.release(segment)
            segment.batch = None
            if not shelf.forget(segment):
                segment.cost = ENTRY_COST
                self.pinned += ENTRY_COST
