"""A set of ids or positions, held as spans, so that a run of any length costs the same."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence

from hanmq.protocol.batch import Span

END = 2**126
"""Above every id and position."""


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
        return self._edges[0] if self._edges else END

    @property
    def edges(self) -> list[int]:
        """Starts and ends in turn. Not to be changed."""
        return self._edges

    @property
    def span_count(self) -> int:
        return len(self._edges) // 2

    def span_from(self, start: int) -> Span:
        """The first run of ids at or above `start`; it begins at `END` if there is none."""
        edges = self._edges
        at = bisect_right(edges, start)
        if at & 1:
            return start, edges[at]
        return (edges[at], edges[at + 1]) if at < len(edges) else (END, END)

    def end_before(self, start: int) -> int:
        """The end of the last run below `start`, which is not in the set; 0 if there is none."""
        at = bisect_right(self._edges, start)
        return self._edges[at - 1] if at else 0

    def overlaps(self, start: int, end: int) -> bool:
        return self.span_from(start)[0] < end

    def within(self, start: int, end: int) -> list[Span]:
        """The parts of a span that are in the set."""
        return self._parts(start, end, 1)

    def outside(self, start: int, end: int) -> list[Span]:
        """The parts of a span that are not in the set."""
        return self._parts(start, end, 0)

    def outside_all(self, spans: list[Span]) -> list[Span]:
        return [part for span in spans for part in self._parts(*span, 0)] if self._edges else spans

    def add(self, start: int, end: int) -> None:
        edges = self._edges
        if not edges or start > edges[-1]:
            edges += (start, end)
        elif start == edges[-1]:
            edges[-1] = end
        else:
            self._paint(start, end, 0)

    def remove(self, start: int, end: int) -> list[Span]:
        """Take a span out, and return the parts of it that were in."""
        edges = self._edges
        if not edges:
            return []
        if edges[0] == start < end <= edges[1]:  # messages mostly leave in order
            edges[0] = end
            if end == edges[1]:
                del edges[:2]
            return [(start, end)]
        if removed := self._parts(start, end, 1):
            self._paint(start, end, 1)
        return removed

    def add_all(self, spans: Sequence[Span]) -> None:
        """The spans ascend and do not overlap."""
        if len(spans) == 1:
            self.add(*spans[0])
        else:
            self._paint_all(spans, Ranges.add)

    def remove_all(self, spans: Sequence[Span]) -> list[Span]:
        """The spans ascend and do not overlap. Returns the parts of them that were in."""
        if len(spans) == 1:
            return self.remove(*spans[0])
        return [part for parts in self._paint_all(spans, Ranges.remove) for part in parts]

    def _paint_all[Result](self, spans: Sequence[Span], paint: Callable[[Ranges, int, int], Result]) -> list[Result]:
        if len(spans) < 16:
            return [paint(self, start, end) for start, end in spans]
        # Each change moves the rest of the list, so many are made on a copy of just the part concerned.
        low, high = bisect_left(self._edges, spans[0][0]) & ~1, bisect_right(self._edges, spans[-1][1]) + 1 & ~1
        part = Ranges()
        part._edges = self._edges[low:high]
        results = [paint(part, start, end) for start, end in spans]
        self._edges[low:high] = part._edges
        return results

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
