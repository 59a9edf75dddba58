"""A live queue: its backlog, its subscribers, and what its worker does for it.

Whatever changes a queue ends in `review`, which wakes the subscribers and sees what the worker must
do. The worker does all that waits, one thing at a time: reading ahead, preparing, upkeep, and the
steps of commands. Subscribers take what is ready through `take`, which never waits.
"""

from collections.abc import Sequence
from itertools import islice
from math import inf
from typing import Protocol

from hanmq.broker.hooks import Hook
from hanmq.broker.persist.index import Index
from hanmq.broker.persist.pager import WINDOW_SEGMENTS, Pager
from hanmq.broker.persist.records import Counts
from hanmq.broker.queues.dedup import Dedup
from hanmq.broker.queues.inlet import UNHEARD_COUNT, UNHEARD_SIZE, Inlet
from hanmq.broker.queues.preparer import Preparer
from hanmq.broker.queues.services import Services
from hanmq.broker.queues.subscribers import UNLIMITED, Subscriber, Subscribers
from hanmq.broker.queues.upkeep import Fate, Upkeep
from hanmq.broker.queues.worker import Worker
from hanmq.broker.runtime import REVIEW, Alarm
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.delivery.credit import Suspects
from hanmq.core.delivery.cursor import Cursor
from hanmq.core.delivery.overflow import Overflow
from hanmq.core.delivery.pace import Pace
from hanmq.core.delivery.retries import Nack, delivery_of, without_reply_to
from hanmq.core.log.segment import SEGMENT_WEIGHT, Arrival, Piece, Segment
from hanmq.core.log.tail import Tail
from hanmq.core.ranges import END
from hanmq.core.settings import DEAD_LETTER, QueueSettings
from hanmq.core.stats import Totals
from hanmq.log import log
from hanmq.protocol.batch import Span, count_of
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Delivery
from hanmq.protocol.terms import Terms


class Keeper(Protocol):
    """What a queue needs of the catalogue."""

    def fate_of(self, queue: "Queue", letters: Arrival) -> Fate: ...

    def abandoned(self, queue: "Queue") -> None:
        """Its last subscriber has left, and it was declared to go then."""

    def set_expiring(self, queue: "Queue", expiring: bool) -> None:
        """While it is, nothing is routed to it."""

    def delete(self, queue: "Queue") -> int: ...

    def removed(self, queue: "Queue") -> None:
        """A deleted queue has nothing left in the store."""


class Feed(Protocol):
    """What brings a queue its messages in place of bindings."""

    bindings: list[Binding]
    """What a subscriber's grant must cover."""
    caught_up_at: float
    """When it last had nothing to bring, if it is behind."""

    @property
    def behind(self) -> bool: ...

    def next_step(self) -> float: ...

    async def step(self) -> None: ...

    def stop(self) -> None: ...


