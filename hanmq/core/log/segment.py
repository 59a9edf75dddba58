"""A segment: a run of one log's messages that were stored together, and where in the log it can lie.

A message keeps its id for life. Its position says where it waits, in one of four lanes:

    MAIN    as it arrived; the position is the id
    FRONT   its delay, or its pause before a retry, is over
    SOON    it is delayed, and its whole segment moves to FRONT at the time in the position
    LATER   it is delayed, and its segment is sorted more finely at the time in the position
"""

from bisect import bisect_left
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from itertools import accumulate
from math import ceil, inf
from typing import Literal

from msgspec import Struct

from hanmq.protocol.batch import Batch

LANE = 2**120
MAIN, FRONT, SOON, LATER = LANES = range(0, 4 * LANE, LANE)
_TIME_SHIFT = 64

SEGMENT_WEIGHT = 2**20
"""About the most that a segment of several messages weighs."""
STREAM_SEGMENT_WEIGHT = 2**17
"""The same in a stream, where a whole segment may be read for the sake of one message."""
BLANK = 255
"""The kind of a message that has left a segment, and whose content has been let go."""

Reason = Literal[
    "max_attempts", "rejected", "expired", "unroutable", "queue_expired", "prepare_failed", "unbound", "overflow"
]


def lane_of(position: int) -> int:
    return position & -LANE


def position_at(lane: int, when: float, serial: int) -> int:
    return lane + (ceil(when * 1000) << _TIME_SHIFT) + serial


def time_of(position: int) -> float:
    return ((position & LANE - 1) >> _TIME_SHIFT) / 1000


class Origin(Struct, frozen=True, omit_defaults=True, gc=False):
    """Where dead letters came from, and why. The broker keeps it apart from the messages."""

    reason: Reason
    queue: str = ""
    exchange: str = ""


class Arrival(Struct, gc=False):
    """Messages on their way into a log. Those that have ids are its own, and come back to wait."""

    batch: Batch
    size: int
    weight: int
    origin: Origin | None = None
    arrived: float = inf
    """When they first did, if that was earlier."""
    copies: int = 1
    """How many logs share the batch."""


class Tally(Struct, array_like=True, gc=False):
    segments: int = 0
    count: int = 0
    size: int = 0
    unroutable_weight: int = 0

    def add(self, other: Tally, sign: int = 1) -> None:
        self.segments += sign * other.segments
        self.count += sign * other.count
        self.size += sign * other.size
        self.unroutable_weight += sign * other.unroutable_weight


class Stored(Struct, gc=False):
    """How the store has a segment."""

    record: int
    end: int
    timer: float
    tally: Tally


class Segment(Struct, eq=False, gc=False):
    first: int
    end: int
    left: int
    """How many of its messages are still in the log."""
    size: int
    """The bytes of content of those messages."""
    weight: int
    """The memory that its whole batch takes."""
    arrived: float
    origin: Origin | None = None
    batch: Batch | None = None
    """None while it is on disk only."""
    id_range: tuple[int, int] | None = None
    """Outside MAIN, its lowest id and one above its highest."""
    due: float = 0
    """When the last of its messages is."""
    expiry: float = inf
    """None of its messages expires before this."""
    timer: float = inf
    """When to look for those that have expired."""
    failures: list[int] | None = None
    stored: Stored | None = None
    in_store: bool = False
    """Whether its batch can be read back."""
    unsaved: bool = False
    cost: int = 0
    """What `Memory` has counted for it."""
    read_ahead: int = 0
    """When a subscriber reaches this segment, read on from this position."""
    grouped: bool = False
    """Some of its messages have a `group`."""
    transient: bool = False
    """It holds requests, which are never stored."""
    pauses: dict[int, float] | None = None
    """By position, when those that wait in their place for a retry are due."""

    @property
    def stays_in_place(self) -> bool:
        """Whether its messages wait for a retry where they are: one keeps its turn in its group, or off the disk."""
        return self.grouped or self.transient

    def messages(self, start: int, end: int) -> Batch:
        assert self.batch is not None
        return self.batch.slice(start - self.first, end - self.first)

    def ids(self, start: int, end: int) -> Sequence[int]:
        if self.first < FRONT:
            return range(start, end)
        assert self.batch and self.batch.extras and self.batch.extras.ids
        return self.batch.extras.ids[start - self.first : end - self.first]

    def tally(self, count: int, size: int) -> Tally:
        return Tally(1, count, size, self.weight if self.origin and self.origin.reason == "unroutable" else 0)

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
        totals = list(accumulate(map(len, self.batch.bodies[start - self.first : end - self.first])))
        return min(end - start, bisect_left(totals, size) + 1)


Piece = tuple[Segment, int, int]
"""A span that lies in one segment."""


@lru_cache(1)
def stamp(now: float) -> bytes:
    """A time as a JSON string in ISO 8601, UTC."""
    seconds, milliseconds = divmod(int(now * 1000), 1000)
    return b'"%s.%03dZ"' % (_whole_seconds(seconds), milliseconds)


@lru_cache(1)
def _whole_seconds(seconds: int) -> bytes:
    return datetime.fromtimestamp(seconds, UTC).isoformat()[:-6].encode()
