"""Finding a queue's messages by filter, in bounded steps that its worker takes between its other work."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Protocol

from msgspec import Struct
from msgspec.structs import replace
from pydantic import Field

from hanmq.broker.persist.pager import WINDOW_SEGMENTS, WINDOW_WEIGHT
from hanmq.broker.queues.queue import Queue
from hanmq.core.log.segment import FRONT, LANE, LATER, MAIN, SOON, Reason, Segment
from hanmq.core.ranges import END, Ranges
from hanmq.core.routing.selector import Selector
from hanmq.core.settings import Count, Strict
from hanmq.protocol.batch import Span, spans_of
from hanmq.protocol.reading import Keys, parse_keys

_PAGE = 50_000

Id = Annotated[int, Field(ge=0, le=2**53)]
Found = list[tuple[Segment, list[Span]]]
Among = Callable[[int, int], list[Span]]
"""Which positions of a span are of interest."""


class Members(Protocol):
    """Some ids."""

    def has(self, id_: int) -> bool: ...

    def may_overlap(self, start: int, end: int) -> bool: ...


class Filters(Strict):
    ids: list[int] | None = None
    source: str | None = Field(default=None, alias="from")
    reason: Reason | None = None
    limit: Count | None = None
    after: Id | None = None
    up_to: Id | None = None
    key: Annotated[str, Field(max_length=1024)] | None = None
    cause: Annotated[str, Field(max_length=64)] | None = None
    _members: Members | None = None

    def resolve_cause(self, members: Members) -> None:
        self._members = members

    @property
    def members(self) -> Members | None:
        return self._members


class Selection(Struct):
    """Messages with ids from `low` up to, but without, `high`. A visit may lower that as it goes."""

    queue: Queue
    among: Among
    low: int
    high: int
    ids: Ranges | None = None
    source: str | None = None
    reason: Reason | None = None
    keys: Keys | None = None
    members: Members | None = None

    def passes(self, segment: Segment) -> bool:
        low, high = segment.id_range or (segment.first, segment.end)
        if high <= self.low or low >= self.high or (self.ids is not None and not self.ids.overlaps(low, high)):
            return False
        if self.members is not None and not self.members.may_overlap(low, high):
            return False
        if (origin := segment.origin) is None:
            return self.source is None and self.reason is None
        return self.source in (None, origin.queue) and self.reason in (None, origin.reason)

    def needs_ids(self, segment: Segment) -> bool:
        """Whether its payload must be read to tell which of its messages are selected."""
        low, high = segment.id_range or (0, 0)
        return bool(segment.id_range) and (
            self.ids is not None or self.members is not None or low < self.low or high > self.high
        )

    def spans(self, segment: Segment) -> list[Span]:
        spans = self._spans_by_id(segment)
        if self.members is not None:
            pairs = [pair for start, end in spans for pair in enumerate(segment.ids(start, end), start)]
            spans = spans_of([at for at, id_ in pairs if self.members.has(id_)])
        if self.keys is None or segment.batch is None:
            return spans
        select = partial(Selector(self.keys, lambda _: True).select, segment.batch, segment.first)
        return spans_of([position for span in spans for position in select(*span)])

    def _spans_by_id(self, segment: Segment) -> list[Span]:
        if segment.first < FRONT:
            spans = self.among(max(segment.first, self.low), min(segment.end, self.high))
            return spans if self.ids is None else [part for span in spans for part in self.ids.within(*span)]
        spans = self.among(segment.first, segment.end)
        if not self.needs_ids(segment):
            return spans
        pairs = [pair for start, end in spans for pair in enumerate(segment.ids(start, end), start)]
        return spans_of(
            [at for at, id_ in pairs if self.low <= id_ < self.high and (self.ids is None or id_ in self.ids)]
        )


async def select(queue: Queue, among: Among, filters: Filters, limit: int | None) -> Selection:
    """Of the messages that are there now, the `limit` that pass and have the lowest ids."""
    ids = None if filters.ids is None else Ranges(spans_of(filters.ids))
    low = 0 if filters.after is None else filters.after + 1
    high = min(queue.log.tail.next_id, END if filters.up_to is None else filters.up_to + 1)
    selection = Selection(
        queue, among, low, high, ids, filters.source, filters.reason, parse_keys(filters.key), filters.members
    )
    while limit is not None and limit < queue.log.count:
        lowest = await _lowest_ids(replace(selection, low=low), wanted := min(limit, _PAGE))
        if len(lowest) < wanted:
            break
        limit, low = limit - wanted, lowest[-1] + 1
        if not limit:
            return replace(selection, high=low)
    return selection


async def _lowest_ids(selection: Selection, count: int) -> list[int]:
    ids: list[int] = []

    async def visit(found: Found) -> None:
        for segment, spans in found:
            if len(ids) < count or segment.first >= FRONT:
                ids.extend([id_ for span in spans for id_ in segment.ids(*span)])
        if len(ids) >= count:
            ids[:] = sorted(ids)[:count]
            selection.high = ids[-1] + 1

    await walk(selection, visit, payloads_from=FRONT)
    return sorted(ids)


async def walk(selection: Selection, visit: Callable[[Found], Awaitable[None]], *, payloads_from: int) -> None:
    """`visit` runs in the worker. Segments at or above the position `payloads_from` have their batches in memory."""
    # In the order in which messages move between lanes, so that none slips past.
    for lane in (MAIN, LATER, SOON, FRONT):
        start: int | None = selection.low if lane == MAIN else lane
        while start is not None and selection.queue.log.first(start, _end(selection, start)) is not None:
            start = await selection.queue.worker.run(partial(_step, selection, visit, start, payloads_from))


def _end(selection: Selection, start: int) -> int:
    return selection.high if start < FRONT else (start & -LANE) + LANE


async def _step(
    selection: Selection, visit: Callable[[Found], Awaitable[None]], start: int, payloads_from: int
) -> int | None:
    """Returns where to go on."""
    log, pager, end = selection.queue.log, selection.queue.pager, _end(selection, start)
    while isinstance(found := log.first(start, end), int):
        await pager.read_entries(found)
    passing: list[Segment] = []
    to_load: list[Segment] = []
    room = WINDOW_WEIGHT
    for _ in range(WINDOW_SEGMENTS):
        if not isinstance(found, tuple) or room <= 0:
            break
        segment, start = found[0], found[0].end
        if selection.passes(segment):
            passing.append(segment)
            if segment.first >= payloads_from or selection.keys or selection.needs_ids(segment):
                to_load.append(segment)
                room -= segment.weight
        found = log.first(start, end)
    await pager.load(to_load, keeping=passing)
    unusable = {segment for segment in to_load if segment.batch is None}
    await visit(_with_spans(selection, [segment for segment in passing if segment.left and segment not in unusable]))
    return None if found is None else start


def _with_spans(selection: Selection, segments: Sequence[Segment]) -> Found:
    return [(segment, spans) for segment in segments if (spans := selection.spans(segment))]
