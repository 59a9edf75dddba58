"""A set of message ids, held as spans, so that a run of any length costs the same."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from hanmq.protocol.batch import Span

NO_ID = 2**64
"""Above every id."""


class Ranges:
    # Starts and ends alternate, so an id is in the set if an odd number of edges are at or below it.
    __slots__ = ("_edges",)

    def __init__(self, spans: Iterable[Span] = ()) -> None:
        self._edges: list[int] = []
        for start, end in spans:
            self.add(start, end)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def __len__(self) -> int:
        return sum(self._edges[1::2]) - sum(self._edges[::2])

    def __iter__(self) -> Iterator[Span]:
        """The spans as they are now; the set may change meanwhile."""
        return zip(self._edges[::2], self._edges[1::2])

    def __contains__(self, id_: int) -> bool:
        return bool(bisect_right(self._edges, id_) & 1)

    @property
    def first(self) -> int:
        return self._edges[0] if self._edges else NO_ID

    def span_from(self, start: int) -> Span:
        """The first run of ids at or above `start`; it begins at `NO_ID` if there is none."""
        edges = self._edges
        at = bisect_right(edges, start)
        if at & 1:
            return start, edges[at]
        return (edges[at], edges[at + 1]) if at < len(edges) else (NO_ID, NO_ID)

    def lowest(self, count: int) -> Iterator[Span]:
        """The spans of the `count` lowest ids."""
        start, end = self.span_from(0)
        while count > 0 and start != NO_ID:
            yield start, min(end, start + count)
            count -= end - start
            start, end = self.span_from(end)

    def overlaps(self, start: int, end: int) -> bool:
        return self.span_from(start)[0] < end

    def within(self, start: int, end: int) -> list[Span]:
        """The parts of a span that are in the set."""
        return self._parts(start, end, 1)

    def outside(self, start: int, end: int) -> list[Span]:
        """The parts of a span that are not in the set."""
        return self._parts(start, end, 0)

    def add(self, start: int, end: int) -> None:
        self._paint(start, end, 0)

    def remove(self, start: int, end: int) -> list[Span]:
        """Take a span out, and return the parts of it that were in."""
        removed = self._parts(start, end, 1) if self._edges else []
        if removed:
            self._paint(start, end, 1)
        return removed

    def _parts(self, start: int, end: int, parity: int) -> list[Span]:
        if start >= end:
            return []
        edges = self._edges
        low, high = bisect_right(edges, start), bisect_left(edges, end)
        if low == high:
            return [(start, end)] if low & 1 == parity else []
        cuts = [start, *edges[low:high], end]
        skip = (low & 1) ^ parity
        return list(zip(cuts[skip::2], cuts[skip + 1 :: 2]))

    def _paint(self, start: int, end: int, parity: int) -> None:
        edges = self._edges
        low, high = bisect_left(edges, start), bisect_right(edges, end)
        if low & 1 == parity:
            edges[low:high] = (start, end) if high & 1 == parity else (start,)
        else:
            edges[low:high] = (end,) if high & 1 == parity else ()
