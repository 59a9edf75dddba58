"""Which messages a queue holds, and in which segments, whatever state they are in."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from hanmq.core.ranges import NO_ID, Ranges
from hanmq.core.segment import Segment
from hanmq.protocol.batch import OVERHEAD, Span, count_of

Piece = tuple[Segment, int, int]
"""A span that lies in one segment."""


class Backlog:
    __slots__ = ("_firsts", "_segments", "_spent", "count", "ids", "size", "unroutable_weight")

    def __init__(self) -> None:
        self.ids = Ranges()
        self.count = self.size = self.unroutable_weight = 0
        # Emptied segments stay in these lists until they are half of them, as each deletion
        # from a long list would move all the rest.
        self._segments: list[Segment] = []
        self._firsts: list[int] = []
        self._spent = 0

    @property
    def mean_weight(self) -> int:
        return OVERHEAD + self.size // max(1, self.count)

    def add(self, segment: Segment, spans: Iterable[Span]) -> None:
        """Append a segment, of which `spans` are left."""
        self._segments.append(segment)
        self._firsts.append(segment.first)
        for start, end in spans:
            self.ids.add(start, end)
        self._count(segment, 1)

    def segment_of(self, id_: int) -> Segment:
        return self._segments[bisect_right(self._firsts, id_) - 1]

    def newest(self, count: int) -> list[Segment]:
        return self._segments[-count:]

    def pieces(self, start: int = 0, end: int = NO_ID) -> Iterator[Piece]:
        """The messages in a span, by segment. The backlog may change meanwhile."""
        while True:
            start, stop = self.ids.span_from(start)
            if start >= end:
                return
            segment = self.segment_of(start)
            stop = min(stop, end, segment.end)
            yield segment, start, stop
            start = stop

    def remove(self, segment: Segment, start: int, end: int) -> None:
        self.ids.remove(start, end)
        size = segment.size_of(start, end)
        segment.size -= size
        segment.left -= end - start
        self.size -= size
        self.count -= end - start
        if segment.retries:
            for id_ in range(start, end):
                segment.retries.pop(id_, None)
        if not segment.left:
            self._count(segment, -1)
            self._spent += 1
            if self._spent * 2 >= len(self._segments):
                self._segments = [kept for kept in self._segments if kept.left]
                self._firsts = [kept.first for kept in self._segments]
                self._spent = 0

    def replace(self, old: list[Segment], new: list[Segment]) -> None:
        """Move what is left of neighbouring segments into others that hold the same messages."""
        for segment in new:
            spans = self.ids.within(segment.first, segment.end)
            segment.left = count_of(spans)
            segment.size = sum(segment.messages(start, end).measure()[0] for start, end in spans)
            segment.retries = retries_within(old, segment.first, segment.end)
        for segment in old:
            if segment.left:
                self._count(segment, -1)
            segment.left = segment.size = 0
        kept = [segment for segment in new if segment.left]
        for segment in kept:
            self._count(segment, 1)
        place = slice(bisect_left(self._firsts, old[0].first), bisect_left(self._firsts, old[-1].end))
        self._segments[place] = kept
        self._firsts[place] = [segment.first for segment in kept]

    def _count(self, segment: Segment, sign: int) -> None:
        self.count += sign * segment.left
        self.size += sign * segment.size
        if segment.origin and segment.origin.reason == "unroutable":
            self.unroutable_weight += sign * segment.weight


def retries_within(segments: list[Segment], start: int, end: int) -> dict[int, tuple[int, float]] | None:
    found = {i: retry for s in segments for i, retry in (s.retries or {}).items() if start <= i < end}
    return found or None
