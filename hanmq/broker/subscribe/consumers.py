"""One subscription, as its queue and its outbox see it."""

from collections.abc import Callable, Sequence
from itertools import chain, islice, starmap
from typing import Protocol

from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.subscribers import UNLIMITED
from hanmq.broker.streams.stream import Stream
from hanmq.core.access import Grant
from hanmq.core.delivery.credit import Credit, Holding
from hanmq.core.delivery.followers import Follower
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Delivery
from hanmq.protocol.reading import Keys

_IDS_SHOWN = 5


class Sink(Protocol):
    """Where a channel's deliveries go."""

    name: str
    address: str
    protocol: str

    @property
    def writable(self) -> bool: ...

    def deliver(self, consumer: Consumer, delivery: Delivery, *, shared: bool) -> int:
        """Returns how many bytes that took. `shared` says that other listeners may get the same."""

    def flush(self) -> None: ...

    def passed(self, consumer: Consumer, gap: Refused | None) -> None:
        """A listener's position has moved on with no delivery: over a gap, or over what is not for it."""

    def cancelled(self, consumer: Consumer, error: Refused) -> None:
        """The broker has ended a subscription."""

    def dismiss(self, error: Refused, queue: str | None = None) -> None:
        """Close the connection, saying why."""


class Owner(Protocol):
    """What a subscription needs of its outbox."""

    sink: Sink
    grant: Callable[[], Grant]
    credit: Credit

    def wake(self, consumer: Consumer) -> None: ...

    def remove(self, consumer: Consumer) -> None: ...


class Consumer:
    """If it does not ack, it is a listener."""

    __slots__ = (
        "_outbox", "acks", "acks_itself", "allowance", "at_limit", "cursor", "holding", "label", "limit", "queue",
    )  # fmt: skip

    def __init__(self, outbox: Owner, queue: Queue, label: str, *, acks: bool) -> None:
        self._outbox, self.queue, self.label, self.acks = outbox, queue, label, acks
        self.cursor = queue.cursor(acks=acks)
        self.holding = queue.holds_nothing if isinstance(queue, Stream) else Holding(queue.backlog, queue.suspects)
        self.allowance = UNLIMITED
        self.limit = 0
        """The most that it may hold, within its channel's prefetch; 0 for no limit of its own."""
        self.at_limit = False
        self.acks_itself = False
        """What it is sent is acked at once."""

    @property
    def position(self) -> int:
        """For a listener to resume from: it has missed nothing as long as no higher id leaves the queue unseen."""
        return self.queue.log.gone

    @property
    def client(self) -> str:
        sink = self._outbox.sink
        return f"{sink.name!r} at {sink.address}" if sink.name else f"The client at {sink.address}"

    @property
    def timed_out(self) -> bool:
        return self.acks and self._outbox.credit.timed_out

    def held_for(self, tick: float) -> float:
        credit = self._outbox.credit
        return tick - credit.oldest_since if credit.oldest and credit.oldest[0] is self.holding else 0

    def describe(self, tick: float) -> dict[str, object]:
        sink, holding = self._outbox.sink, self.holding
        positions = islice(chain.from_iterable(starmap(range, holding.held)), _IDS_SHOWN)
        held = {
            "unacked": holding.count,
            "ids": [*map(holding.id_at, positions)],
            "held_for": round(self.held_for(tick), 3),
        }
        return {"name": sink.name, "address": sink.address, "protocol": sink.protocol, "ack": self.acks, **held}

    def is_shared(self, delivery: Delivery) -> bool:
        """Whether other listeners are likely to be sent the same."""
        return len(self.queue.backlog.listeners) > 1 and not (delivery.ids or delivery.attempts)

    def attach(self) -> None:
        self.queue.attach(self)

    def detach(self) -> None:
        self.queue.detach(self)

    def wake(self, allowance: int) -> None:
        self.allowance = allowance
        self._outbox.wake(self)

    def cancel(self, error: Refused) -> None:
        self._outbox.remove(self)
        self._outbox.sink.cancelled(self, error)

    def dismiss(self, error: Refused) -> None:
        self._outbox.remove(self)
        self._outbox.sink.dismiss(error, self.queue.name)

    def check_reading(self, bindings: Sequence[Binding]) -> None:
        try:
            self._check(self._outbox.grant(), bindings)
        except Refused as error:
            self.cancel(error)

    def _check(self, grant: Grant, bindings: Sequence[Binding]) -> None:
        grant.check_reading(self.queue.name, bindings)


class StreamListener(Consumer):
    __slots__ = ("follower", "round", "stream")

    def __init__(self, outbox: Owner, stream: Stream, label: str, keys: Keys, first: int, *, progress: bool) -> None:
        super().__init__(outbox, stream, label, acks=False)
        self.stream, self.follower = stream, Follower(self, keys, first)
        self.round = stream.round if progress else None
        """The stream's, when the listener was last told its position; None if it has not asked for that."""

    @property
    def position(self) -> int:
        return self.stream.position_of(self.follower)

    def is_shared(self, delivery: Delivery) -> bool:
        return self.stream.has_company(self.follower)

    def attach(self) -> None:
        self.stream.follow(self.follower)
        super().attach()

    def detach(self) -> None:
        self.stream.unfollow(self.follower)
        super().detach()

    def notify(self) -> None:
        self._outbox.wake(self)

    def may_use(self, exchange: str) -> bool:
        return self._outbox.grant().may_use(exchange)

    def tell_progress(self) -> None:
        if self.round is not None and self.round != self.stream.round:
            self.round = self.stream.round
            self._outbox.sink.passed(self, None)

    def _check(self, grant: Grant, bindings: Sequence[Binding]) -> None:
        grant.check_keys(self.stream.name, self.follower.keys)
