"""A segment: a run of one queue's messages that were stored together. An id is `first` + position."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate, groupby
from typing import Literal

from msgspec import Struct

from hanmq.protocol.batch import Batch, join

Reason = Literal["max_attempts", "rejected", "expired", "unroutable", "queue_expired", "prepare_failed", "unbound"]

SEGMENT_WEIGHT = 2**20
"""About the most that a segment of several messages weighs."""


class Origin(Struct, frozen=True, array_like=True, gc=False):
    """Where a dead letter came from, and why. The broker keeps it apart from the message."""

    reason: Reason
    queue: str = ""
    attempts: int = 0
    error: str = ""
    exchange: str = ""


class Terms(Struct, frozen=True, gc=False):
    """What the messages of one segment must have in common."""

    ttl: float | None = None
    delay: float | None = None
    origin: Origin | None = None


class Arrival(Struct, gc=False):
    """Messages on their way into a queue."""

    batch: Batch
    size: int
    weight: int
    terms: Terms


class Segment(Struct, eq=False, gc=False):
    first: int
    end: int
    left: int
    """How many of its messages are still in the queue."""
    size: int
    """The bytes of content of those messages."""
    weight: int
    """The memory that its whole batch takes."""
    arrived: float
    due: float = 0
    expiry: float | None = None
    origin: Origin | None = None
    retries: dict[int, tuple[int, float]] | None = None
    """For each message that has failed: how many times, and when it is next due."""
    batch: Batch | None = None
    """None while it is on disk only."""
    record: int = 0
    """Its number in the store; 0 if it is in memory only."""
    damaged: bool = False
    read_ahead: int = 0
    """When a subscriber reaches this segment, read on from this id."""

    def messages(self, start: int, end: int) -> Batch:
        assert self.batch is not None
        return self.batch.slice(start - self.first, end - self.first)

    def failures(self, id_: int) -> int:
        return self.retries[id_][0] if self.retries and id_ in self.retries else 0

    def size_of(self, start: int, end: int) -> int:
        """The bytes of content in a span; an even share of the segment's if it is on disk only."""
        if end - start == self.left:
            return self.size
        if self.batch is None:
            return self.size * (end - start) // self.left
        return min(self.size, sum(map(len, self.batch.bodies[start - self.first : end - self.first])))

    def count_holding(self, size: int, start: int, end: int) -> int:
        """How many messages from `start` hold `size` bytes, or all up to `end`."""
        if size <= 0:
            return 0
        if self.batch is None:
            return min(end - start, -(-size * self.left // max(1, self.size)))
        totals = list(accumulate(map(len, self.messages(start, end).bodies)))
        return min(end - start, bisect_left(totals, size) + 1)


def stamp(now: float) -> bytes:
    """A time as a JSON string in ISO 8601, UTC."""
    return b'"%sZ"' % datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds")[:-6].encode()


def cut(arrivals: list[Arrival], first: int, queue_ttl: float | None, now: float, date: bytes) -> Iterator[Segment]:
    """Pack arrivals, in order, into segments with ids from `first`."""
    for terms, run in groupby(arrivals, lambda arrival: arrival.terms):
        ttl = terms.ttl if queue_ttl is None else queue_ttl if terms.ttl is None else min(terms.ttl, queue_ttl)
        due = now + terms.delay if terms.delay else 0
        expiry = None if ttl is None or terms.origin else (due or now) + ttl
        for parts, size, weight in _pack(run):
            batch = join(parts, date)
            count = len(batch.keys)
            yield Segment(first, first + count, count, size, weight, now, due, expiry, terms.origin, batch=batch)
            first += count


def _pack(arrivals: Iterator[Arrival]) -> Iterator[tuple[list[Batch], int, int]]:
    parts: list[Batch] = []
    size = weight = 0
    for arrival in arrivals:
        if parts and weight + arrival.weight > SEGMENT_WEIGHT:
            yield parts, size, weight
            parts, size, weight = [], 0, 0
        if arrival.weight > SEGMENT_WEIGHT:
            yield from (([part], *part.measure()) for part in arrival.batch.split(SEGMENT_WEIGHT))
        else:
            parts.append(arrival.batch)
            size += arrival.size
            weight += arrival.weight
    if parts:
        yield parts, size, weight
