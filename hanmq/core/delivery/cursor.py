"""One reader's place in a log: the positions that it has yet to be sent, future ones included."""

from collections.abc import Iterator, Sequence

from hanmq.core.log.log import Log
from hanmq.core.log.segment import FRONT, LANE, MAIN, SOON, Piece
from hanmq.core.ranges import Ranges
from hanmq.protocol.batch import Span


class Cursor:
    __slots__ = ("_heads", "_log", "serial", "unsent")

    def __init__(self, log: Log, serial: int = 0) -> None:
        self._log = log
        self.serial = serial
        """A listener's number, higher than that of any before it; 0 for the consumers' cursor."""
        self.unsent = Ranges([(MAIN, FRONT - 1), (FRONT, SOON - 1)])
        self._heads: dict[int, tuple[int, int, int]] = {}

    def head(self, urgent_end: int) -> Piece | int | None:
        """What comes next: the older of the two lanes' heads, or FRONT's if that lies below `urgent_end`."""
        main = self.first(MAIN)
        front = self.first(FRONT) if self._log.tail.next_serial else None
        if main is None or front is None:
            return front if main is None else main
        position, front_id = self._place(FRONT, front)
        return front if position < urgent_end or front_id < self._place(MAIN, main)[0] else main

    def first(self, lane: int) -> Piece | int | None:
        end = lane + LANE if lane else self._log.tail.next_id
        while (span := self.unsent.span_from(lane))[0] < end:
            found = self._log.first(*span)
            if found is not None or span[1] == lane + LANE - 1:
                return found
            self.unsent.remove(*span)
        return None

    def advance(self, start: int, end: int) -> int:
        """Pass a span at the head of its lane, and the gap before it. Returns where that gap begins."""
        low = self.unsent.first if start < FRONT else self.unsent.span_from(FRONT)[0]
        self.unsent.remove(low, end)
        return low

    def close_gaps(self, gone: Sequence[Span]) -> None:
        """Keep the spans few when messages have left unsent: join those on both sides, and drop empty ones in front."""
        unsent = self.unsent
        unsent.add_all([(start, end) for start, end in Ranges(gone) if start - 1 in unsent and end in unsent])
        self.first(MAIN)
        self.first(FRONT)

    def ahead(self, lane: int, count: int) -> Iterator[Piece | int]:
        """A lane's next `count` messages, up to the first that is unread."""
        start = lane
        while count > 0 and (span := self.unsent.span_from(start))[0] < lane + LANE:
            found = self._log.first(*span)
            if found is None:
                start = span[1]
            elif isinstance(found, int):
                yield found
                return
            else:
                segment, low, start = found
                yield segment, low, min(start, low + count)
                count -= start - low

    def _place(self, lane: int, head: Piece | int) -> tuple[int, int]:
        """The least position that a lane's head may have, and the least id in its segment.

        They are remembered, because reading one lane's head may push the other's out of memory.
        """
        start = self.unsent.span_from(lane)[0]
        if isinstance(head, tuple):
            self._heads[lane] = start, head[1], head[0].id_range[0] if head[0].id_range else head[1]
        elif lane not in self._heads or self._heads[lane][0] != start:
            return head, -1
        return self._heads[lane][1:]
