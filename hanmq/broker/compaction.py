"""Keeps a stored backlog in records of a useful size.

A backlog that arrives one message at a time would need an entry in memory for each, so runs of
small records are merged. And the last few messages of a large record are moved to small ones, so
that they do not pin the rest on disk.
"""

import time
from math import inf
from typing import TYPE_CHECKING

from hanmq.core.backlog import Backlog, retries_within
from hanmq.core.segment import SEGMENT_WEIGHT, Segment
from hanmq.protocol.batch import join

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue

MERGE_COUNT = 128
SPLIT_AFTER = 10.0
_SMALL_WEIGHT = SEGMENT_WEIGHT // MERGE_COUNT
_LARGE_WEIGHT = 32 * 1024


def repack(old: list[Segment], backlog: Backlog) -> list[Segment]:
    """A new segment for each unbroken run of what is left in neighbouring ones."""
    model, new = old[0], []
    for first, end in backlog.ids.within(model.first, old[-1].end):
        batch = join([segment.messages(low, high) for segment, low, high in backlog.pieces(first, end)])
        size, weight = batch.measure()
        segment = Segment(first, end, end - first, size, weight, model.arrived, model.due, model.expiry, model.origin)
        segment.batch, segment.retries = batch, retries_within(old, first, end)
        new.append(segment)
    return new


class Compactor:
    __slots__ = ("_queue", "_small_in_a_row", "_sparse")

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self._small_in_a_row = 0
        self._sparse: dict[Segment, float] = {}

    @property
    def next_split(self) -> float:
        return next(iter(self._sparse.values()), inf)

    def arrived(self, segment: Segment) -> None:
        self._small_in_a_row = self._small_in_a_row + 1 if segment.weight <= _SMALL_WEIGHT else 0
        if self._small_in_a_row == MERGE_COUNT:
            self._small_in_a_row = 0
            run = self._queue.state.backlog.newest(MERGE_COUNT)
            alike = len({(s.due, s.expiry, s.origin) for s in run}) == 1
            if len(run) == MERGE_COUNT and alike and all(s.left and s.weight <= _SMALL_WEIGHT for s in run):
                self._queue.broker.journal.rewrite(self._queue, run)

    def shrunk(self, segment: Segment) -> None:
        if not segment.left:
            self._sparse.pop(segment, None)
        elif segment.weight > _LARGE_WEIGHT and segment.left * 8 <= segment.end - segment.first:
            self._queue.alarm.set(self._sparse.setdefault(segment, time.monotonic() + SPLIT_AFTER))

    async def split_sparse(self, now: float) -> None:
        while self.next_split <= now:
            segment = next(iter(self._sparse))
            del self._sparse[segment]
            await self._queue.pager.load([segment])
            self._queue.broker.journal.rewrite(self._queue, [segment])
