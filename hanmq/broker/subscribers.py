"""One queue's subscribers: whom to wake when messages are ready, and who has fallen behind."""

import time
from itertools import islice
from math import inf
from typing import TYPE_CHECKING

from hanmq.core.ranges import NO_ID, Ranges
from hanmq.core.settings import DEAD_LETTER
from hanmq.log import log
from hanmq.protocol.errors import Refused

if TYPE_CHECKING:
    from hanmq.broker.outbox import Outbox
    from hanmq.broker.queue import Queue

SLOW_FOR = 5.0
_LAG_CHECK_PERIOD = 0.5


class Subscription:
    def __init__(self, queue: "Queue", outbox: "Outbox", *, ack: bool, bare: bool) -> None:
        self.queue, self.outbox, self.ack, self.bare = queue, outbox, ack, bare
        self.cursor = queue.state.ready if ack else queue.state.listen()
        self.held = Ranges()
        self.retried_at: dict[int, float] = {}
        """When each held message that had failed before was sent again."""
        self.allowance = NO_ID
        """How many more it may take before it must let other consumers have a turn."""
        self.trusted = False
        """It asked not to be held to a portion of suspect messages."""
        self.behind_since = inf


class Subscribers:
    """A subscription is either in its outbox's rounds, or waiting here to be offered more."""

    __slots__ = (
        "_next_lag_check",
        "_queue",
        "_waiting_consumers",
        "_waiting_listeners",
        "_warn_after",
        "all",
        "alone_since",
        "coming",
    )

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self.all: dict[Subscription, None] = {}
        self._waiting_consumers: dict[Subscription, None] = {}
        self._waiting_listeners: dict[Subscription, None] = {}
        self.alone_since = time.monotonic()
        self.coming = 0
        """Subscribes that wait for the store. The queue must not expire under them."""
        self._next_lag_check = self._warn_after = 0.0

    def __len__(self) -> int:
        return len(self.all)

    def add(self, subscription: Subscription) -> None:
        self.all[subscription] = None
        self.wait(subscription)
        self._queue.poke()
        if not subscription.ack and self._queue.settings.require_ack:
            self._warn_if_only_listeners()

    def _warn_if_only_listeners(self) -> None:
        name, now = self._queue.name, time.monotonic()
        if now >= self._warn_after and name != DEAD_LETTER and not any(other.ack for other in self.all):
            self._warn_after = now + 60
            mend = 'Subscribe with "ack": true, or set require_ack = false on the queue.'
            log.warning("listener_without_consumer", queue=name, effect="its messages stay until acked", hint=mend)

    def remove(self, subscription: Subscription) -> None:
        for group in (self.all, self._waiting_consumers, self._waiting_listeners):
            group.pop(subscription, None)
        if not subscription.ack:
            self._queue.state.listeners.remove(subscription.cursor)
            self._queue.state.sweep()
        self.alone_since = time.monotonic()
        self._queue.poke()

    def wait(self, subscription: Subscription) -> None:
        (self._waiting_consumers if subscription.ack else self._waiting_listeners)[subscription] = None

    def offer(self) -> None:
        if self._waiting_listeners:
            for listener in [waiting for waiting in self._waiting_listeners if waiting.cursor]:
                del self._waiting_listeners[listener]
                listener.outbox.wake(listener)
        self.offer_to_consumers()

    def offer_to_consumers(self) -> None:
        """Share what is ready evenly among those who wait, longest waiting first."""
        waiting, ready = self._waiting_consumers, self._queue.state.ready
        if waiting and self._queue.available(ready, time.time()):
            count = len(ready) if len(waiting) > 1 else NO_ID
            woken = list(islice(waiting, min(count, len(waiting))))
            for consumer in woken:
                del waiting[consumer]
                consumer.allowance = -(-count // len(woken))
                consumer.outbox.wake(consumer)
            if waiting:
                # Those woken may have no credit or no room, so see afterwards what is left.
                self._queue.broker.turn.soon(self.offer_to_consumers)

    def expect(self, count: int) -> None:
        self.coming += count
        self.alone_since = time.monotonic()
        self._queue.poke()

    def reconfigured(self) -> None:
        self.alone_since = time.monotonic()
        for subscription in self.all:
            self._waiting_consumers.pop(subscription, None)
            self._waiting_listeners.pop(subscription, None)
            subscription.outbox.wake(subscription)

    def revoke(self, start: int, end: int) -> None:
        """Take messages that are about to vanish away from whoever holds them."""
        for subscription in self.all:
            for span in subscription.outbox.release(subscription, [(start, end)]):
                self._queue.state.ack(*span)

    def take_back(self, start: int, end: int) -> None:
        for subscription in self.all:
            for span in subscription.outbox.release(subscription, [(start, end)]):
                self._queue.state.give_back(*span, time.time())

    def close_slow_listeners(self, now: float) -> float:
        """Close listeners that have stayed far behind another subscriber. Returns when to look again."""
        state = self._queue.state
        if not state.listeners or len(self.all) < 2 or state.backlog.count < (limit := self._lag_limit()):
            return inf
        if now >= self._next_lag_check:
            # A gap in the checks means that the backlog was small meanwhile, so nobody was behind.
            fresh = now > self._next_lag_check + 2 * _LAG_CHECK_PERIOD
            self._next_lag_check = now + _LAG_CHECK_PERIOD
            unsent = {subscription: len(subscription.cursor) for subscription in self.all}
            least = min(unsent.values())
            for subscription, count in unsent.items():
                if subscription.ack or count - least < limit:
                    subscription.behind_since = inf
                elif fresh or subscription.behind_since == inf:
                    subscription.behind_since = now
                elif now - subscription.behind_since >= SLOW_FOR:
                    self._close(subscription, f"stayed {count - least} messages behind another subscriber (max_lag)")
        return self._next_lag_check

    def close_stalled_listeners(self, weight: float) -> bool:
        """Close the listeners that are this much, or the usual limit, behind the newest message."""
        limit = min(self._lag_limit(), max(1, weight / self._queue.state.backlog.mean_weight))
        stalled = [subscription for subscription in self.all if len(subscription.cursor) >= limit]
        for subscription in stalled:
            self._close(subscription, "read nothing while publishers waited for room")
        return bool(stalled)

    def _lag_limit(self) -> float:
        """How many messages behind is too far."""
        queue = self._queue
        settings, backlog = queue.settings, queue.state.backlog
        weight = min(queue.broker.config.max_lag, inf if queue.durable else queue.broker.memory.limit / 2)
        by_size = (settings.max_bytes or inf) / 2 * backlog.count / backlog.size if backlog.size else inf
        return max(1, min(weight / backlog.mean_weight, by_size, (settings.max_messages or inf) / 2))

    def _close(self, subscription: Subscription, fault: str) -> None:
        error = Refused("slow_consumer", f"This listener of the queue {self._queue.name!r} {fault}.")
        subscription.outbox.session.dismiss(error, self._queue.name)
