"""Group commit: all that happened while one commit ran goes into the next, with one sync.

There are two kinds of change. A *group* holds new messages: it takes effect only once stored, and
if the disk is full it is refused whole. *Notes* record what has already happened in memory, such
as acks and definitions: they are kept, and tried again, until they are stored.
"""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from hanmq.broker.compaction import repack
from hanmq.broker.records import ID_CEILING, Definition, Entry, IdCeiling, Payload, seal
from hanmq.broker.scheduling import Alarm
from hanmq.broker.stats import Timings
from hanmq.broker.store_thread import StoreThread
from hanmq.core.ranges import Ranges
from hanmq.core.segment import Arrival, Segment, stamp
from hanmq.log import log
from hanmq.protocol.batch import Span
from hanmq.protocol.errors import Refused
from hanmq.storage import Change, StorageFull

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue

GROUP_WEIGHT = 16 * 2**20
# An ack waits this long for a publish to share its sync, rather than making that publish wait.
_NOTE_DELAY = 0.02
_RETRY_DELAY = 1.0
# Ids are reserved far ahead, so that in-memory queues never wait for the store to get one.
_ID_BLOCK = 10**9

Outcome = Callable[[Refused | None], None]


class Group:
    def __init__(self) -> None:
        self.arrivals: dict[Queue, list[Arrival]] = {}
        self.leaving: dict[Queue, Ranges] = {}
        """Messages that these arrivals replace. They go in the same commit."""
        self.rewrites: list[tuple[Queue, list[Segment]]] = []
        self.outcomes: list[Outcome] = []
        self.weight = 0


