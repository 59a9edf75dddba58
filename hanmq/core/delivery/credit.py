"""What the consumers of one channel hold, how much more they may take, and which message may time out.

The ack timeout runs only for the oldest message held, from when it became the oldest. Times here
are monotonic. Messages that a lost consumer held are suspects: each further time that they are lost
they go out in portions a quarter the size, until the one that kills its consumer is held alone.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from math import inf

from hanmq.core.delivery.backlog import Backlog
from hanmq.core.log.segment import FRONT
from hanmq.core.ranges import Ranges
from hanmq.protocol.batch import Span, count_of, spans_of

DEFAULT_PREFETCH = 100
_NOBODY: frozenset[Holding] = frozenset()


class Suspects:
    """One queue's."""

    __slots__ = ("portion", "positions")

    def __init__(self) -> None:
        self.positions = Ranges()
        self.portion = 0
        """The most that a consumer may hold while any of it is suspect."""

    def add(self, spans: Iterable[Span], among: int) -> None:
        """A connection was lost holding `among` messages."""
        portion = among
        for start, end in spans:
            if self.positions.overlaps(start, end):
                portion = max(1, among // 4)
            self.portion = min(self.portion, portion) if self.positions else portion
            self.positions.add(start, end)

    def keep_present(self, backlog: Backlog) -> None:
        log = backlog.log
        while self.positions and log.first(*(span := self.positions.span_from(0))) is None:
            self.positions.remove(*span)
        self.portion *= bool(self.positions)


class Holding:
    """What one consumer holds."""

    __slots__ = ("_ids", "_positions", "backlog", "count", "held", "resent", "suspects", "takes_suspects")

    def __init__(self, backlog: Backlog, suspects: Suspects) -> None:
        self.backlog, self.suspects = backlog, suspects
        self.held, self.count = Ranges(), 0
        self.resent: dict[int, int] = {}
        """For each message that had failed before, the number of the run in which it was sent again."""
        self.takes_suspects = False
        """It asked not to be held to a portion of them."""
        # Outside MAIN a position is not the id.
        self._positions: dict[int, int] = {}
        self._ids: dict[int, int] = {}

    def positions_of(self, ids: Sequence[Span]) -> list[Span]:
        """The spans ascend and do not overlap, and so does the result."""
        spans = (
            list(ids) if ids and ids[-1][1] < FRONT else [(low, min(high, FRONT)) for low, high in ids if low < FRONT]
        )
        if known := self._positions:
            if count_of(ids) <= len(ids) + len(known):
                found = [known[id_] for span in ids for id_ in range(*span) if id_ in known]
            else:
                wanted = Ranges(ids)
                found = [position for id_, position in known.items() if id_ in wanted]
            spans += spans_of(found)
        return spans

    def id_at(self, position: int) -> int:
        return self._ids.get(position, position)

    def hold(self, start: int, end: int, ids: Sequence[int] | None) -> None:
        self.held.add(start, end)
        self.count += end - start
        if ids:
            self._positions.update(zip(ids, range(start, end)))
            self._ids.update(zip(range(start, end), ids))

    def release(self, spans: Sequence[Span]) -> list[Span]:
        released = self.held.remove_all(spans)
        for start, end in released if self._ids or self.resent else ():
            for position in range(start, end):
                self.resent.pop(position, None)
                if start >= FRONT:
                    self._positions.pop(self._ids.pop(position), None)
        return released

    def meets_suspects(self) -> bool:
        positions, head = self.suspects.positions, self.backlog.ready.head(0)
        if self.takes_suspects or not positions:
            return False
        upcoming = head is not None and (head if isinstance(head, int) else head[1]) in positions
        return upcoming or any(positions.overlaps(*span) for span in self.held)


class Credit:
    def __init__(self) -> None:
        self.prefetch = DEFAULT_PREFETCH
        self.held = 0
        self.timed_out = False
        """Nothing is sent until the client shows a sign of life."""
        self.deadline = self.oldest_since = inf
        self.oldest: tuple[Holding, int] | None = None
        self._sent: deque[tuple[Holding, int, int, float, int]] | None = None
        """Made when first needed, to keep listeners small."""
        self._runs = 0
        self._isolating: frozenset[Holding] = _NOBODY

    @property
    def room(self) -> int:
        if self.timed_out:
            return 0
        if self._isolating:
            return min(self.prefetch, *(holding.suspects.portion for holding in self._isolating)) - self.held
        return self.prefetch - self.held

    @property
    def oldest_sent_at(self) -> float | None:
        return self._sent[0][3] if self._sent else None

    def hold(self, holding: Holding, span: Span, ids: Sequence[int] | None, again: bool, now: float) -> None:
        start, end = span
        holding.hold(start, end, ids)
        self.held += end - start
        self._runs += 1
        if again:
            holding.resent.update(dict.fromkeys(range(start, end), self._runs))
        if self._sent is None:
            self._sent = deque()
        self._sent.append((holding, start, end, now, self._runs))
        if self.oldest is None:
            self.oldest, self.deadline = (holding, start), now + holding.backlog.settings.ack_timeout
            self.oldest_since = now

    def release(self, holding: Holding, spans: Sequence[Span], now: float) -> list[Span]:
        """Stop holding these positions, and return those that were held."""
        if released := holding.release(spans):
            self.held -= (count := count_of(released))
            holding.count -= count
            self._watch_oldest(now)
        return released

    def set_timed_out(self, timed_out: bool) -> None:
        self.timed_out = timed_out

    def set_prefetch(self, prefetch: int) -> None:
        self.prefetch = prefetch

    def trust_if_isolating(self, holding: Holding) -> None:
        holding.takes_suspects = holding.takes_suspects or holding in self._isolating

    def forget(self, holding: Holding) -> None:
        if holding in self._isolating:
            self._isolating -= {holding}

    def review_isolation(self) -> None:
        if self._isolating:
            self._isolating = frozenset(filter(Holding.meets_suspects, self._isolating))

    def isolate(self, holding: Holding, start: int, end: int) -> int:
        """Shorten a run so that suspects go out in small portions."""
        if not (holding.suspects.positions or self._isolating):
            return end
        if not holding.takes_suspects:
            suspect = holding.suspects.positions.span_from(start)[0]
            if suspect > start:
                end = min(end, suspect)
            elif holding not in self._isolating:
                self._isolating |= {holding}
        return min(end, start + self.room)

    def _watch_oldest(self, now: float) -> None:
        sent = self._sent
        assert sent is not None
        if not self.held:
            sent.clear()
        elif len(sent) > 2 * self.held + 64:
            self._sent = sent = deque(run for run in sent if run[0].held.overlaps(run[1], run[2]))
        while sent:
            holding, start, end, at, number = sent[0]
            if (position := holding.held.span_from(start)[0]) >= end:
                sent.popleft()
            elif holding.resent.get(position, number) != number:
                sent[0] = (holding, position + 1, end, at, number)  # it has come again, behind the rest
            else:
                if self.oldest != (holding, position):
                    self.oldest, self.deadline = (holding, position), now + holding.backlog.settings.ack_timeout
                    self.oldest_since = now
                return
        self.oldest, self.deadline = None, inf
