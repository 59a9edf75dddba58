"""A producer's messages, from `send` until they are confirmed.

`add` may be called from any thread, and takes no lock: it only extends a list, which is atomic.
Everything else is for one caller at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import groupby, repeat
from math import inf
from typing import Any, NamedTuple, Self, cast

import msgspec

from hanmq.protocol.batch import BYTES, OVERHEAD, TEXT, Batch, Extras
from hanmq.protocol.content import decode_contents, decode_json, encode_content
from hanmq.protocol.errors import HanMQError, Refused
from hanmq.protocol.messages import Publish, Ref
from hanmq_client.session.options import NO_JOB, PLAIN, Extra, SendOptions

FRAME_WEIGHT = 896 * 1024  # so that, with its keys, a frame fits in one of the broker's segments
WINDOW_WEIGHT = 8 * 2**20
_FIELDS = 4  # of each message in `pending`


class Routed(int):
    """How many queues a message entered."""

    duplicate = False
    """Whether its `dedup_id` had been taken, so that the count is that of the first."""


class Duplicate(Routed):
    duplicate = True


class Waiter(msgspec.Struct, eq=False):
    """A caller that waits for one confirm."""

    result: Routed | HanMQError | None = None
    left: bool = False


class Flight(msgspec.Struct, eq=False):
    """One frame's messages. Either each has a caller waiting for it, or none has."""

    publish: Publish
    waiters: list[Waiter]
    failures: Failures | None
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
            key = self.checked_key(key, extra.shared[0])
        self._pending += (key, body, kind, extra)
        self.pending_weight += len(body) + (OVERHEAD if extra is PLAIN else OVERHEAD + len(extra[2]))
        if self._idle:
            self._idle = False
            self.wake()

    def checked_key(self, key: object, exchange: str | None) -> str:
        """A key that cannot be sent must fail in its own call, and not with its whole frame."""
        if key is None and exchange:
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
        shared, date, headers, ttl, delay, job, waiter = first = extras[0]
        if extras.count(first) == (count := len(extras)):
            if date or headers:
                batch.dates, batch.headers = [date] * count if date else None, [headers] * count if headers else None
            if ttl < inf or delay:
                batch.extras = Extras([ttl] * count if ttl < inf else None, [delay] * count if delay else None)
            if job is not NO_JOB:
                batch = _with_jobs(batch, [job] * count)
            return [self._fly(batch, shared, [waiter] if waiter else [])]
        shares, dates, all_headers, ttls, delays, jobs, waiters = map(list, zip(*extras))
        batch.dates, batch.headers = dates if any(dates) else None, all_headers if any(all_headers) else None
        batch = batch.with_extras(ttls=ttls if min(ttls) < inf else None, delays=delays if any(delays) else None)
        if jobs.count(NO_JOB) < count:
            batch = _with_jobs(batch, jobs)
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

    @property
    def lowest_unanswered(self) -> int:
        return 1 + min([flight.sequence for flight in self.flights.values()], default=self._taken)

    def drop_abandoned(self) -> None:
        """A caller that gave up has been told so, and its message is not sent again."""
        for ref, flight in list(self.flights.items()):
            if flight.waiters and all(waiter.left for waiter in flight.waiters):
                self.land(ref)

    def _fly(self, batch: Batch, shared: tuple[Any, ...], waiters: list[Waiter]) -> Flight:
        exchange, owner = shared
        sequence, self._taken = self._taken, self._taken + len(batch.keys)
        return self._register(Publish(batch, exchange), waiters, None if waiters else owner or None, sequence)

    def _register(self, publish: Publish, waiters: list[Waiter], failures: Failures | None, sequence: int) -> Flight:
        _, weight = publish.batch.measure()
        publish.ref, publish.number = next(self._refs), sequence + 1
        self.flights[publish.ref] = flight = Flight(publish, waiters, failures, sequence, weight)
        self._flying_weight += weight
        return flight


def _with_jobs(batch: Batch, jobs: list[tuple[float, str, str]]) -> Batch:
    ats, ids, groups = (list(column) if any(column) else None for column in zip(*jobs))
    return batch.with_extras(ats=ats, dedup_ids=ids, groups=groups)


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
    jobs = zip(extras.ats or repeat(0), extras.dedup_ids or repeat(""), extras.groups or repeat(""))
    for content, key, date, headers, ttl, delay, job in zip(decode_contents(batch), batch.keys, *columns, jobs):
        options: Any = {"exchange": publish.exchange or None, "ttl": ttl if ttl < inf else None, "delay": delay or None}
        options |= {"at": datetime.fromtimestamp(job[0], UTC) if job[0] > 0 else None}
        options |= {"dedup_id": job[1] or None, "group": job[2] or None}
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