class Journal:
    def __init__(self, thread: StoreThread, last_record: int, id_ceiling: int) -> None:
        self._thread = thread
        self._last_record = last_record
        self.timings = Timings()
        self.full = False
        self._group = Group()
        self._touched: dict[Segment, Queue] = {}
        self._definitions: dict[str, Definition | None] = {}
        self._syncs: list[asyncio.Future[bool]] = []
        self._wanted = asyncio.Event()
        self._alarm = Alarm(self._wanted.set)
        self._id_ceiling = 0
        self.reserve_ids(id_ceiling)

    @property
    def has_room(self) -> bool:
        return self._group.weight < GROUP_WEIGHT

    def add(self, queue: "Queue", arrival: Arrival) -> None:
        self._group.arrivals.setdefault(queue, []).append(arrival)
        self._group.weight += arrival.weight
        queue.expect(arrival, 1)

    def take_out(self, queue: "Queue", span: Span) -> None:
        self._group.leaving.setdefault(queue, Ranges()).add(*span)

    def rewrite(self, queue: "Queue", segments: list[Segment]) -> None:
        """Store what is left of neighbouring segments as new records, in place of theirs."""
        self._group.rewrites.append((queue, segments))
        self._alarm.set(time.monotonic() + _NOTE_DELAY)

    def then(self, outcome: Outcome) -> None:
        """Commit what has been added, and call back with None or with why it was refused."""
        self._group.outcomes.append(outcome)
        self._wanted.set()

    def touch(self, queue: "Queue", segment: Segment) -> None:
        if not self._touched:
            self._alarm.set(time.monotonic() + _NOTE_DELAY)
        self._touched[segment] = queue

    def define(self, name: str, definition: Definition | None) -> None:
        self._definitions[name] = definition
        self._wanted.set()

    def reserve_ids(self, end: int) -> None:
        if end + _ID_BLOCK // 2 > self._id_ceiling:
            self._id_ceiling = end + _ID_BLOCK
            self.define(ID_CEILING, IdCeiling(self._id_ceiling))

    async def sync(self) -> bool:
        """Wait for a commit of everything so far, and return whether the notes were stored."""
        future = asyncio.get_running_loop().create_future()
        self._syncs.append(future)
        self._wanted.set()
        return bool(await future)

    async def run(self, after_commit: Callable[[], None]) -> None:
        try:
            while True:
                await self._wanted.wait()
                self._wanted.clear()
                await self._commit()
                after_commit()
        finally:
            self._alarm.cancel()

    async def _commit(self) -> None:
        group, touched, definitions, syncs = self._group, self._touched, self._definitions, self._syncs
        self._group, self._touched, self._definitions, self._syncs = Group(), {}, {}, []
        stored = True
        try:
            await self._write(group, touched, definitions)
        except StorageFull as full:
            self._refuse(group, full)
            # Acks alone may still fit, and they are what frees the room.
            unsaved = {segment: queue for segment, queue in touched.items() if _needs_record(queue, segment)}
            try:
                await self._write(Group(), {s: q for s, q in touched.items() if s not in unsaved}, definitions)
                touched, definitions = unsaved, {}
            except StorageFull:
                pass
            stored = not (touched or definitions)
            self._touched, self._definitions = touched | self._touched, definitions | self._definitions
            self._alarm.set(time.monotonic() + _RETRY_DELAY)
        for future in syncs:
            if not future.done():
                future.set_result(stored)

    def _refuse(self, group: Group, full: StorageFull) -> None:
        if not self.full:
            log.error("storage_full", reason=str(full))
        self.full = True
        self._stop_expecting(group)
        error = Refused("storage_full", f"{full} Free some space, or consume some messages.")
        for outcome in group.outcomes:
            outcome(error)

    async def _write(
        self, group: Group, touched: dict[Segment, "Queue"], definitions: dict[str, Definition | None]
    ) -> None:
        now, change = time.time(), Change()
        date = stamp(now)
        arrived = [
            (queue, segment)
            for queue, arrivals in group.arrivals.items()
            if not queue.deleted
            for segment in queue.cut(arrivals, now, date)
        ]
        for queue, segment in arrived:
            if queue.durable:
                segment.record = self._new_record(change, queue, segment, [(segment.first, segment.end)])
        saved = self._note_segments(change, touched, group.leaving)
        rewritten = self._rewrite_segments(change, group)
        for name, definition in definitions.items():
            change.definitions[name] = None if definition is None else seal(name, definition)

        if change:
            started = time.monotonic()
            await self._thread.call(self._thread.store.commit, change)
            self.timings.record(time.monotonic() - started)
            self.full = self.full and not change.payloads

        self._stop_expecting(group)
        for queue, segment, record in saved:
            queue.saved(segment, record)
        for queue, old, new in rewritten:
            queue.rewritten(old, new)
        for queue, spans in group.leaving.items():
            for span in spans:
                queue.state.moved(*span)
        for queue, segment in arrived:
            queue.accept(segment)
        for outcome in group.outcomes:
            outcome(None)

    def _stop_expecting(self, group: Group) -> None:
        for queue, arrivals in group.arrivals.items():
            for arrival in arrivals:
                queue.expect(arrival, -1)

    def _new_record(self, change: Change, queue: "Queue", segment: Segment, left: list[Span]) -> int:
        assert segment.batch is not None
        self._last_record = number = self._last_record + 1
        entry = Entry.of(queue.name, segment, left)
        change.entries[number] = seal(number, entry)
        change.payloads[number] = seal(number, Payload(entry, segment.batch))
        return number

    def _note_segments(
        self, change: Change, touched: dict[Segment, "Queue"], leaving: dict["Queue", Ranges]
    ) -> list[tuple["Queue", Segment, int]]:
        """Write each segment as it will be once `leaving` has left. Returns those newly stored."""
        touched = touched | {
            piece[0]: queue
            for queue, spans in leaving.items()
            for span in spans
            for piece in queue.state.backlog.pieces(*span)
        }
        saved = []
        for segment, queue in touched.items():
            left = queue.state.to_store(segment, leaving.get(queue))
            if not segment.record:
                if left and queue.durable:
                    saved.append((queue, segment, self._new_record(change, queue, segment, left)))
            elif left or segment.damaged or (segment.left and (queue.state.listeners or queue.state.hidden)):
                change.entries[segment.record] = seal(segment.record, Entry.of(queue.name, segment, left))
            else:
                change.removed.append(segment.record)
        return saved

    def _rewrite_segments(self, change: Change, group: Group) -> list[tuple["Queue", list[Segment], list[Segment]]]:
        rewritten = []
        taken: set[Segment] = set()
        for queue, old in group.rewrites:
            # Any of them may have been emptied, paged out or rewritten since this was asked for.
            if queue in group.leaving or not all(s.record and s.batch and s not in taken for s in old):
                continue
            taken.update(old)
            new = repack(old, queue.state.backlog)
            for segment in new:
                segment.record = self._new_record(change, queue, segment, [(segment.first, segment.end)])
            for segment in old:
                change.entries.pop(segment.record, None)
                change.removed.append(segment.record)
            rewritten.append((queue, old, new))
        return rewritten


def _needs_record(queue: "Queue", segment: Segment) -> bool:
    return bool(queue.durable and segment.left and not segment.record)
