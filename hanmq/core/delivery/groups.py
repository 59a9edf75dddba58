"""One message of a group at a time, in order.

A message with a group never moves from its place in MAIN, so a group's order is that of the log, and none of
this is stored. As the consumers' cursor comes to a segment, each of its messages becomes its group's *head*, or
is *blocked* behind the one before it. A head that waits for a retry is *paused*.
"""

from collections.abc import Sequence
from heapq import heapify, heappop, heappush, nsmallest
from math import inf

from hanmq.core.log.segment import Segment
from hanmq.protocol.batch import NO_EXTRAS, Span

MOST_WAITING = 250_000
"""Past this many blocked and paused messages in a queue, it looks no further until some have left."""


class Groups:
    def __init__(self) -> None:
        self.scanned = 0
        """Every message with a group below this position is a head, or is blocked."""
        self.blocked: set[int] = set()
        self.paused: dict[int, float] = {}
        self._heads: dict[int, str] = {}
        self._lasts: dict[str, int] = {}
        self._behind: dict[int, int] = {}
        """Which position follows each in its group."""
        self._dues: list[tuple[float, int]] = []

    @property
    def full(self) -> bool:
        return len(self._behind) + len(self.paused) >= MOST_WAITING

    @property
    def next_due(self) -> float:
        return self._dues[0][0] if self._dues else inf

    def known(self) -> list[int]:
        return [*self._heads, *self.blocked]

    def oldest_blocked(self, most: int) -> list[tuple[str, int, int]]:
        """The groups in which messages wait behind the head: each one's name, head, and how many those are."""
        rows = []
        for head in nsmallest(most, filter(self._behind.__contains__, self._heads)):
            position, count = self._behind.get(head), 0
            while position is not None:
                position, count = self._behind.get(position), count + (position in self.blocked)
            rows.append((self._heads[head], head, count))
        return [row for row in rows if row[2]]

    def holds_back(self, position: int) -> bool:
        return position in self.blocked or position in self.paused

    def scan(self, segment: Segment, spans: Sequence[Span], now: float) -> list[int]:
        """Take note of the messages that are left in the next segment. Returns those that must wait."""
        assert segment.batch
        names, lasts, waiting = (segment.batch.extras or NO_EXTRAS).groups or [], self._lasts, []
        for start, end in spans:
            for position, name in enumerate(names[start - segment.first : end - segment.first], start):
                if name in lasts:
                    self._behind[lasts[name]] = position
                    lasts[name] = position
                    waiting.append(position)
                elif name:
                    self._heads[position], lasts[name] = name, position
        self.blocked.update(waiting)
        self.scanned = segment.end
        for position, due in (segment.pauses or {}).items():
            if due > now and any(start <= position < end for start, end in spans):
                self.pause(position, due)
                waiting.append(position)
        return waiting

    def pause(self, position: int, due: float) -> None:
        if len(self._dues) > 2 * len(self.paused) + 64:
            self._dues = [(when, paused) for paused, when in self.paused.items()]
            heapify(self._dues)
        self.paused[position] = due
        heappush(self._dues, (due, position))

    def end_pauses(self, now: float, most: int) -> list[int]:
        """Returns the positions that may now be sent."""
        ready = []
        while most and self.next_due <= now:
            most, (due, position) = most - 1, heappop(self._dues)
            if self.paused.get(position) == due:
                del self.paused[position]
                ready += [position] * (position not in self.blocked)
        return ready

    def leave(self, spans: Sequence[Span]) -> list[int]:
        """These have gone, in whatever way. Returns the positions that may now be sent."""
        heads, blocked, behind, ready = self._heads, self.blocked, self._behind, list[int]()
        if not (heads or self.paused):
            return ready
        gone = [position for start, end in spans for position in range(start, end)]
        blocked.difference_update(gone)
        for position in gone if self.paused else ():
            self.paused.pop(position, None)
        for position in filter(heads.__contains__, gone):
            name, following = heads.pop(position), behind.pop(position, None)
            while following is not None and following not in blocked:
                following = behind.pop(following, None)
            if following is None:
                del self._lasts[name]
                continue
            blocked.remove(following)
            heads[following] = name
            if following not in self.paused:
                ready.append(following)
        return ready
