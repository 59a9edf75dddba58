"""Finding messages in a stream by key, in either direction, and by time. The stream's worker takes each step."""

from collections.abc import Callable, Sequence

from hanmq.broker.persist.pager import Pager
from hanmq.broker.streams.keys import KeyIndex
from hanmq.core.log.log import Log
from hanmq.core.log.segment import Segment
from hanmq.core.routing.selector import Selector
from hanmq.protocol.reading import Keys

_MOST_SEGMENTS = 1024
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
        # The newest segment may hold all that is wanted, so it starts small.
        self._segments = 2 if backward else _MOST_SEGMENTS // 4
        self._cuts_a_segment = backward

    async def step(self, visit: Visit) -> bool:
        """Returns whether there is more to search, and `visit` wants it."""
        index, backward, selector = self._index, self._backward, Selector(self._keys, self._may_use)
        if index.end < self.high:
            await index.advance(self.high)
        self.low = max(self.low, self._log.gone + 1)
        if self.low >= self.high or (index.end < self.high if backward else index.end <= self.low):
            return self.low < self.high
        lasts, reached = await index.find(selector.terms, self.low, min(self.high, index.end), backward=backward)
        if self._cuts_a_segment:  # which the index lists by an id above `high`
            lasts, self._cuts_a_segment = [self.high - 1, *lasts], False
        segments = await self._pager.load_at(lasts[: self._segments]) if lasts else []
        self._segments = min(_MOST_SEGMENTS, 8 * self._segments)
        for last, segment in zip(lasts, segments):
            wanted = segment is None or self._look_at(segment, selector, visit)
            self._come_to((segment.first if segment else last) if backward else last + 1)
            if not wanted:
                return False
        if len(segments) == len(lasts):
            self._come_to(reached)
        return self.low < self.high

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
