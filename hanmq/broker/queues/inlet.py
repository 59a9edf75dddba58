"""How messages enter a log: at once if it is in memory, and otherwise through a transfer, which is one commit.

A temporary queue that nobody reads only keeps references to what arrives, so that thousands of them
cost a publish little. Those become segments when somebody looks.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from hanmq.broker.persist.index import Index
from hanmq.broker.queues.dedup import Dedup
from hanmq.broker.queues.services import Services
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.log.segment import Arrival, Segment
from hanmq.core.stats import Totals
from hanmq.protocol.batch import Span
from hanmq.protocol.errors import Refused

UNHEARD_SIZE = 2**20
UNHEARD_COUNT = 65536
_REFERENCE_COST = 128
_QUEUE_WEIGHT = 256
"""What it costs a commit to write to one more queue."""


class Inlet:
    __slots__ = (
        "_backlog", "_make_dedup", "_on_arrival", "_services", "_totals", "_unheard", "closed", "dedup", "expected",
        "expected_size", "expected_weight", "index", "refusing", "unheard_count", "unheard_size",
    )  # fmt: skip

    def __init__(
        self, services: Services, index: Index, backlog: Backlog, totals: Totals,
        on_arrival: Callable[[list[Segment]], None], make_dedup: Callable[[], Dedup],
    ) -> None:  # fmt: skip
        self._services, self.index, self._backlog, self._totals = services, index, backlog, totals
        self._on_arrival, self._make_dedup = on_arrival, make_dedup
        self.dedup: Dedup | None = None
        """Made when first needed."""
        self.expected = self.expected_size = self.expected_weight = 0
        """What waits for a commit."""
        self.closed = False
        self.refusing = False
        """It was full for as long as a publish may wait, and has taken nothing since."""
        self._unheard: deque[tuple[Arrival, float]] | None = None
        self.unheard_count = self.unheard_size = 0

    def need_dedup(self) -> Dedup:
        self.dedup = self.dedup or self._make_dedup()
        return self.dedup

    def close(self) -> None:
        self.closed = True
        self.drop_unheard()

    def set_refusing(self, refusing: bool) -> None:
        self.refusing = refusing

    def expect(self, arrival: Arrival) -> None:
        self.expected += len(arrival.batch.keys)
        self.expected_size += arrival.size
        self.expected_weight += arrival.weight
        if (extras := arrival.batch.extras) and extras.dedup_ids and not extras.ids:
            self.need_dedup().pending.update(extras.dedup_ids)
        self.refusing = False

    def stop_expecting(self, arrivals: list[Arrival]) -> None:
        for arrival in arrivals:
            self.expected -= len(arrival.batch.keys)
            self.expected_size -= arrival.size
            self.expected_weight -= arrival.weight
            if self.dedup and (extras := arrival.batch.extras) and extras.dedup_ids and not extras.ids:
                self.dedup.pending.difference_update(extras.dedup_ids)

    def put(self, arrivals: list[Arrival], now: float) -> None:
        """Take messages that need not be stored first."""
        self.refusing = False
        if self._unheard is not None and _have_ids(arrivals):
            self.absorb_unheard()  # an id is taken only by a message that has its own
        if self._unheard is None or self.closed or _have_ids(arrivals):
            self.accept(self.cut(arrivals, now))
            return
        for arrival in arrivals:
            self._unheard.append((arrival, now))
            self._count_unheard(arrival, 1)
            self._totals.published += len(arrival.batch.keys)
        oldest = self._unheard[0][0]
        while (
            self.unheard_size - oldest.size >= UNHEARD_SIZE or self.unheard_count - len(oldest.batch) >= UNHEARD_COUNT
        ):
            self._drop_oldest_unheard()
            oldest = self._unheard[0][0]
        if len(self._unheard) <= len(arrivals):
            self._on_arrival([])

    def cut(self, arrivals: list[Arrival], now: float) -> list[Segment]:
        if self.closed:
            return []
        tail, settings = self.index.log.tail, self._backlog.settings
        first = tail.next_id
        segments = tail.cut(list(map(_for_stream, arrivals)) if settings.retain else arrivals, settings.ttl, now)
        if not settings.retain:  # a stream's ids start from the clock
            self._services.journal.reserve_ids(tail.next_id)
        if _have_ids(arrivals):
            self.need_dedup().add(segments, first, now)
        return segments

    def accept(self, segments: list[Segment], *, new: bool = True) -> None:
        log = self.index.log
        for segment in segments:
            log.add(segment)
            self._totals.published += new * segment.left
            if self.index.durable and not segment.in_store:
                log.touch(segment)
        self._on_arrival(segments)
        self._services.memory.trim(1)

    def set_heard(self, heard: bool) -> None:
        self.absorb_unheard()
        self._unheard = None if heard else deque()

    def absorb_unheard(self) -> None:
        while self._unheard:
            arrival, arrived = self._unheard.popleft()
            self._count_unheard(arrival, -1)
            self.accept(self.cut([arrival], arrived), new=False)

    def drop_unheard(self) -> None:
        while self._unheard:
            self._drop_oldest_unheard()

    def _drop_oldest_unheard(self) -> None:
        assert self._unheard
        arrival, arrived = self._unheard.popleft()
        self.index.log.set_gone(self.index.log.tail.skip_id(), arrived)
        self._count_unheard(arrival, -1)
        self._totals.dropped += len(arrival.batch.keys)

    def _count_unheard(self, arrival: Arrival, sign: int) -> None:
        self.unheard_count += sign * len(arrival.batch.keys)
        self.unheard_size += sign * arrival.size
        self._services.memory.reserve(sign * (arrival.weight // arrival.copies + _REFERENCE_COST))


def _have_ids(arrivals: list[Arrival]) -> bool:
    for arrival in arrivals:  # noqa: SIM110 - every commit asks, and `any` would take three times as long
        if arrival.batch.extras and arrival.batch.extras.dedup_ids:
            return True
    return False


def _for_stream(arrival: Arrival) -> Arrival:
    """A stream keeps a message whatever its TTL."""
    if not (arrival.batch.extras and arrival.batch.extras.ttls):
        return arrival
    batch = arrival.batch.with_extras(ttls=None)
    return Arrival(batch, *batch.measure())


class Transfer:
    """Messages that enter their queues, and others that leave one in their place, all or none."""

    def __init__(self, services: Services, source: Inlet | None = None, leaving: Sequence[Span] = ()) -> None:
        self._services, self._source, self._leaving = services, source, leaving
        self.grows = source is None
        self.weight = 0
        self.open = True
        """Until its commit begins, more may be added."""
        self._also: Callable[[], None] | None = None
        self._arrivals: dict[Inlet, list[Arrival]] = {}
        self._segments: dict[Inlet, list[Segment]] = {}
        self._outcomes: list[Callable[[Refused | None], None]] = []

    def add(self, inlet: Inlet, arrival: Arrival) -> None:
        if (arrivals := self._arrivals.get(inlet)) is None:
            arrivals = self._arrivals[inlet] = []
            self.weight += _QUEUE_WEIGHT * inlet.index.durable
        arrivals.append(arrival)
        self.weight += arrival.weight if inlet.index.durable else arrival.weight // arrival.copies
        inlet.expect(arrival)

    def also(self, stage: Callable[[], None]) -> None:
        """Have something else staged for the same commit."""
        self._also = stage

    def then(self, outcome: Callable[[Refused | None], None]) -> None:
        """Call back, once the messages have entered, with None; or with why they were refused."""
        self._outcomes.append(outcome)

    async def move(self, on_moved: Callable[[], None]) -> Refused | None:
        """`on_moved` removes what has left, in the same step as the rest enters."""
        done: asyncio.Future[Refused | None] = self._services.runtime.loop.create_future()

        def committed(error: Refused | None) -> None:
            if not error:
                on_moved()
            if not done.done():
                done.set_result(error)

        self.then(committed)
        self._services.journal.add(self)
        return await done

    def stage(self) -> int:
        self.open, self._segments = False, {}
        now, count = self._services.runtime.now(), 0
        for inlet, arrivals in self._arrivals.items():
            if inlet.index.durable:
                segments = self._segments[inlet] = inlet.cut(arrivals, now)
                inlet.index.stage(segments)
                for segment in segments:
                    count += 0 if segment.transient else segment.left
        if self._source and self._leaving:
            self._source.index.stage_removal(self._leaving)
        if self._also:
            self._also()
        return count * self.grows

    def finish(self, error: Refused | None) -> None:
        now = self._services.runtime.now()
        for inlet, arrivals in self._arrivals.items():
            inlet.stop_expecting(arrivals)
            if error:
                continue
            new = inlet is not self._source
            if inlet in self._segments:
                inlet.accept(self._segments[inlet], new=new)
            elif new:
                inlet.put(arrivals, now)
            else:
                inlet.accept(inlet.cut(arrivals, now), new=False)
        outcomes, self._outcomes, self._arrivals, self._segments = self._outcomes, [], {}, {}
        for outcome in outcomes:
            outcome(error)
