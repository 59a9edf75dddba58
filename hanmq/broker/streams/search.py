"""Finding messages in a stream by key, in either direction, and by time. The stream's worker takes each step."""

from collections.abc import Callable, Sequence

from hanmq.broker.persist.pager import Pager
from hanmq.broker.streams.keys import KeyIndex
from hanmq.core.log.log import Log
from hanmq.core.log.segment import Segment
from hanmq.core.routing.selector import Selector
from hanmq.protocol.reading import Keys

_MOST_SEGMENTS = 256
_CLOCK_GRAIN = 1e-6

Visit = Callable[[Segment, Sequence[int]], bool]
"""Gets a segment, which is in memory unless it is damaged, and its matching ids. Returns whether to go on."""


class Search:
    """Among the ids from `low` up to, but without, `high`. Each step moves one of them toward the other."""

    def __init__(
        self, log: Log, pager: Pager, index: KeyIndex, keys: Keys, may_use: Callable[[str], bool], low: int, high: int,
        *, backward: bool,
    ) -> None:  # fmt: skip
        self._log, self._pager, self._index, self._keys, self._may_use = log, pager, index, keys, may_use
        self.low, self.high, self._backward = low, high, backward
        self._lasts = [high - 1] if backward and high > max(low, log.gone + 1) else []
        """Where to look next. The index lists the segment that `high` cuts by an id above it."""
        self._reached = high if backward else low
        """How far it will have come after those."""
        self._at_once = 2 if backward else _MOST_SEGMENTS  # the newest segment may hold all that is wanted

    async def step(self, visit: Visit) -> bool:
        """Returns whether there is more to search, and `visit` wants it."""
        selector = Selector(self._keys, self._may_use)
        if self.low < self.high and not self._lasts:
            await self._look_up(selector.terms)
        segments = await self._pager.load_at(self._lasts[: self._at_once]) if self._lasts else []
        self._at_once = min(_MOST_SEGMENTS, 8 * self._at_once)
        for segment in segments:
            last, wanted = self._lasts.pop(0), segment is None or self._look_at(segment, selector, visit)
            self._come_to((segment.first if segment else last) if self._backward else last + 1)
            if not wanted:
                return False
        if not self._lasts:
            self._come_to(self._reached)
        return self.low < self.high

    async def _look_up(self, terms: set[int]) -> None:
        index = self._index
        if index.end < self.high:
            await index.advance(self.high)
        self.low = max(self.low, self._log.gone + 1)
        if self.low < min(self.high, index.end) and (index.end >= self.high or not self._backward):
            lasts, reached = await index.find(terms, self.low, min(self.high, index.end), backward=self._backward)
            self._lasts = lasts[:_MOST_SEGMENTS]
            self._reached = reached if len(lasts) <= _MOST_SEGMENTS else self._reached

    def _come_to(self, id_: int) -> None:
        if self._backward:
            self.high = min(self.high, id_)
        else:
            self.low = max(self.low, min(id_, self.high))

    def _look_at(self, segment: Segment, selector: Selector, visit: Visit) -> bool:
        start, end = max(segment.first, self.low, self._log.gone + 1), min(segment.end, self.high)
        if start >= end:
            return True
        ids = selector.select(segment.batch, segment.first, start, end) if segment.batch else range(start, end)
        return not ids or visit(segment, ids)


async def first_since(log: Log, pager: Pager, time: float, end: int) -> int:
    """The first id of what arrived at a time or later, or `end`."""
    low, high = log.gone + 1, end
    while low < high:
        while isinstance(found := log.first(middle := (low + high) // 2, high), int):
            await pager.read_entries(found, 1)
        if found is None or found[0].arrived + _CLOCK_GRAIN >= time:
            high = min(middle, found[0].first if found else middle)
        else:
            low = found[0].end
    return min(low, end)
