"""A live queue: its state, its `asyncio.Queue` of new segments, and the worker task that serves it.

The worker does all that takes time or must wait: reading ahead, preparing, moving dead letters.
Subscribers take what is ready through `take`, which never waits.
"""

import asyncio
import time
from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING

from hanmq.broker import dead_letters
from hanmq.broker.compaction import Compactor
from hanmq.broker.pager import Pager
from hanmq.broker.preparer import Preparer
from hanmq.broker.records import QueueDefinition
from hanmq.broker.scheduling import Alarm
from hanmq.broker.stats import Totals
from hanmq.broker.subscribers import Subscribers
from hanmq.core.backlog import Piece
from hanmq.core.queue_state import QueueState
from hanmq.core.ranges import Ranges
from hanmq.core.segment import Arrival, Segment, cut
from hanmq.core.settings import QueueSettings
from hanmq.protocol.batch import OVERHEAD
from hanmq.protocol.messages import Delivery

if TYPE_CHECKING:
    from hanmq.broker.broker import Broker

IDLE_TEMPORARY_BYTES = 2**20


class Queue:
    def __init__(
        self, broker: "Broker", name: str, definition: QueueDefinition, settings: QueueSettings, hook_name: str | None
    ) -> None:
        self.broker, self.name, self.definition, self.settings = broker, name, definition, settings
        self.state = QueueState(name, settings, self)
        self.totals = Totals()
        self.last_error: str | None = None
        self.temporary = self.deleted = self.expiring = False
        self.bury_after = 0.0
        """When doomed messages may next be moved; never while a move is under way."""
        self.durable = settings.durable and broker.store.durable
        self.refusing = False
        """It was full for as long as a publish may wait, and has had no room since."""
        self.next_id = broker.first_free_id
        self.expected = self.expected_size = self.expected_weight = 0
        """What waits for a commit before it can enter."""
        self.subscribers = Subscribers(self)
        self.pager, self._compactor = Pager(self), Compactor(self)
        self.hook_name = hook_name
        self.preparer = Preparer(self, broker.hooks[hook_name]) if hook_name else None
        self.alarm = Alarm(self.poke)
        self._inbox: asyncio.Queue[Segment | None] = asyncio.Queue()
        self._worker = broker.spawn(self._work())

    def configure(self, settings: QueueSettings) -> None:
        self.absorb()
        was_durable, state = self.durable, self.state
        self.settings = settings
        state.configure(settings)
        self.durable = settings.durable and self.broker.store.durable
        if self.durable and not was_durable:
            for segment, _, _ in state.backlog.pieces():
                self.changed(segment)
        if self.preparer:
            self.preparer.lane.transfer_size = settings.transfer_size
        self.subscribers.reconfigured()
        self.refusing = False
        self.poke()

    def stop(self) -> None:
        self._worker.cancel()
        self.alarm.cancel()
        self.broker.paging.discard(self)
        self.broker.preparing.discard(self)
        if self.preparer:
            self.broker.pool.cancel(self.preparer.lane)

    # Messages coming in.

    def expect(self, arrival: Arrival, sign: int) -> None:
        self.expected += sign * len(arrival.batch.keys)
        self.expected_size += sign * arrival.size
        self.expected_weight += sign * arrival.weight

    def cut(self, arrivals: list[Arrival], now: float, date: bytes) -> Iterator[Segment]:
        for segment in cut(arrivals, self.next_id, self.settings.ttl, now, date):
            self.next_id = segment.end
            yield segment
        self.broker.journal.reserve_ids(self.next_id)

    def accept(self, segment: Segment) -> None:
        """Take a segment that is as safe as it needs to be."""
        if self.deleted:
            segment.left = 0
            self.changed(segment)
            return
        if segment.record:
            self.broker.memory.make_room(segment.weight)
        self.broker.memory.keep(segment)
        self.totals.published += segment.left
        self._inbox.put_nowait(segment)

    def absorb(self) -> None:
        """Bring the state up to date with the inbox, for a caller that cannot wait for the worker."""
        if not self._inbox.empty():
            self._drain_inbox()
            self.poke()

    def poke(self) -> None:
        if self._inbox.empty():
            self._inbox.put_nowait(None)

    # Messages going out.

    def available(self, cursor: Ranges, now: float) -> Piece | None:
        """The messages at the front of a cursor, if they are in memory and prepared."""
        piece = self.state.head(cursor, now)
        if piece is None:
            return None
        segment, start, end = piece
        if segment.batch is None:
            self.pager.want(start)
            return None
        if segment.read_ahead:
            self.pager.want(segment.read_ahead)
            segment.read_ahead = 0
        if self.preparer:
            end = self.preparer.done_until(start, end)
        return (segment, start, end) if start < end else None

    def take(self, cursor: Ranges, segment: Segment, start: int, end: int) -> Delivery:
        """Hand out available messages. The delivery may hold fewer than were asked for."""
        delivery = dead_letters.delivery_of(self.name, segment, start, end)
        if self.preparer:
            delivery.batch = self.preparer.apply(start, delivery.batch)
            end = start + len(delivery.batch)
            delivery.attempts = delivery.attempts and delivery.attempts[: end - start]
            self.poke()
        self.state.hand_out(cursor, segment, start, end)
        self.totals.delivered += end - start
        return delivery

    def discard(self, start: int, end: int) -> None:
        """Remove messages, even those that a consumer holds."""
        self.subscribers.revoke(start, end)
        self.state.discard(start, end)
        self.poke()

    # What the state and the journal report.

    def departed(self, segment: Segment, start: int, end: int) -> None:
        self.refusing = False
        self.changed(segment)
        if segment.record:
            self._compactor.shrunk(segment)
        if not segment.left:
            self.broker.memory.release(segment)
            if not self.state.backlog.count:
                self.broker.paging.discard(self)
        if self.preparer:
            self.preparer.forget(start, end)
        self.broker.intake.room_freed()

    def changed(self, segment: Segment) -> None:
        if segment.record or self.durable:
            self.broker.journal.touch(self, segment)

    def saved(self, segment: Segment, record: int) -> None:
        """A segment from when the queue was in memory has been stored."""
        batch = segment.batch
        self.broker.memory.release(segment)
        segment.batch, segment.record = batch, record
        if batch:
            self.broker.memory.keep(segment)
        self.changed(segment)

    def rewritten(self, old: list[Segment], new: list[Segment]) -> None:
        self.state.backlog.replace(old, new)
        for segment in old:
            self.broker.memory.release(segment)
            self._compactor.shrunk(segment)
            segment.record = 0
        for segment in new:
            if segment.left:
                self.broker.memory.keep(segment)
            self.changed(segment)

    # The worker.

    async def _work(self) -> None:
        state = self.state
        while True:
            self._drain_inbox(await self._inbox.get())
            now, tick = time.time(), time.monotonic()
            state.run_timers(now)
            self._drop_overflow()
            if self.preparer:
                self.preparer.advance(now)
            state.sweep()
            self.subscribers.offer()
            deadline = min(self.subscribers.close_slow_listeners(tick), self._expire_if_unused(tick))
            if self.deleted:
                return
            if self.pager.wanted:
                await self.pager.read_wanted()
                self.subscribers.offer()
                self.poke()
            if state.doomed and tick >= self.bury_after:
                await dead_letters.bury(self)
            if self._compactor.next_split <= tick:
                await self._compactor.split_sparse(tick)
            next_check = min(
                self.preparer.next_check if self.preparer else inf, self.bury_after if state.doomed else inf
            )
            self.alarm.set(min(deadline, state.next_timer - now + tick, next_check, self._compactor.next_split))

    def _drain_inbox(self, segment: Segment | None = None) -> None:
        while True:
            if segment:
                self.state.add(segment, [(segment.first, segment.end)], segment.arrived)
                if segment.record:
                    self._compactor.arrived(segment)
                else:
                    self.changed(segment)
            if self._inbox.empty():
                return
            segment = self._inbox.get_nowait()

    def _drop_overflow(self) -> None:
        settings, backlog = self.settings, self.state.backlog
        count: float = settings.max_messages or inf
        size: float = settings.max_bytes or inf
        if self.temporary and not self.subscribers:
            kept = IDLE_TEMPORARY_BYTES if self.broker.memory.room > 0 else 0
            count, size = min(count, 8 * kept // OVERHEAD), min(size, kept)
        elif settings.overflow != "drop_oldest":
            return
        elif not self.durable and self.broker.memory.room < 0:
            count = min(count, max(1, backlog.count + self.broker.memory.room // backlog.mean_weight))
        if backlog.count > count or backlog.size > size:
            self.totals.dropped += self.state.drop_oldest(count, size)

    def _expire_if_unused(self, now: float) -> float:
        """Returns when to look again."""
        if self.settings.expires is None or self.subscribers or self.subscribers.coming:
            return inf
        deadline = self.subscribers.alone_since + self.settings.expires
        if now < deadline:
            return deadline
        self.broker.registry.expire(self)
        return inf if self.deleted else now + 0.1
