"""The life of a queue's messages. Each id in the backlog is in exactly one of these places:

    delayed ──due──▶ ready ──hand_out──▶ (held by a consumer) ──ack──▶ finished ──sweep──▶ gone
       ▲               ▲───────give_back────────┤                        ▲
       └───────────────────────fail─────────────┘                        │
    ready ──sent to a listener, if no ack is required────────────────────┘
    ready, delayed, held ──expired, rejected or out of attempts──▶ leaving ──moved──▶ gone

Consumers all take from `ready`. Each listener has a cursor of its own, the ids that it has yet to
be sent, and a finished message stays until every cursor has passed it.
"""

from collections import deque
from collections.abc import Iterable
from heapq import heapify, heappop, heappush
from math import inf
from typing import Protocol

from hanmq.core.backlog import Backlog, Piece
from hanmq.core.ranges import NO_ID, Ranges
from hanmq.core.segment import Origin, Reason, Segment
from hanmq.core.settings import QueueSettings
from hanmq.protocol.batch import Span

_DUE, _EXPIRY = 0, 1


class Observer(Protocol):
    def departed(self, segment: Segment, start: int, end: int) -> None:
        """These messages have left the queue."""

    def changed(self, segment: Segment) -> None:
        """What is to be stored about the segment has changed."""

    def poke(self) -> None:
        """There are doomed messages to move."""


