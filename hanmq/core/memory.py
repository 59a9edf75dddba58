"""The account of messages in memory, across all queues."""

from collections import OrderedDict
from collections.abc import Sequence

from hanmq.core.segment import Segment

# The batch's own objects, which are most of a segment that holds one small message.
_BATCH_OVERHEAD = 600


class Memory:
    """Segments that are in memory only must stay. Stored ones are a cache, dropped oldest first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.resident = 0
        self.cached = 0
        self._cache: OrderedDict[Segment, None] = OrderedDict()

    @property
    def room(self) -> int:
        return self.limit - self.resident

    @property
    def cache_limit(self) -> int:
        # Half is left unused: the disk is quick to read, and freed memory is seldom returned whole.
        return min(self.limit // 2, self.room)

    def keep(self, segment: Segment) -> None:
        """Count a segment whose batch has just been set."""
        if segment.record:
            self._cache[segment] = None
            self.cached += segment.weight + _BATCH_OVERHEAD
        else:
            self.resident += segment.weight + _BATCH_OVERHEAD

    def make_room(self, weight: int, sparing: Sequence[Segment] = ()) -> None:
        """Page out enough for `weight` more. Call it before `keep`, so that the newest always stay."""
        spared = [segment for segment in sparing if segment in self._cache]
        for segment in spared:
            self._cache.move_to_end(segment)
        while len(self._cache) > len(spared) and self.cached + weight > self.cache_limit:
            self.release(next(iter(self._cache)))

    def release(self, segment: Segment) -> None:
        if segment.batch is None:
            return
        segment.batch = None
        if segment.record:
            del self._cache[segment]
            self.cached -= segment.weight + _BATCH_OVERHEAD
        else:
            self.resident -= segment.weight + _BATCH_OVERHEAD
