"""One channel's outbox: its consumers, which of them sends next, and their acks.

The outbox is credit plus the socket's buffer, not a copy of any message. It is filled at most once
in a turn of the event loop, in rounds by transfer size.
"""

from collections.abc import Callable, Sequence

from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.queues.subscribers import UNLIMITED
from hanmq.broker.runtime import SEND, Alarm, in_steps
from hanmq.broker.subscribe.consumers import Consumer, Sink, StreamListener
from hanmq.core.access import Grant
from hanmq.core.delivery.credit import Credit
from hanmq.core.delivery.retries import Nack, joined_attempts, joined_repeats
from hanmq.core.log.segment import Segment
from hanmq.core.rounds import Rounds
from hanmq.log import log
from hanmq.protocol.batch import OVERHEAD, Span, join
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Delivery

FILL_BYTES = 512 * 1024
_HORIZON_BYTES = 4 * 2**20
_SMALL_WEIGHT = 16384
"""Segments lighter than this share a delivery."""
_SMALL_AT_ONCE = 64
_CLOSED_AT_ONCE = 256


class Outbox:
    def __init__(self, services: Services, sink: Sink, grant: Callable[[], Grant]) -> None:
        self.sink, self.grant, self._runtime, self._memory = sink, grant, services.runtime, services.memory
        self.consumers: dict[Consumer, int] = {}
        """With how many keys or labels each is counted."""
        self._fetchers: dict[Queue, Consumer] = {}
        self.closed = False
        self._listened = services.listened
        self.credit = Credit()
        # Listeners need no credit, so they have rounds of their own.
        self._acking: Rounds[Consumer] = Rounds()
        self._listening: Rounds[Consumer] = Rounds()
        self._bytes_left = 0
        self._typical_weight = OVERHEAD
        self._alarm = Alarm(self._runtime, self._check_ack_timeout)

    def add(self, consumer: Consumer, counted: int) -> None:
        self._listened.add(counted)
        self.consumers[consumer] = counted
        consumer.attach()

    def retire(self, consumer: Consumer) -> None:
        """It is sent no more, and is removed once it holds nothing."""
        if not consumer.holding.count:
            self.remove(consumer)
        elif consumer in self.consumers:
            self._acking.leave(consumer)
            consumer.at_limit = False
            consumer.queue.retire(consumer)

    def set_limit(self, consumer: Consumer, limit: int) -> None:
        consumer.limit = limit
        self._wake_if_at_limit(consumer)

    def fetch(self, queue: Queue, *, acks_itself: bool) -> tuple[Consumer, Delivery] | None:
        """One message, whatever the credit, and the retired consumer that holds it."""
        if not (piece := queue.outlet.available(queue.backlog.ready)):
            return None
        consumer = self._fetchers.get(queue) if not acks_itself else None
        consumer = consumer or Consumer(self, queue, "", acks=True)
        consumer.acks_itself = acks_itself
        delivery = self._take(consumer, *piece)
        if not (acks_itself or queue in self._fetchers):
            self._fetchers[queue], self.consumers[consumer] = consumer, 0
            queue.retire(consumer)
        self._alarm.set(self.credit.deadline)
        queue.changed()
        return consumer, delivery

    def remove(self, consumer: Consumer) -> None:
        if consumer in self.consumers:
            self._listened.add(-self.consumers.pop(consumer))
            self._give_back(consumer, list(consumer.holding.held))
            self._rounds_of(consumer).leave(consumer)
            self.credit.forget(consumer.holding)
            if self._fetchers.get(consumer.queue) is consumer:
                del self._fetchers[consumer.queue]
            consumer.detach()

    def close(self, *, clean: bool) -> None:
        held, consumers = self.credit.held, list(self.consumers)
        self.closed = True
        self.credit.set_prefetch(0)
        self._alarm.cancel()
        for consumer in [consumer for consumer in consumers if consumer.holding.held] if held and not clean else ():
            consumer.queue.suspects.add(consumer.holding.held, among=held)
            # Only a message that was held alone can be blamed.
            if held == 1:
                self._fail(consumer, list(consumer.holding.held), Nack("The consumer's connection was lost.", 0))
        for consumer in consumers[:_CLOSED_AT_ONCE]:
            self.remove(consumer)
        if self.consumers:
            self._runtime.spawn(self._remove_the_rest())

    async def _remove_the_rest(self) -> None:
        async for consumers in in_steps(list(self.consumers)):
            for consumer in consumers:
                self.remove(consumer)

    def resume(self) -> None:
        """The client has shown a sign of life."""
        self.credit.set_timed_out(False)
        self.fill_soon()

    def fill_soon(self) -> None:
        if self._acking.round_size or self._listening.round_size:
            self._runtime.soon(SEND, self._fill)

    def wake(self, consumer: Consumer) -> None:
        queue = consumer.queue
        (self._acking if consumer.acks else self._listening).join(consumer, queue.settings.transfer_size)
        self._typical_weight = max(self._typical_weight, queue.log.mean_weight)
        self._runtime.soon(SEND, self._fill)

    # Settling.

    def ack(self, consumer: Consumer, ids: Sequence[Span]) -> None:
        if spans := self._end_jobs(consumer, ids):
            consumer.queue.ack(spans)
            self._remove_if_done(consumer)

    def nack(self, consumer: Consumer, ids: Sequence[Span], nack: Nack) -> None:
        if spans := self._end_jobs(consumer, ids):
            consumer.queue.fail(spans, nack)
            self._remove_if_done(consumer)

    def give_back(self, consumer: Consumer, ids: Sequence[Span]) -> None:
        self._give_back(consumer, consumer.holding.positions_of(ids))
        self._remove_if_done(consumer)

    def _end_jobs(self, consumer: Consumer, ids: Sequence[Span]) -> list[Span]:
        """A job is timed from when it became the oldest that the channel holds."""
        oldest, since = self.credit.oldest, self.credit.oldest_since
        spans = self._release(consumer, consumer.holding.positions_of(ids))
        if self.credit.oldest is not oldest:
            consumer.queue.note_job(self._runtime.tick() - since)
        return spans

    def _remove_if_done(self, consumer: Consumer) -> None:
        if consumer in consumer.queue.subscribers.retired and not consumer.holding.count:
            self.remove(consumer)

    def _wake_if_at_limit(self, consumer: Consumer) -> None:
        if consumer.at_limit:
            consumer.at_limit = False
            consumer.wake(UNLIMITED)

    def _release(self, consumer: Consumer, spans: Sequence[Span]) -> list[Span]:
        if released := self.credit.release(consumer.holding, spans, self._runtime.tick()):
            self._alarm.set(self.credit.deadline)
            self._wake_if_at_limit(consumer)
            self.fill_soon()
        return released

    def _fail(self, consumer: Consumer, spans: Sequence[Span], nack: Nack) -> None:
        if spans := self._release(consumer, spans):
            consumer.queue.fail(spans, nack)

    def _give_back(self, consumer: Consumer, spans: Sequence[Span]) -> None:
        queue = consumer.queue
        if spans and queue.terms and queue.terms.counts_returns and not queue.deleted:
            self._fail(consumer, spans, Nack("It came back unacked.", 0))
        elif spans:
            queue.give_back(self._release(consumer, spans))

    def _check_ack_timeout(self) -> None:
        if self.credit.oldest is None or self._runtime.tick() < self.credit.deadline:
            self._alarm.set(self.credit.deadline)
            return
        holding, position = self.credit.oldest
        consumer = next(consumer for consumer in self.consumers if consumer.holding is holding)
        log.warning("ack_timeout", queue=consumer.queue.name, id=holding.id_at(position), client=self.sink.name)
        self.credit.set_timed_out(True)
        error = f"Not acked within {consumer.queue.settings.ack_timeout:g} s (ack_timeout)."
        self._fail(consumer, [(position, position + 1)], Nack(error, 0))
        for other in self.consumers:
            self._give_back(other, list(other.holding.held))

    # Sending.

    def _rounds_of(self, consumer: Consumer) -> Rounds[Consumer]:
        return self._acking if consumer.acks else self._listening

    def _room(self) -> int:
        # Each segment that is held keeps its entry in memory.
        return 0 if self.credit.held and self._memory.pinned > self._memory.limit else self.credit.room

    def _fill(self) -> None:
        credit, acking, listening = self.credit, self._acking, self._listening
        credit.review_isolation()
        if credit.prefetch and self.sink.writable:
            both = acking.round_size + listening.round_size
            if listening.round_size:
                self._deal(listening, both, FILL_BYTES)
            if acking.round_size:
                self._deal(acking, both, self._room())
                self._alarm.set(credit.deadline)
            self.sink.flush()
            if listening.round_size or (acking.round_size and self._room() > 0):
                self._runtime.soon(SEND, self._fill)

    def _deal(self, rounds: Rounds[Consumer], out_of: int, credit: int) -> None:
        self._bytes_left = FILL_BYTES * rounds.round_size // out_of
        room = min(credit, max(1, self._bytes_left // self._typical_weight))
        horizon = _HORIZON_BYTES // self._typical_weight
        rounds.deal(room, self._send, min(horizon, self.credit.prefetch) if rounds is self._acking else horizon)

    def _send(self, consumer: Consumer, most: int) -> int:
        """Send up to `most` messages from one queue, and return how many."""
        if type(consumer) is StreamListener:
            return self._send_from_stream(consumer, most)
        queue, cursor, acks, sent = consumer.queue, consumer.cursor, consumer.acks, 0
        small: list[Delivery] = []
        if limited := consumer.limit and consumer.limit - consumer.holding.count < most:
            most = consumer.limit - consumer.holding.count
        while sent < most:
            if not (
                piece := consumer.allowance and queue.outlet.available(cursor, min(most - sent, consumer.allowance))
            ):
                queue.subscribers.wait(consumer)
                break
            segment, start, end = piece
            if acks:
                end = self.credit.isolate(consumer.holding, start, end)
            if end <= start or self._bytes_left < 0:
                self._rounds_of(consumer).halt()
                break
            delivery = self._take(consumer, segment, start, end)
            sent += len(delivery.batch.keys)
            if segment.weight >= _SMALL_WEIGHT or queue.preparer:
                self._deliver(consumer, small)
                self._deliver(consumer, [delivery])
            else:
                small.append(delivery)
                if len(small) >= _SMALL_AT_ONCE:
                    self._deliver(consumer, small)
        self._deliver(consumer, small)
        consumer.at_limit = bool(limited) and sent >= most
        # Other consumers may want what this one has left, and what a listener has passed may be let go.
        if not acks:
            queue.passed_on()
        elif (sent or limited or not consumer.allowance) and (queue.preparer or queue.backlog.waiting):
            queue.changed()
        return sent

    def _take(self, consumer: Consumer, segment: Segment, start: int, end: int) -> Delivery:
        delivery = consumer.queue.outlet.take(consumer.cursor, segment, start, end)
        if consumer.acks:
            consumer.allowance -= (count := len(delivery.batch.keys))
            span, again = (start, start + count), bool(delivery.attempts)
            self.credit.hold(consumer.holding, span, delivery.ids, again, self._runtime.tick())
            if consumer.acks_itself:
                consumer.queue.ack(self._release(consumer, [span]))
        return delivery

    def _send_from_stream(self, listener: StreamListener, most: int) -> int:
        stream, sent, weight = listener.stream, 0, 0
        parts: list[Delivery] = []
        while sent < most:
            if self._bytes_left < 0:
                self._listening.halt()
                break
            if (taken := stream.take_for(listener.follower, most - sent)) is None:
                break
            if isinstance(taken, Refused):
                self._deliver(listener, parts)
                self.sink.passed(listener, taken)
                continue
            parts.append(taken)
            sent, weight = sent + len(taken.batch.keys), weight + sum(map(len, taken.batch.bodies), OVERHEAD)
            if weight >= _SMALL_WEIGHT:
                weight = 0
                self._deliver(listener, parts)
        self._deliver(listener, parts)
        listener.tell_progress()
        return sent

    def _deliver(self, consumer: Consumer, parts: list[Delivery]) -> None:
        """Send some deliveries as one, and clear the list."""
        if not parts:
            return
        delivery = parts[0] if len(parts) == 1 else _joined(parts)
        delivery.subscription = consumer.label
        size = self.sink.deliver(consumer, delivery, shared=not consumer.acks and consumer.is_shared(delivery))
        self._bytes_left -= size
        self._typical_weight = max(size // len(delivery.batch.keys), self._typical_weight // 2, OVERHEAD)
        parts.clear()


def _joined(parts: list[Delivery]) -> Delivery:
    first, ids = parts[0], [id_ for part in parts for id_ in part.all_ids()]
    counting_up = not any(part.ids for part in parts) and ids[-1] - ids[0] == len(ids) - 1
    batch = join([part.batch for part in parts])
    listed = None if counting_up else ids
    return Delivery(first.queue, first.first, batch, joined_attempts(parts), listed, "", joined_repeats(parts))