class Queue:
    segment_weight = SEGMENT_WEIGHT

    def __init__(
        self, services: Services, keeper: Keeper, name: str, number: int, settings: QueueSettings, counts: Counts,
        first_id: int, hook: Hook | None,
    ) -> None:  # fmt: skip
        self._services, self._runtime, self._keeper, self.name = services, services.runtime, keeper, name
        self.totals = Totals()
        self.last_error: str | None = None
        self.temporary = self.expiring = self.durable = self.takes_memory = self.bounded = False
        self.feed: Feed | None = None
        self.terms: Terms | None = None
        self.holder: object = None
        """The AMQP connection that has it to itself, or for which it was named."""
        tail = Tail(first_id, counts.next_serial, self.segment_weight)
        index = Index(services.journal, services.memory, number, counts, tail)
        self.log, self.backlog = index.log, Backlog(index.log, settings)
        self.inlet = Inlet(services, index, self.backlog, self.totals, self._arrived, self._new_dedup)
        self.pager = Pager(services.reader, name, index, self._lost)
        self.subscribers, self.suspects = Subscribers(services, name, self.backlog), Suspects()
        self.worker = Worker(services.runtime, self)
        self.preparer = hook and Preparer(
            services, name, self.backlog, hook, self._want, self._failed, self.worker.wake
        )
        self.upkeep = Upkeep(services, name, self.inlet, self.backlog, self.pager, self.totals, self._fate_of)
        self._overflow: Overflow | None = None
        self._wanted: dict[int, None] = {}
        self._news, self._longest_job = False, -inf
        self._alarm = Alarm(services.runtime, self.review)
        self._gated, self._pace = False, Pace()
        if index.has_ids:
            self.inlet.need_dedup()

    @property
    def settings(self) -> QueueSettings:
        return self.backlog.settings

    @property
    def deleted(self) -> bool:
        return self.inlet.closed

    @property
    def count(self) -> int:
        return self.log.count + self.inlet.unheard_count

    @property
    def delayed(self) -> int:
        backlog = self.backlog
        return self.log.delayed + backlog.postponing + (len(backlog.groups.paused) if backlog.groups else 0)

    @property
    def ready(self) -> int:
        """What waits for a consumer, or for its group."""
        backlog = self.backlog
        return 0 if self.settings.retain else max(0, self.count - backlog.held - self.delayed - backlog.lingering)

    @property
    def out_of_space(self) -> bool:
        """Whether it refuses publishes for want of disk or memory."""
        return self._services.journal.full if self.durable else self.takes_memory and self._services.memory.room <= 0

    @property
    def fleeting(self) -> bool:
        """Whether it comes and goes with its clients."""
        return self.temporary or bool(self.terms and (self.terms.auto_delete or self.terms.exclusive))

    @property
    def forwards(self) -> bool:
        """Whether its dead letters go to an exchange."""
        return self.terms is not None and self.terms.dead_letter_exchange is not None

    def configure(self, settings: QueueSettings, terms: Terms | None, *, temporary: bool) -> None:
        self.terms = terms
        if self.inlet.dedup and settings.dedup_window < self.settings.dedup_window:
            self.inlet.dedup.next_sweep = 0
        self.backlog.configure(settings)
        self.temporary, self.durable = temporary, settings.durable and self._services.journal.durable
        self._gated = settings.paused or settings.rate_limit is not None
        self._subscribers_changed()
        if self.durable != self.inlet.index.durable:
            self.inlet.index.set_durable(self.durable)
            if self.durable and self.inlet.dedup:
                self.inlet.dedup.store_all()
        self.inlet.set_refusing(False)
        self.subscribers.expect(0)
        self.subscribers.wake_all()

    def room(self) -> tuple[float, float, float]:
        settings, log, inlet = self.settings, self.log, self.inlet
        weight = self.unroutable_limit - log.unroutable_weight - inlet.expected_weight
        count = (settings.max_messages or inf) - log.count - inlet.expected
        size = (settings.max_bytes or inf) - log.size - inlet.expected_size
        if self.terms:  # AMQP's limits are on what waits
            count, size = count + self.backlog.held + self.backlog.claimed, size + self.backlog.taken_size
        return count, size, weight

    @property
    def unroutable_limit(self) -> float:
        config = self._services.config
        if self.name != DEAD_LETTER:
            return inf
        return config.max_unroutable if self.durable else min(config.max_unroutable, config.max_memory // 4)

    def why_full(self) -> str:
        if self.durable and self.out_of_space and not (self.bounded and min(self.room()) <= 0):
            return "The disk is full. Free some space, or consume some messages."
        limits = {"max_messages": self.settings.max_messages, "max_bytes": self.settings.max_bytes}
        if self.name == DEAD_LETTER:
            limits = {"max_unroutable": int(self.unroutable_limit)}
        if not self.durable and self._services.memory.room <= 0:
            limits = {"max_memory": self._services.memory.limit}
        named = ", ".join(f"{name} is {limit}" for name, limit in limits.items() if limit)
        return f"The queue {self.name!r} is full ({named}). {self._way_to_room()}, or raise the limit."

    def _way_to_room(self) -> str:
        return "Consume from it"

    def set_expiring(self, expiring: bool) -> None:
        self.expiring = expiring

    def set_feed(self, feed: Feed | None) -> None:
        if self.feed:
            self.feed.stop()
        self.feed = feed
        self.changed()

    def close(self) -> None:
        """It has been deleted. The worker removes its messages, and then ends."""
        self.inlet.close()
        self.set_feed(None)
        error = Refused("queue_deleted", f"The queue {self.name!r} was deleted.")
        for subscriber in (*self.subscribers, *self.subscribers.retired):
            subscriber.cancel(error)
        self._services.room.withdraw(self._give_way)
        self.worker.wake()

    def look(self) -> None:
        """Bring the log up to date for a command or a report."""
        if self.inlet.unheard_count:
            self.inlet.absorb_unheard()
            self._drop_overflow()

    # Subscribers.

    def cursor(self, *, acks: bool) -> Cursor:
        return self.backlog.ready if acks else self.backlog.listen(self._services.journal.next_number())

    def attach(self, subscriber: Subscriber) -> None:
        self.look()
        self.subscribers.add(subscriber, in_turn=bool(self.terms and self.terms.single_active))
        self._news = True
        self._subscribers_changed()

    def detach(self, subscriber: Subscriber) -> None:
        had = len(self.subscribers)
        self.subscribers.remove(subscriber)
        if not subscriber.acks:
            self.backlog.unlisten(subscriber.cursor)
        self._subscriber_left(had)

    def retire(self, subscriber: Subscriber) -> None:
        """It keeps what it holds, and is sent no more unless it fetches."""
        had = len(self.subscribers)
        self.subscribers.retire(subscriber)
        self._subscriber_left(had)

    def _subscriber_left(self, had: int) -> None:
        self._subscribers_changed()
        if had and not self.subscribers and self.terms and self.terms.auto_delete and not self.deleted:
            self._keeper.abandoned(self)

    @property
    def fetching(self) -> bool:
        """Whether messages that are not `available` are about to be."""
        return bool(self._wanted or (self.preparer and self.backlog.waiting and not self._gated))

    def available(self, cursor: Cursor, most: int = 1) -> Piece | None:
        """The next messages of a cursor, if they are in memory and prepared."""
        if self.log.count == (self.backlog.held if cursor is self.backlog.ready else 0):
            return None
        if self._gated and not (most := min(most, self._allowed(cursor))):
            return None
        found = self.backlog.head(cursor, most, now := self._runtime.now())
        if self.log.timers.next <= now:  # it has passed expired messages
            self._alarm.set(0)
        if found is None:
            return None
        if isinstance(found, int):
            self._want(found)
            return None
        segment, start, end = found
        if self.preparer:  # it reads ahead for itself
            end = self.preparer.done_until(start, end)
            return (segment, start, end) if start < end else None
        if segment.read_ahead:
            self._want(segment.read_ahead)
            segment.read_ahead = 0
        return found

    def take(self, cursor: Cursor, segment: Segment, start: int, end: int) -> Delivery:
        """Hand out available messages. The delivery may hold fewer than were asked for."""
        if self.preparer:
            end = self.preparer.fitting(start, end)
        delivery = delivery_of(self.name, segment, start, end)
        if self.preparer:
            delivery.batch = self.preparer.apply(start, delivery.batch)
        self.backlog.hand_out(cursor, segment, start, end)
        self.totals.delivered += end - start
        if cursor is not self.backlog.ready:
            return without_reply_to(delivery) if segment.transient else delivery
        delivery.sent_before = self.backlog.note_sent(start, end)
        if self._gated and (rate := self.settings.rate_limit):
            self._pace.spend(rate, self._runtime.tick(), end - start)
        return delivery

    def _allowed(self, cursor: Cursor) -> int:
        """How many may be delivered now, when it is paused or has a rate limit."""
        if (rate := self.settings.rate_limit) is None or self.settings.paused or cursor is not self.backlog.ready:
            return 0 if self.settings.paused else UNLIMITED
        if not (count := self._pace.allowed(rate, self._runtime.tick())) and self.log.count:
            self._alarm.set(self._pace.next_at(rate))
        return count

    def ack(self, spans: Sequence[Span]) -> None:
        self.totals.acked += self.backlog.ack(spans)
        self.passed_on()

    def note_job(self, seconds: float) -> None:
        if seconds > self._longest_job:
            self._longest_job = seconds

    def take_longest_job(self) -> float:
        """Of those that have ended since the last call."""
        longest, self._longest_job = self._longest_job, -inf
        return longest

    def fail(self, spans: Sequence[Span], nack: Nack) -> None:
        self.backlog.fail(spans, nack, self._runtime.now())
        self._failed(nack.error, count_of(spans) * nack.failed)
        self.changed()

    def give_back(self, spans: Sequence[Span]) -> None:
        self.backlog.give_back(spans)
        self.changed()

    # After every change.

    def changed(self) -> None:
        self._runtime.soon(REVIEW, self.review)

    def passed_on(self) -> None:
        """Messages have been acked, or sent to a listener. That often leaves nothing to review."""
        if self.log.count or self.preparer or self.suspects.portion or self.feed:
            self.changed()
        else:
            self._services.stirred[self] = None
            self._services.room.freed()

    def review(self) -> None:
        backlog, subscribers = self.backlog, self.subscribers
        self._services.stirred[self] = None
        if self.inlet.closed:
            return
        if backlog.sent and (stopped_at := backlog.settle_sent()) is not None:
            self._want(stopped_at)
        if backlog.lingering:
            backlog.sweep()
        if self._overflow:
            self._drop_overflow()
        if self._news:
            self._news = False
            subscribers.offer_to_listeners()
        if subscribers.offer_to_consumers(self.available, self._allowed(backlog.ready) if self._gated else UNLIMITED):
            self.changed()  # those woken may have no credit or no room, so see afterwards what is left
        if self.suspects.portion:
            self.suspects.keep_present(backlog)
        self._services.room.freed()
        if backlog.lingering:
            self._alarm.set(subscribers.close_slow_listeners(self._runtime.tick(), durable=self.durable))
        when = self.upkeep.next_step()
        if self.preparer:
            when = min(when, self.preparer.next_step())
        if self.feed:
            when = min(when, self.feed.next_step())
        if backlog.settings.expires is not None:
            when = min(when, self._unused_at())
        if when == inf:
            return
        if when <= self._runtime.tick():
            self.worker.wake()
        else:
            self._alarm.set(when)

    def _arrived(self, segments: list[Segment]) -> None:
        self._news = True
        self._runtime.soon(REVIEW, self.review)

    def _subscribers_changed(self) -> None:
        settings, unheard = self.settings, self.temporary and not self.subscribers
        refuses = settings.overflow == "reject" and not unheard
        self.takes_memory = (refuses or self.terms is not None) and not self.durable
        self.bounded = refuses and bool(settings.max_messages or settings.max_bytes or self.name == DEAD_LETTER)
        self._overflow = None if refuses else self._overflow or Overflow(self.backlog)
        self.inlet.set_heard(not unheard)
        self._services.room.withdraw(self._give_way)
        self.changed()

    def _drop_overflow(self) -> None:
        settings, log, room = self.settings, self.log, self._services.memory.room
        count, size = settings.max_messages or inf, settings.max_bytes or inf
        if self.temporary and not self.subscribers:
            count, size = min(count, UNHEARD_COUNT), min(size, UNHEARD_SIZE)
            if self.count:
                self._services.room.offer(self._give_way)
        elif not (self.durable or self.takes_memory) and room < 0:
            count = min(count, max(1, log.count + room // log.mean_weight))
        if self._overflow and (log.count > count or log.size > size):
            dropped, stopped_at = self._overflow.drop_oldest(count, size, as_letters=self.forwards)
            self.totals.dropped += dropped
            if stopped_at is not None:
                self._want(stopped_at)

    def _give_way(self) -> None:
        self.inlet.drop_unheard()
        self.totals.dropped += self.backlog.discard(0, END)

    def _want(self, position: int) -> None:
        self._wanted[position] = None
        self.worker.wake()

    def _new_dedup(self) -> Dedup:
        return Dedup(self._services, self.name, self.inlet.index, self.backlog, self.pager)

    def _fate_of(self, letters: Arrival) -> Fate:
        return self._keeper.fate_of(self, letters)

    def _failed(self, error: str, count: int = 1) -> None:
        self.totals.failed += count
        self.last_error = error or self.last_error

    def _lost(self, segment: Segment | None, count: int) -> None:
        if segment:
            self.backlog.abandon_failures(segment)
            count = self.backlog.discard(segment.first, segment.end)
        else:
            self.backlog.forget_lost()
        self._report_damage(segment, count)

    def _report_damage(self, segment: Segment | None, count: int) -> None:
        log.error(
            "corrupt_record",
            queue=self.name,
            messages=count,
            record=segment and segment.stored and segment.stored.record,
        )
        self.totals.corrupt += count
        self.last_error = f"{count} messages were damaged on disk, and are set aside."

    # For the worker.

    async def step(self) -> None:
        for position in list(self._wanted):
            await self.pager.read_ahead(position)
            del self._wanted[position]
            self._news = True
            self.review()
        if self.preparer:
            self.preparer.advance()
        await self.upkeep.step()
        if self.feed and self.feed.next_step() <= self._runtime.tick():
            await self.feed.step()
        if not self.deleted and self._unused_at() <= self._runtime.tick():
            await self._expire()
        if not self.log.count:
            self.pager.rest()
        self._news = True
        self.review()

    async def wind_up(self) -> None:
        self._alarm.cancel()
        if self.preparer:
            self.preparer.stop()
        await self.upkeep.remove_all()
        self.pager.rest()
        self._keeper.removed(self)

    def _unused_at(self) -> float:
        """The tick at which the queue is to expire, or to go on with that."""
        if self.settings.expires is None or self.subscribers or self.subscribers.coming or self.backlog.failures:
            return inf
        if self.backlog.held and not self.terms:
            return inf
        return self.subscribers.alone_since + self.settings.expires

    async def _expire(self) -> None:
        """Let nothing more in, move out what is left, and delete the queue once it is empty."""
        self._keeper.set_expiring(self, True)
        self.look()
        found = None if self.temporary or self.settings.retain or self.terms else self.log.first(0, END)
        if isinstance(found, int):
            await self.pager.read_entries(found)
        elif found:
            for _, start, end in islice(self.log.pieces(), WINDOW_SEGMENTS):
                self.backlog.reject(self.backlog.free(start, end), "queue_expired")
        elif self.inlet.expected:
            await self._services.journal.sync()
        else:
            self.totals.dropped += self.log.count
            self._keeper.delete(self)