class QueueState:
    def __init__(self, name: str, settings: QueueSettings, observer: Observer) -> None:
        self.name, self.settings, self._observer = name, settings, observer
        self.backlog = Backlog()
        self.ready, self.delayed, self.finished, self.leaving = Ranges(), Ranges(), Ranges(), Ranges()
        self.held = 0
        self.doomed: deque[tuple[int, int, Origin]] = deque()
        """The leaving messages that have yet to be moved to a dead-letter queue."""
        self.listeners: list[Ranges] = []
        self.hidden = Ranges()
        """What listeners, too, must wait for."""
        self.suspects = Ranges()
        """Messages that were held by a connection when it was lost."""
        self.portion = 0
        """The most that a consumer may hold while any of it is suspect."""
        self._timers: list[tuple[float, int, int, int]] = []
        self._prune_timers_at = 64

    def add(self, segment: Segment, spans: list[Span], now: float) -> None:
        self.backlog.add(segment, spans)
        for start, end in spans:
            if segment.due > now:
                self._postpone(start, end, segment.due, hide=True)
                continue
            self.ready.add(start, end)
            for cursor in self.listeners:
                cursor.add(start, end)
        for id_, (_, due) in (segment.retries or {}).items():
            if due > now and self.ready.remove(id_, id_ + 1):
                self._postpone(id_, id_ + 1, due)
        if segment.expiry is not None:
            self._set_timer(segment.expiry, _EXPIRY, segment.first, segment.end)

    def configure(self, settings: QueueSettings) -> None:
        if settings.require_ack and not self.settings.require_ack:
            # These were only sent to listeners, and have not left yet.
            for span in self.finished:
                self.finished.remove(*span)
                self.ready.add(*span)
        elif self.settings.require_ack and not settings.require_ack and self.listeners:
            sent = max(cursor.first for cursor in self.listeners)
            for span in self.ready.within(0, sent):
                for segment, start, end in self.backlog.pieces(*span):
                    if segment.origin is None:
                        self.ready.remove(start, end)
                        self.finished.add(start, end)
        self.settings = settings

    def listen(self) -> Ranges:
        cursor = Ranges(self.backlog.ids)
        for span in [*self.hidden, *self.leaving]:
            cursor.remove(*span)
        self.listeners.append(cursor)
        return cursor

    def head(self, cursor: Ranges, now: float) -> Piece | None:
        """The next messages for a listener's cursor, or for `ready`."""
        while cursor:
            start, end = cursor.span_from(0)
            segment = self.backlog.segment_of(start)
            if segment.expiry is None or segment.expiry > now:
                return segment, start, min(end, segment.end)
            self.doom_waiting(segment.first, segment.end, "expired")
        return None

    def hand_out(self, cursor: Ranges, segment: Segment, start: int, end: int) -> None:
        cursor.remove(start, end)
        if cursor is self.ready:
            self.held += end - start
        elif not self.settings.require_ack and segment.origin is None:
            for span in self.ready.remove(start, end):
                self.finished.add(*span)

    def ack(self, start: int, end: int) -> None:
        self.held -= end - start
        self.finished.add(start, end)
        for segment, _, _ in self.backlog.pieces(start, end) if self.listeners else ():
            self._observer.changed(segment)

    def moved(self, start: int, end: int) -> None:
        """Leaving messages are safe elsewhere. They stay here only for a listener that is owed them."""
        if any(cursor.overlaps(start, end) for cursor in self.listeners):
            for span in self.leaving.remove(start, end):
                self.finished.add(*span)
        else:
            self.discard(start, end)

    def to_store(self, segment: Segment, leaving: Ranges | None) -> list[Span]:
        """The messages of a segment that a restart must find, once `leaving` has left."""
        spans = self.backlog.ids.within(segment.first, segment.end) if segment.left else []
        for gone in (leaving, self.settings.require_ack and self.finished):
            if gone:
                spans = [part for span in spans for part in gone.outside(*span)]
        return spans

    def give_back(self, start: int, end: int, now: float) -> None:
        self.held -= end - start
        self._retry(start, end, now, now)

    def fail(
        self, start: int, end: int, now: float, error: str, *, requeue: bool = True, delay: float | None = None
    ) -> None:
        """Count a failed attempt for held messages."""
        self.held -= end - start
        for id_ in range(start, end):
            self._count_failure(id_, now, "max_attempts" if requeue else "rejected", error, delay)

    def fail_to_prepare(self, id_: int, now: float, error: str) -> None:
        if self.ready.remove(id_, id_ + 1):
            self._skip(id_, id_ + 1)
            self._count_failure(id_, now, "prepare_failed", error, None)
        elif any(id_ in cursor for cursor in self.listeners):
            # Others have had it already: only a listener far behind them waits for another try.
            self._skip(id_, id_ + 1)
            self.hidden.add(id_, id_ + 1)
            self._set_timer(now + max(1, self.settings.retry_delay), _DUE, id_, id_ + 1)

    def suspect(self, spans: Iterable[Span], among: int) -> None:
        """A connection was lost holding `among` messages. Each further loss narrows the portion."""
        portion = among
        for start, end in spans:
            if self.suspects.overlaps(start, end):
                portion = max(1, among // 4)
            if not self.suspects:
                self.portion = portion
            self.suspects.add(start, end)
            self.portion = min(self.portion, portion)

    def run_timers(self, now: float) -> None:
        while self._timers and self._timers[0][0] <= now:
            _, kind, start, end = heappop(self._timers)
            if kind == _EXPIRY:
                self.doom_waiting(start, end, "expired")
                continue
            for span in self.delayed.remove(start, end):
                self.ready.add(*span)
            for span in self.hidden.remove(start, end):
                for cursor in self.listeners:
                    cursor.add(*span)

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else inf

    def sweep(self) -> None:
        """Let go of the finished messages that no listener is waiting for."""
        if self.finished:
            unsent = min([cursor.first for cursor in self.listeners], default=NO_ID)
            for span in self.finished.within(0, unsent):
                for start, end in self.hidden.outside(*span):
                    self.finished.remove(start, end)
                    self._forget(start, end)

    def claim(self, start: int, end: int) -> list[Span]:
        """Mark as leaving, and return, the messages in a span that wait for a subscriber."""
        claimed = sorted(self.ready.remove(start, end) + self.delayed.remove(start, end))
        for span in claimed:
            self._skip(*span)
            self.leaving.add(*span)
        return claimed

    def unclaim(self, start: int, end: int) -> None:
        for span in self.leaving.remove(start, end):
            self.ready.add(*span)

    def doom_waiting(self, start: int, end: int, reason: Reason) -> None:
        self._skip(start, end)
        for span in self.claim(start, end):
            for segment, low, high in self.backlog.pieces(*span):
                if segment.retries:
                    for id_ in range(low, high):
                        self._doom(id_, id_ + 1, Origin(reason, self.name, segment.failures(id_)))
                else:
                    self._doom(low, high, Origin(reason, self.name))

    def discard(self, start: int, end: int) -> None:
        """Remove messages that no consumer holds, wherever they are."""
        for place in (self.ready, self.delayed, self.finished, self.leaving):
            place.remove(start, end)
        self._skip(start, end)
        self._forget(start, end)

    def drop_oldest(self, most_count: float, most_size: float) -> int:
        """Discard until what no consumer holds is within these limits, and return how many went."""
        backlog = self.backlog
        before = backlog.count
        most_count += self.held
        most_size += backlog.size * self.held // max(1, before)
        for place in (self.finished, self.ready, self.delayed):
            for span in place.lowest(before):
                for segment, start, end in backlog.pieces(*span):
                    if backlog.count <= most_count and backlog.size <= most_size:
                        return before - backlog.count
                    if segment.origin is None:
                        by_size = segment.count_holding(int(max(0, backlog.size - most_size)), start, end)
                        self.discard(start, min(end, start + int(max(by_size, backlog.count - most_count))))
        return before - backlog.count

    def _count_failure(self, id_: int, now: float, reason: Reason, error: str, delay: float | None) -> None:
        settings, segment = self.settings, self.backlog.segment_of(id_)
        failures = segment.failures(id_) + 1
        if segment.origin is None and (reason == "rejected" or failures >= settings.max_attempts):
            self._doom(id_, id_ + 1, Origin(reason, self.name, failures, error))
            return
        if reason == "rejected":
            # A dead letter has nowhere to go, so it waits as if it had used up its attempts.
            delay = max(1, delay or 0, settings.pause_after(settings.max_attempts + failures))
        elif delay is None:
            delay = settings.pause_after(failures)
        if segment.retries is None:
            segment.retries = {}
        segment.retries[id_] = (failures, now + delay)
        self._observer.changed(segment)
        self._retry(id_, id_ + 1, now + delay, now, hide=reason == "prepare_failed")

    def _retry(self, start: int, end: int, due: float, now: float, *, hide: bool = False) -> None:
        if due > now or hide:
            self._postpone(start, end, due, hide=hide)
        else:
            self.ready.add(start, end)
        for segment, low, high in self.backlog.pieces(start, end):
            if segment.expiry is not None and segment.expiry <= now:
                self.doom_waiting(low, high, "expired")

    def _postpone(self, start: int, end: int, due: float, *, hide: bool = False) -> None:
        self.delayed.add(start, end)
        if hide:
            self.hidden.add(start, end)
        self._set_timer(due, _DUE, start, end)

    def _doom(self, start: int, end: int, origin: Origin) -> None:
        self.leaving.add(start, end)
        if self.doomed and self.doomed[-1][1:] == (start, origin):
            start = self.doomed.pop()[0]
        self.doomed.append((start, end, origin))
        self._observer.poke()

    def _skip(self, start: int, end: int) -> None:
        for cursor in (self.hidden, *self.listeners):
            cursor.remove(start, end)

    def _forget(self, start: int, end: int) -> None:
        self.suspects.remove(start, end)
        for piece in self.backlog.pieces(start, end):
            self.backlog.remove(*piece)
            self._observer.departed(*piece)

    def _set_timer(self, when: float, kind: int, start: int, end: int) -> None:
        # Most messages leave long before their TTL, and their timers must not pile up.
        if len(self._timers) >= self._prune_timers_at:
            self._timers = [timer for timer in self._timers if self.backlog.ids.overlaps(*timer[2:])]
            heapify(self._timers)
            self._prune_timers_at = 2 * len(self._timers) + 64
        heappush(self._timers, (when, kind, start, end))
