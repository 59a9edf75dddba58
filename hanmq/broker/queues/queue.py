"""A live queue: its backlog, its subscribers, and what its worker does for it.

Whatever changes a queue ends in `review`, which wakes the subscribers and sees what the worker must
do. The worker does all that waits, one thing at a time: reading ahead, preparing, upkeep, and the
steps of commands. Messages enter through the inlet, and subscribers take them through the outlet.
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
from hanmq.broker.queues.inlet import Inlet
from hanmq.broker.queues.limits import QueueLimits
from hanmq.broker.queues.outlet import Outlet
from hanmq.broker.queues.preparer import Preparer
from hanmq.broker.queues.services import Services
from hanmq.broker.queues.subscribers import UNLIMITED, Subscriber, Subscribers
from hanmq.broker.queues.upkeep import Fate, Upkeep
from hanmq.broker.queues.worker import Worker
from hanmq.broker.runtime import REVIEW, Alarm
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.delivery.credit import Suspects
from hanmq.core.delivery.cursor import Cursor
from hanmq.core.delivery.retries import Nack
from hanmq.core.log.segment import SEGMENT_WEIGHT, Arrival, Segment
from hanmq.core.log.tail import Tail
from hanmq.core.ranges import END
from hanmq.core.settings import QueueSettings
from hanmq.core.stats import Totals
from hanmq.log import log
from hanmq.protocol.batch import Span, count_of
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.terms import Terms


class Keeper(Protocol):
    """What a queue needs of the catalogue."""

    def fate_of(self, queue: Queue, letters: Arrival) -> Fate: ...

    def abandoned(self, queue: Queue) -> None:
        """Its last subscriber has left, and it was declared to go then."""

    def set_expiring(self, queue: Queue, expiring: bool) -> None:
        """While it is, nothing is routed to it."""

    def delete(self, queue: Queue) -> int: ...

    def removed(self, queue: Queue) -> None:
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
    limits_class: type[QueueLimits] = QueueLimits

    def __init__(
        self, services: Services, keeper: Keeper, name: str, number: int, settings: QueueSettings, counts: Counts,
        first_id: int, hook: Hook | None,
    ) -> None:  # fmt: skip
        self._services, self._runtime, self._keeper, self.name = services, services.runtime, keeper, name
        self.totals = Totals()
        self.last_error: str | None = None
        self.temporary = self.expiring = self.durable = False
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
        self.limits = self.limits_class(services, name, self.inlet, self.backlog, self.totals)
        self._wanted: dict[int, None] = {}
        self._news, self._longest_job = False, -inf
        self._alarm = Alarm(services.runtime, self.review)
        self.outlet = Outlet(services.runtime, name, self.backlog, self.totals, self.preparer, self._alarm, self._want)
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
        if self.durable != self.inlet.index.durable:
            self.inlet.index.set_durable(self.durable)
            if self.durable and self.inlet.dedup:
                self.inlet.dedup.store_all()
        self.outlet.configure()
        self._subscribers_changed()
        self.inlet.set_refusing(False)
        self.subscribers.expect(0)
        self.subscribers.wake_all()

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
        self.limits.withdraw_offer()
        self._services.room.freed()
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
        """Whether messages that are not available are about to be."""
        return bool(self._wanted or (self.preparer and self.backlog.waiting and not self.outlet.gated))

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
        backlog, subscribers, outlet = self.backlog, self.subscribers, self.outlet
        self._services.stirred[self] = None
        if self.inlet.closed:
            return
        if backlog.sent and (stopped_at := backlog.settle_sent()) is not None:
            self._want(stopped_at)
        if backlog.lingering:
            backlog.sweep()
        if self.limits.overflow:
            self._drop_overflow()
        if self._news:
            self._news = False
            subscribers.offer_to_listeners()
        if subscribers.offer_to_consumers(
            outlet.available, outlet.allowed(backlog.ready) if outlet.gated else UNLIMITED
        ):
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
        unheard = self.temporary and not self.subscribers
        self.limits.configure(amqp=self.terms is not None, unheard=unheard)
        self.inlet.set_heard(not unheard)
        self.changed()

    def _drop_overflow(self) -> None:
        if (stopped_at := self.limits.drop_overflow(as_letters=self.forwards)) is not None:
            self._want(stopped_at)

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
