"""A producer's messages, from `send` until they are confirmed.

`add` may be called from any thread, and takes no lock: it only extends a list, which is atomic.
Everything else is for one caller at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import groupby, repeat
from math import inf
from typing import Any, NamedTuple, Self, TypedDict, cast

import msgspec

from hanmq.protocol.batch import BYTES, OVERHEAD, TEXT, Batch, Extras
from hanmq.protocol.content import decode_contents, decode_json, encode_content, encode_json
from hanmq.protocol.errors import HanMQError, Refused
from hanmq.protocol.messages import Publish, Ref
from hanmq_client.session.durations import Duration, wait_in_broker

FRAME_WEIGHT = 896 * 1024  # so that, with its keys, a frame fits in one of the broker's segments
WINDOW_WEIGHT = 8 * 2**20
_FIELDS = 4  # of each message in `pending`


class Waiter(msgspec.Struct, eq=False):
    """A caller that waits for one confirm."""

    result: int | HanMQError | None = None
    left: bool = False


class SendOptions(TypedDict, total=False):
    headers: dict[str, Any] | None
    date: Any
    exchange: str | None
    ttl: Duration | None
    delay: Duration | None


class Extra(NamedTuple):
    """What a message has beside its content and key."""

    shared: "tuple[str, Failures | bool]"
    """What the messages of a frame have in common: the exchange, and who learns of a failure.
    That is their own `Failures`, or True for a waiter each, or False for the next `flush`."""
    date: bytes
    headers: bytes
    ttl: float
    delay: float
    waiter: Waiter | None


PLAIN = Extra(("", False), b"", b"", inf, 0, None)


def extra_for(
    owner: "Waiter | Failures | None",
    /,
    *,
    headers: dict[str, Any] | None = None,
    date: Any = None,
    exchange: str | None = None,
    ttl: Duration | None = None,
    delay: Duration | None = None,
    **unknown: object,
) -> Extra:
    if unknown:
        raise TypeError(f"A send has no option {min(unknown)!r}. It has: {', '.join(SendOptions.__annotations__)}.")
    times = inf if ttl is None else wait_in_broker("ttl", ttl), 0 if delay is None else wait_in_broker("delay", delay)
    if exchange:
        str.encode(exchange)
    gathered = type(owner) is Failures
    shared = (exchange or "", owner if gathered else owner is not None)
    columns = b"" if date is None else encode_json(date), encode_json(headers) if headers else b""
    # This skips the constructor that NamedTuple writes in Python.
    return tuple.__new__(Extra, (shared, *columns, *times, None if gathered else owner))


class Flight(msgspec.Struct, eq=False):
    """One frame's messages. Either each has a caller waiting for it, or none has."""

    publish: Publish
    waiters: list[Waiter]
    failures: "Failures | None"
    sequence: int
    weight: int


