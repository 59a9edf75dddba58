"""How messages leave a log for subscribers: only what is in memory, prepared, and let through. Nothing here waits."""

from collections.abc import Callable

from hanmq.broker.queues.preparer import Preparer
from hanmq.broker.queues.subscribers import UNLIMITED
from hanmq.broker.runtime import Alarm, Runtime
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.delivery.cursor import Cursor
from hanmq.core.delivery.pace import Pace
from hanmq.core.delivery.retries import delivery_of, without_reply_to
from hanmq.core.log.segment import Piece, Segment
from hanmq.core.stats import Totals
from hanmq.protocol.messages import Delivery


class Outlet:
    __slots__ = ("_alarm", "_backlog", "_name", "_pace", "_preparer", "_runtime", "_totals", "_want", "gated")

    def __init__(
        self, runtime: Runtime, name: str, backlog: Backlog, totals: Totals, preparer: Preparer | None, alarm: Alarm,
        want: Callable[[int], None],
    ) -> None:  # fmt: skip
        """`alarm` has the queue reviewed, and `want` has it read from a position."""
        self._runtime, self._name, self._backlog, self._totals = runtime, name, backlog, totals
        self._preparer, self._alarm, self._want = preparer, alarm, want
        self._pace = Pace()
        self.gated = False
        """It is paused, or has a rate limit."""

    def configure(self) -> None:
        self.gated = self._backlog.settings.paused or self._backlog.settings.rate_limit is not None

    def allowed(self, cursor: Cursor) -> int:
        """How many may be delivered now."""
        settings = self._backlog.settings
        if (rate := settings.rate_limit) is None or settings.paused or cursor is not self._backlog.ready:
            return 0 if settings.paused else UNLIMITED
        if not (count := self._pace.allowed(rate, self._runtime.tick())) and self._backlog.log.count:
            self._alarm.set(self._pace.next_at(rate))
        return count

    def available(self, cursor: Cursor, most: int = 1) -> Piece | None:
        """The next messages of a cursor, if they can be taken now."""
        backlog = self._backlog
        if backlog.log.count == (backlog.held if cursor is backlog.ready else 0):
            return None
        if self.gated and not (most := min(most, self.allowed(cursor))):
            return None
        found = backlog.head(cursor, most, now := self._runtime.now())
        if backlog.log.timers.next <= now:  # it has passed expired messages
            self._alarm.set(0)
        if found is None:
            return None
        if isinstance(found, int):
            self._want(found)
            return None
        segment, start, end = found
        if self._preparer:  # it reads ahead for itself
            end = self._preparer.done_until(start, end)
            return (segment, start, end) if start < end else None
        if segment.read_ahead:
            self._want(segment.read_ahead)
            segment.read_ahead = 0
        return found

    def take(self, cursor: Cursor, segment: Segment, start: int, end: int) -> Delivery:
        """Hand out available messages. The delivery may hold fewer than were asked for."""
        backlog, preparer = self._backlog, self._preparer
        if preparer:
            end = preparer.fitting(start, end)
        delivery = delivery_of(self._name, segment, start, end)
        if preparer:
            delivery.batch = preparer.apply(start, delivery.batch)
        backlog.hand_out(cursor, segment, start, end)
        self._totals.delivered += end - start
        if cursor is not backlog.ready:
            return without_reply_to(delivery) if segment.transient else delivery
        delivery.sent_before = backlog.note_sent(start, end)
        if self.gated and (rate := backlog.settings.rate_limit):
            self._pace.spend(rate, self._runtime.tick(), end - start)
        return delivery
