"""The segments that a log has in memory, by position."""

from bisect import bisect_left, bisect_right, insort

from hanmq.core.log.segment import Segment


class Table:
    # The list begins at `_head`, as taking from the front of a long one would move all the rest.
    __slots__ = ("_firsts", "_head", "_segments")

    def __init__(self) -> None:
        self._firsts: list[int] = []
        self._head = 0
        self._segments: dict[int, Segment] = {}

    def __contains__(self, segment: Segment) -> bool:
        return self._segments.get(segment.first) is segment

    def __len__(self) -> int:
        return len(self._segments)

    def at(self, position: int) -> Segment:
        """The segment that holds a position. There must be one."""
        segments = self._segments
        return segments.get(position) or segments[self._firsts[bisect_right(self._firsts, position, self._head) - 1]]

    def all(self) -> list[Segment]:
        return list(self._segments.values())

    def add(self, segment: Segment) -> None:
        self._segments[segment.first] = segment
        insort(self._firsts, segment.first, self._head)

    def remove(self, segment: Segment) -> None:
        firsts, head = self._firsts, self._head
        del self._segments[segment.first]
        if not self._segments:
            self._firsts, self._head = [], 0
            return
        at = bisect_left(firsts, segment.first, head)
        if at - head >= (len(firsts) - at) // 8:
            del firsts[at]
            return
        firsts[head + 1 : at + 1] = firsts[head:at]
        self._head += 1
        if self._head > len(self._segments):
            del firsts[: self._head]
            self._head = 0
