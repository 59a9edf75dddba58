"""Reads a queue's messages back from the store, a window ahead of its subscribers."""

from typing import TYPE_CHECKING

from hanmq.broker.records import Damaged, unseal_payload
from hanmq.core.segment import Segment
from hanmq.log import log

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue

WINDOW_WEIGHT = 4 * 2**20
_WINDOW_RECORDS = 1024


class Pager:
    __slots__ = ("_queue", "wanted")

    def __init__(self, queue: "Queue") -> None:
        self._queue = queue
        self.wanted: list[int] = []

    def want(self, id_: int) -> None:
        """Have the queue's worker read on from a message."""
        if id_ not in self.wanted:
            self.wanted.append(id_)
            self._queue.poke()

    async def read_wanted(self) -> None:
        self._queue.broker.paging.add(self._queue)
        start = self.wanted[0]
        if segments := await self.load_from(start):
            # Reaching the start of this window calls for the next, so the reader never waits.
            segments[0].read_ahead = segments[-1].end
        self.wanted.remove(start)

    async def load_from(self, start: int) -> list[Segment]:
        """Load the segments from a message on, as many as may be read at once."""
        broker, backlog = self._queue.broker, self._queue.state.backlog
        room = min(WINDOW_WEIGHT, broker.memory.cache_limit // (4 * len(broker.paging) + 4))
        segments: list[Segment] = []
        while len(segments) < _WINDOW_RECORDS and (room > 0 or not segments):
            piece = next(backlog.pieces(start), None)
            if piece is None:
                break
            segments.append(piece[0])
            start, room = piece[0].end, room - piece[0].weight
        await self.load(segments)
        return segments

    async def load(self, segments: list[Segment]) -> None:
        """Bring segments into memory. They stay until the caller next awaits; damaged ones are set aside."""
        broker = self._queue.broker
        while missing := [segment for segment in segments if segment.left and segment.batch is None]:
            async with broker.reading:
                payloads = await broker.thread.call(broker.store.read, [segment.record for segment in missing])
            broker.memory.make_room(sum(segment.weight for segment in missing), sparing=segments)
            for segment in missing:
                if segment.left and segment.batch is None:
                    try:
                        segment.batch = unseal_payload(segment.record, payloads.get(segment.record)).batch
                        broker.memory.keep(segment)
                    except Damaged:
                        self._set_aside(segment)

    def _set_aside(self, segment: Segment) -> None:
        queue = self._queue
        log.error("corrupt_record", queue=queue.name, messages=segment.left, record=segment.record)
        queue.totals.corrupt += segment.left
        queue.last_error = f"{segment.left} messages were damaged on disk, and are set aside."
        segment.damaged = True
        queue.discard(segment.first, segment.end)
