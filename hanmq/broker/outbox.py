"""One connection's outbox: which queue sends next, and what the connection holds unacked.

The outbox is credit plus the socket's buffer, not a copy of any message. It is filled at most once
in a turn of the event loop, in rounds by transfer size.
"""

import time
from collections import deque
from typing import TYPE_CHECKING

from hanmq.broker.scheduling import Alarm
from hanmq.broker.subscribers import Subscription
from hanmq.core.rounds import Rounds
from hanmq.log import log
from hanmq.protocol.batch import OVERHEAD, Span, count_of
from hanmq.protocol.messages import Nack

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue
    from hanmq.broker.session import Session

FILL_BYTES = 512 * 1024
_HORIZON_BYTES = 4 * 2**20
DEFAULT_PREFETCH = 100


class Outbox:
    def __init__(self, session: "Session") -> None:
        self.session, self._peer, self._turn = session, session.peer, session.broker.turn
        self.subscriptions: dict[str, Subscription] = {}
        self.prefetch = DEFAULT_PREFETCH
        self.batch = False
        self.held = 0
        # Listeners need no credit, so they have rounds of their own.
        self._acking: Rounds[Subscription] = Rounds()
        self._listening: Rounds[Subscription] = Rounds()
        self._wary: set[Subscription] = set()
        self._bytes_left = 0
        self._typical_weight = OVERHEAD
        self._sent: deque[tuple[Subscription, int, int, float]] = deque()
        self._oldest: tuple[Subscription, int] | None = None
        self._oldest_since = 0.0
        self._timed_out = False
        self._alarm = Alarm(self._check_ack_timeout)

    @property
    def oldest_age(self) -> float | None:
        return time.monotonic() - self._sent[0][3] if self._sent else None

    def subscribe(self, queue: "Queue", *, ack: bool, bare: bool, insists: bool) -> None:
        present = self.subscriptions.get(queue.name)
        if present and present.ack == ack:
            present.bare = bare
            present.trusted = present.trusted or (insists and present in self._wary)
            return
        if present:
            self.unsubscribe(queue.name)
        queue.absorb()
        self.subscriptions[queue.name] = subscription = Subscription(queue, self, ack=ack, bare=bare)
        queue.subscribers.add(subscription)

    def unsubscribe(self, name: str) -> None:
        if subscription := self.subscriptions.pop(name, None):
            self._give_back(subscription)
            self._rounds_of(subscription).leave(subscription)
            self._wary.discard(subscription)
            subscription.queue.subscribers.remove(subscription)

    def close(self, *, clean: bool) -> None:
        held = self.held
        for name, subscription in list(self.subscriptions.items()):
            if not clean and subscription.held:
                subscription.queue.state.suspect(subscription.held, among=held)
                # Only a message that was held alone can be blamed.
                if held == 1:
                    self._fail(subscription, list(subscription.held), "The consumer's connection was lost.", delay=0)
            self.unsubscribe(name)
        self._alarm.cancel()

    def resume(self) -> None:
        """The consumer has shown signs of life, or its socket has room again."""
        self._timed_out = False
        self.fill_soon()

    def fill_soon(self) -> None:
        if self._acking.round_size or self._listening.round_size:
            self._turn.soon(self._fill)

    def wake(self, subscription: Subscription) -> None:
        queue = subscription.queue
        self._rounds_of(subscription).join(subscription, queue.settings.transfer_size)
        self._typical_weight = max(self._typical_weight, queue.state.backlog.mean_weight)
        self._turn.soon(self._fill)

    # Settling.

    def ack(self, name: str, spans: list[Span]) -> None:
        if subscription := self.subscriptions.get(name):
            queue = subscription.queue
            for start, end in self.release(subscription, spans):
                queue.state.ack(start, end)
                queue.totals.acked += end - start
            queue.state.sweep()
        self.resume()

    def nack(self, nack: Nack) -> None:
        if subscription := self.subscriptions.get(nack.queue):
            self._fail(subscription, nack.spans, nack.error, requeue=nack.requeue, delay=nack.delay)
        self.resume()

    def release(self, subscription: Subscription, spans: list[Span]) -> list[Span]:
        """Stop holding these messages, and return those that were held."""
        released = [part for span in spans for part in subscription.held.remove(*span)]
        if released:
            self.held -= count_of(released)
            for span in released if subscription.retried_at else ():
                for id_ in range(*span):
                    subscription.retried_at.pop(id_, None)
            self._watch_oldest()
            self.fill_soon()
        return released

    def _fail(
        self, subscription: Subscription, spans: list[Span], error: str, *, requeue: bool = True, delay: float | None
    ) -> None:
        queue, now = subscription.queue, time.time()
        for start, end in self.release(subscription, spans):
            queue.state.fail(start, end, now, error, requeue=requeue, delay=delay)
            queue.totals.failed += end - start
            queue.last_error = error or queue.last_error
            queue.poke()

    def _give_back(self, subscription: Subscription) -> None:
        for span in self.release(subscription, list(subscription.held)):
            subscription.queue.state.give_back(*span, time.time())
            subscription.queue.poke()

    def _watch_oldest(self) -> None:
        """The ack timeout runs for the oldest message held, from when it became the oldest."""
        sent = self._sent
        if len(sent) > 2 * self.held + 64:
            self._sent = sent = deque(run for run in sent if run[0].held.overlaps(run[1], run[2]))
        while sent:
            subscription, start, end, at = sent[0]
            if (id_ := subscription.held.span_from(start)[0]) < end:
                if subscription.retried_at.get(id_, at) != at:
                    sent[0] = (subscription, id_ + 1, end, at)  # it has come again, behind the rest
                    continue
                if self._oldest != (subscription, id_):
                    self._oldest, self._oldest_since = (subscription, id_), time.monotonic()
                    self._alarm.set(self._oldest_since + subscription.queue.settings.ack_timeout)
                return
            sent.popleft()
        self._oldest = None

    def _check_ack_timeout(self) -> None:
        if self._oldest is None:
            return
        subscription, id_ = self._oldest
        timeout = subscription.queue.settings.ack_timeout
        if time.monotonic() < self._oldest_since + timeout:
            self._alarm.set(self._oldest_since + timeout)
            return
        log.warning("ack_timeout", queue=subscription.queue.name, id=id_, client=self._peer.name)
        self._timed_out = True
        self._fail(subscription, [(id_, id_ + 1)], f"Not acked within {timeout:g} s (ack_timeout).", delay=0)
        for other in self.subscriptions.values():
            self._give_back(other)

    # Sending.

    def _rounds_of(self, subscription: Subscription) -> Rounds[Subscription]:
        return self._acking if subscription.ack else self._listening

    def _credit(self) -> int:
        if self._timed_out:
            return 0
        if self._wary:
            return min(self.prefetch, *(wary.queue.state.portion for wary in self._wary)) - self.held
        return self.prefetch - self.held

    def _fill(self) -> None:
        if self._wary:
            self._wary = set(filter(_meets_suspects, self._wary))
        if self.prefetch and self._peer.writable:
            both = self._acking.round_size + self._listening.round_size
            if self._listening.round_size:
                self._deal(self._listening, both, FILL_BYTES)
            if self._acking.round_size:
                self._deal(self._acking, both, self._credit())
            self._peer.flush()
            if self._listening.round_size or (self._acking.round_size and self._credit() > 0):
                self._turn.soon(self._fill)

    def _deal(self, rounds: Rounds[Subscription], out_of: int, credit: int) -> None:
        self._bytes_left = FILL_BYTES * rounds.round_size // out_of
        room = min(credit, max(1, self._bytes_left // self._typical_weight))
        horizon = _HORIZON_BYTES // self._typical_weight
        rounds.deal(room, self._send, min(horizon, self.prefetch) if rounds is self._acking else horizon)

    def _send(self, subscription: Subscription, most: int) -> int:
        """Send up to `most` messages from one queue, and return how many."""
        queue, now, tick, sent = subscription.queue, time.time(), time.monotonic(), 0
        while sent < most:
            piece = queue.available(subscription.cursor, now) if subscription.allowance else None
            if piece is None:
                queue.subscribers.wait(subscription)
                break
            segment, start, end = piece
            end = min(end, start + most - sent, start + subscription.allowance)
            if subscription.ack and (queue.state.suspects or self._wary):
                end = self._isolate(subscription, start, end)
            if end <= start or self._bytes_left < 0:
                self._rounds_of(subscription).halt()
                break
            delivery = queue.take(subscription.cursor, segment, start, end)
            count = len(delivery.batch.keys)
            shared = not subscription.ack and len(queue.state.listeners) > 1
            size = self._peer.deliver(delivery, bare=subscription.bare, batch=self.batch, shared=shared)
            self._bytes_left -= size
            self._typical_weight = max(size // count, self._typical_weight // 2, OVERHEAD)
            sent += count
            if subscription.ack:
                if delivery.attempts:
                    subscription.retried_at.update(dict.fromkeys(range(start, start + count), tick))
                self._hold(subscription, start, start + count, tick)
        if not subscription.ack:
            self._turn.soon(queue.state.sweep)
        elif subscription.cursor and (len(queue.subscribers) > 1 or not subscription.allowance):
            self._turn.soon(queue.subscribers.offer_to_consumers)
        return sent

    def _hold(self, subscription: Subscription, start: int, end: int, now: float) -> None:
        subscription.held.add(start, end)
        subscription.allowance -= end - start
        self.held += end - start
        self._sent.append((subscription, start, end, now))
        if self._oldest is None:
            self._watch_oldest()

    def _isolate(self, subscription: Subscription, start: int, end: int) -> int:
        """Shorten a run so that suspects go out in small portions, and a poisonous one ends up alone."""
        if not subscription.trusted:
            suspect = subscription.queue.state.suspects.span_from(start)[0]
            if suspect == start:
                self._wary.add(subscription)
            else:
                end = min(end, suspect)
        return min(end, start + self._credit())


def _meets_suspects(subscription: Subscription) -> bool:
    suspects = subscription.queue.state.suspects
    return not subscription.trusted and (
        subscription.cursor.first in suspects or any(suspects.overlaps(*span) for span in subscription.held)
    )