class Outgoing:
    def __init__(self, default_key: str | None, refs: Iterator[int], wake: Callable[[], None]) -> None:
        self._default_key, self._refs, self.wake = default_key, refs, wake
        self._pending: list[Any] = []
        self.pending_weight = 0
        """A caller waits for room once this reaches `FRAME_WEIGHT`."""
        self._idle = True
        self._taken = 0
        self.flights: dict[Ref, Flight] = {}
        self._flying_weight = 0

    def add(self, content: object, key: str | None, extra: Extra) -> None:
        if type(content) is bytes:
            body, kind = content, BYTES
        elif type(content) is str:
            body, kind = content.encode(), TEXT
        else:
            body, kind = encode_content(content)
        if key is None:
            key = self._default_key
        if type(key) is not str or not key.isascii():
            key = self._checked(key, extra)
        self._pending += (key, body, kind, extra)
        self.pending_weight += len(body) + (OVERHEAD if extra is PLAIN else OVERHEAD + len(extra[2]))
        if self._idle:
            self._idle = False
            self.wake()

    def _checked(self, key: object, extra: Extra) -> str:
        """A key that cannot be sent must fail in its own call, and not with its whole frame."""
        if key is None and extra.shared[0]:
            return ""  # a named exchange may have no use for one
        if not isinstance(key, str):
            raise TypeError(f"Give the content and then a routing key, which is a str, not {type(key).__name__}.")
        return str.encode(key).decode()

    @property
    def added(self) -> int:
        return self._taken + len(self._pending) // _FIELDS

    def is_settled(self, count: int) -> bool:
        """Whether the first `count` messages ever added have all been answered."""
        return self._taken >= count and all(flight.sequence >= count for flight in self.flights.values())

    def launch(self, *, regardless: bool = False) -> list[Flight]:
        """Pack what is pending into flights, unless too much is unconfirmed already."""
        if self._flying_weight >= WINDOW_WEIGHT and not regardless:
            return []
        self._idle = True
        self.pending_weight = 0
        if not self._pending:
            return []
        items = self._pending[:]
        launched = self._pack(items)
        del self._pending[: len(items)]  # last, so that Ctrl-C in the middle loses none
        return launched

    def _pack(self, items: list[Any]) -> list[Flight]:
        batch, extras = Batch(items[::_FIELDS], items[1::_FIELDS], bytes(items[2::_FIELDS])), items[3::_FIELDS]
        shared, date, headers, ttl, delay, waiter = first = extras[0]
        if extras.count(first) == (count := len(extras)):
            if date or headers:
                batch.dates, batch.headers = [date] * count if date else None, [headers] * count if headers else None
            if ttl < inf or delay:
                batch.extras = Extras([ttl] * count if ttl < inf else None, [delay] * count if delay else None)
            return [self._fly(batch, shared, [waiter] if waiter else [])]
        shares, dates, all_headers, ttls, delays, waiters = map(list, zip(*extras))
        batch.dates, batch.headers = dates if any(dates) else None, all_headers if any(all_headers) else None
        batch = batch.with_extras(ttls=ttls if min(ttls) < inf else None, delays=delays if any(delays) else None)
        launched, start = [], 0
        for shared, run in groupby(shares):
            end = start + len(list(run))
            launched.append(self._fly(batch.slice(start, end), shared, waiters[start:end] if waiters[start] else []))
            start = end
        return launched

    def halve(self, flight: Flight) -> list[Flight]:
        """Replace a flight that is too large for one frame."""
        publish, middle, halves = flight.publish, len(flight.publish.batch) // 2, []
        for start, end in ((0, middle), (middle, len(publish.batch))):
            half = Publish(publish.batch.slice(start, end), publish.exchange)
            halves.append(self._register(half, flight.waiters[start:end], flight.failures, flight.sequence + start))
        self.land(publish.ref)
        return halves

    def land(self, ref: Ref) -> None:
        self._flying_weight -= self.flights.pop(ref).weight

    def drop_abandoned(self) -> None:
        """A caller that gave up has been told so, and its message is not sent again."""
        for ref, flight in list(self.flights.items()):
            if flight.waiters and all(waiter.left for waiter in flight.waiters):
                self.land(ref)

    def _fly(self, batch: Batch, shared: tuple[Any, ...], waiters: list[Waiter]) -> Flight:
        exchange, owner = shared
        sequence, self._taken = self._taken, self._taken + len(batch.keys)
        return self._register(Publish(batch, exchange), waiters, None if waiters else owner or None, sequence)

    def _register(self, publish: Publish, waiters: list[Waiter], failures: "Failures | None", sequence: int) -> Flight:
        _, weight = publish.batch.measure()
        publish.ref = next(self._refs)
        self.flights[publish.ref] = flight = Flight(publish, waiters, failures, sequence, weight)
        self._flying_weight += weight
        return flight


class _Addressed(NamedTuple):
    content: Any
    routing_key: str


class Unsent(_Addressed):
    """A message that failed. `send(*message, **message.options)` sends it again as it was."""

    options: SendOptions


def _unsent(publish: Publish, indices: list[int]) -> Iterator[Unsent]:
    batch = publish.batch.pick(indices)
    extras = batch.extras or Extras()
    columns = batch.all_dates(), batch.all_headers(), extras.ttls or repeat(inf), extras.delays or repeat(0)
    for content, key, date, headers, ttl, delay in zip(decode_contents(batch), batch.keys, *columns):
        options: Any = {"exchange": publish.exchange or None, "ttl": ttl if ttl < inf else None, "delay": delay or None}
        options |= {name: decode_json(source) for name, source in (("date", date), ("headers", headers)) if source}
        message = Unsent(content, key)
        message.options = cast(SendOptions, {name: value for name, value in options.items() if value is not None})
        yield message


class Failures:
    """The pipelined messages that failed: those of one `send_many`, or all others since the last `flush`."""

    _KEPT_WEIGHT = 2 * WINDOW_WEIGHT

    def __init__(self) -> None:
        self.first: HanMQError | None = None
        self.count = self._weight = 0
        self.abandoned = False
        """Its `send_many` has ended, so later failures are for `flush` to report."""
        self._messages: list[Unsent] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.abandoned = True

    def add(self, flight: Flight, errors: Mapping[int, HanMQError]) -> None:
        self.first = self.first or next(iter(errors.values()))
        self.count += len(errors)
        if self._weight < self._KEPT_WEIGHT:
            self._messages += _unsent(flight.publish, sorted(errors))
            self._weight += flight.weight * len(errors) // len(flight.publish.batch)

    def summary(self) -> HanMQError | None:
        if (first := self.first) is None:
            return None
        count = f"{self.count} message{'s' * (self.count != 1)}"
        if isinstance(first, Refused):
            error: HanMQError = Refused(first.code, f"{count} not stored. The first: {first.reason}")
        else:
            error = type(first)(f"{count} not confirmed. {first}")
        error.messages = self._messages
        return error
