"""One queue's subscribers: whom to wake when messages are ready, and who has fallen behind.

A subscriber is either in its outbox's rounds, or waiting here to be offered more.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from math import inf
from typing import Protocol

from hanmq.broker.queues.services import Services
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.delivery.cursor import Cursor
from hanmq.core.log.memory import ENTRY_COST
from hanmq.core.settings import DEAD_LETTER
from hanmq.log import log
from hanmq.protocol.batch import count_of
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused

SLOW_FOR = 5.0
UNLIMITED = 2**62
_LAG_CHECK_PERIOD = 0.5


class Subscriber(Protocol):
    acks: bool
    cursor: Cursor

    @property
    def client(self) -> str:
        """Its connection, for a person to find."""

    @property
    def timed_out(self) -> bool: ...

    def held_for(self, tick: float) -> float:
        """For how long a message of this queue has been the oldest that its channel holds."""

    def wake(self, allowance: int) -> None:
        """There are messages. It may take so many before it must let other consumers have a turn."""

    def cancel(self, error: Refused) -> None:
        """End this subscription, saying why."""

    def dismiss(self, error: Refused) -> None:
        """Close its connection, saying why."""

    def check_reading(self, bindings: Sequence[Binding]) -> None:
        """Cancel unless its grant covers these, which no admin gave."""


_NOBODY: frozenset[Subscriber] = frozenset()


class Subscribers:
    __slots__ = (
        "_all", "_backlog", "_behind_since", "_consumers", "_listeners", "_name", "_next_lag_check", "_services",
        "_standby", "_warn_after", "alone_since", "coming", "retired", "sole",
    )  # fmt: skip

    def __init__(self, services: Services, name: str, backlog: Backlog) -> None:
        self._services, self._name, self._backlog = services, name, backlog
        self._all: dict[Subscriber, None] = {}
        self._consumers: dict[Subscriber, None] = {}
        self._listeners: dict[Subscriber, None] = {}
        self._behind_since: dict[Subscriber, float] = {}
        self._standby: tuple[Subscriber, ...] = ()
        """Consumers that get nothing until those before them have left."""
        self.retired: frozenset[Subscriber] = _NOBODY
        """They are sent nothing more, but may hold messages."""
        self.sole: Subscriber | None = None
        """One that has the queue to itself."""
        self._next_lag_check = self._warn_after = 0.0
        self.alone_since = services.runtime.tick()
        self.coming = 0
        """Subscribes that are under way. The queue must not expire under them."""

    def __len__(self) -> int:
        return len(self._all)

    def __iter__(self) -> Iterator[Subscriber]:
        return iter(list(self._all))

    def add(self, subscriber: Subscriber, *, in_turn: bool) -> None:
        """With `in_turn`, only one consumer at a time is sent anything."""
        if in_turn and subscriber.acks and any(other.acks for other in self._all):
            self._standby += (subscriber,)
        else:
            self.wait(subscriber)
        self._all[subscriber] = None
        if not subscriber.acks and self._backlog.settings.require_ack:
            self._warn_if_only_listeners()

    def remove(self, subscriber: Subscriber) -> None:
        for group in (self._all, self._consumers, self._listeners, self._behind_since):
            group.pop(subscriber, None)
        if subscriber in self.retired:
            self.retired -= {subscriber}
            return
        if subscriber is self.sole:
            self.sole = None
        if subscriber in self._standby:
            self._standby = tuple([other for other in self._standby if other is not subscriber])
        elif self._standby and subscriber.acks:
            self.wait(self._standby[0])
            self._standby = self._standby[1:]
        self.expect(0)

    def retire(self, subscriber: Subscriber) -> None:
        if subscriber in self._all:
            self.remove(subscriber)
        self.retired |= {subscriber}

    def expect(self, count: int) -> None:
        self.coming += count
        self.alone_since = self._services.runtime.tick()

    def wait(self, subscriber: Subscriber) -> None:
        (self._consumers if subscriber.acks else self._listeners)[subscriber] = None

    def wake_all(self) -> None:
        self._consumers, self._listeners = {}, {}
        for subscriber in self._all.keys() - self._standby if self._standby else self._all:
            subscriber.wake(UNLIMITED)

    def offer_to_listeners(self) -> None:
        if self._listeners:
            listeners, self._listeners = self._listeners, {}
            for listener in listeners:
                listener.wake(UNLIMITED)

    def offer_to_consumers(self, available: Callable[[Cursor], object], most: int) -> bool:
        """Share what is ready evenly, longest waiting first. Returns whether some were woken and others not."""
        waiting = self._consumers
        if not (waiting and (count := min(most, self._backlog.waiting)) > 0):
            return False
        if len(waiting) == 1:
            waiting.popitem()[0].wake(UNLIMITED)
        if not (waiting and available(self._backlog.ready)):
            return False
        woken = list(islice(waiting, count))
        allowance = -(-count // len(woken))
        for consumer in woken:
            del waiting[consumer]
            consumer.wake(allowance)
        return bool(waiting)

    def close_slow_listeners(self, tick: float, *, durable: bool) -> float:
        """Close listeners for whom much has been kept for long. Returns when to look again."""
        if self._backlog.lingering < (limit := self._lag_limit(durable=durable)):
            self._behind_since.clear()
            return inf
        if tick >= self._next_lag_check:
            self._next_lag_check, since = tick + _LAG_CHECK_PERIOD, self._behind_since
            lags = {listener: lag for listener in self._all if (lag := self._kept_for(listener)) >= limit}
            self._behind_since = {listener: since.get(listener, tick) for listener in lags}
            for listener in [listener for listener in lags if tick - since.get(listener, tick) >= SLOW_FOR]:
                self._close(listener, f"stayed {lags[listener]} messages behind another subscriber (max_lag)")
        return self._next_lag_check

    def close_stalled_listeners(self, weight: float, *, temporary: bool) -> bool:
        """Close the listeners on whose account publishes wait, by this much or by the usual limit."""
        backlog = self._backlog
        if temporary:
            limit = min(self._lag_limit(durable=False), max(1, weight / backlog.log.mean_weight))
            lags = {one: sum(count_of(backlog.log.present.within(*span)) for span in one.cursor.unsent) for one in self}
        else:
            limit, lags = 1, {one: self._kept_for(one) for one in self}
        stalled = [listener for listener, lag in lags.items() if lag >= limit]
        for listener in stalled:
            self._close(listener, "read nothing while publishers waited for room")
        return bool(stalled)

    def _kept_for(self, subscriber: Subscriber) -> int:
        spans = () if subscriber.acks else subscriber.cursor.unsent
        return sum(count_of(self._backlog.settled.within(*span)) for span in spans)

    def _lag_limit(self, *, durable: bool) -> float:
        """How many messages behind is too far."""
        settings, held = self._backlog.settings, self._backlog.log
        weight = min(self._services.config.max_lag, inf if durable else self._services.memory.limit / 2)
        each = held.mean_weight + ENTRY_COST * held.segment_count / max(1, held.count)
        by_size = (settings.max_bytes or inf) / 2 * held.count / held.size if held.size else inf
        return max(1, min(weight / each, by_size, (settings.max_messages or inf) / 2))

    def _close(self, listener: Subscriber, fault: str) -> None:
        listener.dismiss(Refused("slow_consumer", f"This listener of the queue {self._name!r} {fault}."))

    def _warn_if_only_listeners(self) -> None:
        tick = self._services.runtime.tick()
        if tick >= self._warn_after and self._name != DEAD_LETTER and not any(other.acks for other in self._all):
            self._warn_after = tick + 60
            mend = 'Subscribe with "ack": true, or declare the queue with require_ack = false.'
            log.warning(
                "listener_without_consumer", queue=self._name, effect="its messages stay until acked", hint=mend
            )
