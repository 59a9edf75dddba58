"""The `dedup_id`s that one queue has taken.

All are in a table in memory, so a new one costs no read. They are stored in *chunks*, in their messages' commit,
and the table is loaded when it is first needed. An id that is older than the window counts only while its message
is there, which is looked into when it comes again, and by a sweep now and then.

The queue's worker makes every call that awaits.
"""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from math import inf
from operator import itemgetter

from hanmq.broker.persist import records
from hanmq.broker.persist.index import Index
from hanmq.broker.persist.pager import Pager
from hanmq.broker.persist.records import Chunk, Damaged, ids_key, seal
from hanmq.broker.queues.finding import find
from hanmq.broker.queues.services import Services
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.id_table import ENTRY, IdTable, digest_of, entries_in, entry_of, id_in
from hanmq.core.log.segment import Segment
from hanmq.log import log
from hanmq.protocol.batch import NO_EXTRAS
from hanmq.storage import Change

ID_COST = ENTRY + 1
_CHUNK_COST = 300
_CHUNK_ENTRIES, _STEP_ENTRIES, _STEP_CHUNKS = 2048, 16384, 1024
_MARKS_IN_WINDOW, _SWEEPS_IN_WINDOW = 1024, 16
_LAST = itemgetter(0)

Chunks = list[tuple[int, Chunk]]
"""Each under the last id that it had when it was made."""


class Dedup:
    def __init__(self, services: Services, name: str, index: Index, backlog: Backlog, pager: Pager) -> None:
        self._services, self._name, self._index, self._backlog, self._pager = services, name, index, backlog, pager
        self.pending: set[str] = set()
        """Those whose messages wait for a commit."""
        self._table, self._cost = IdTable(), 0
        self._marks: list[tuple[int, float]] = []
        """The messages up to each id arrived by that time."""
        self._marked_at = -inf
        self._in_memory: Chunks = []
        self._staged: Chunks = []
        self._freeing: set[int] = set()
        """Which of those replace stored ones."""
        self._unloaded: int | None = 0 if index.has_ids else None
        self._sweeping, self._page = 0, 8
        self.next_sweep = services.runtime.now() + self._period if index.has_ids else inf

    @property
    def loaded(self) -> bool:
        return self._unloaded is None

    @property
    def _period(self) -> float:
        return max(1, self._backlog.settings.dedup_window / _SWEEPS_IN_WINDOW)

    def first_young(self) -> int:
        """The id from which messages are within the window."""
        too_old, marks = self._services.runtime.now() - self._backlog.settings.dedup_window, self._marks
        if (old := bisect_right(marks, too_old, key=itemgetter(1))) > 1:
            del marks[: old - 1]
        return marks[0][0] + 1 if old else 0

    def ids_of(self, dedup_id: str) -> list[int]:
        """Of the messages that have had it."""
        return self._table.ids_of(digest_of(dedup_id))

    def add(self, segments: list[Segment], first: int, now: float) -> None:
        """Take the ids of the messages from `first` on. If the queue is durable, their commit is being made."""
        new: list[tuple[int, str, float]] = []
        for segment in segments:
            extras = (segment.batch and segment.batch.extras) or NO_EXTRAS
            if extras.dedup_ids and not segment.origin:
                new += zip(segment.ids(segment.first, segment.end), extras.dedup_ids, extras.dues or [0] * segment.left)
        new = sorted([one for one in new if one[1] and one[0] >= first])
        for start in range(0, len(new), _CHUNK_ENTRIES):
            some = new[start : start + _CHUNK_ENTRIES]
            entries = [entry_of(dedup_id, id_) for id_, dedup_id, _ in some]
            chunk = Chunk(now, b"".join(entries), {id_: due for id_, _, due in some if due})
            (self._staged if self._index.durable else self._in_memory).append((some[-1][0], chunk))
            self._take(some[-1][0], now, entries)
        if self._staged:
            self._index.set_has_ids(True)
            self._services.journal.note(self)
        self.next_sweep = min(self.next_sweep, now + self._backlog.settings.dedup_window + self._period)

    def store_all(self) -> None:
        """The queue has become durable."""
        for last, chunk in self._in_memory:
            self._index.set_has_ids(True)
            self._services.journal.define(ids_key(self._index.number, last), chunk, added=0)
        self._in_memory = []

    # As notes of the journal.

    def write(self, change: Change, budget: int, *, payloads: bool) -> int:
        for last, chunk in self._staged:
            key = ids_key(self._index.number, last)
            change.rows[key] = seal(key, chunk) if chunk.entries else None
        return 0

    def written(self, *, stored: bool) -> bool:
        for last, chunk in () if stored else self._staged:
            if last not in self._freeing:
                self._drop(entries_in(chunk.entries))
        self._staged, self._freeing = [], set()
        return False

    # For the worker.

    async def load_more(self) -> None:
        if self._unloaded is not None:
            chunks = await self._stored(self._unloaded, self._page)
            for last, chunk in chunks:
                self._take(last, chunk.arrived, list(entries_in(chunk.entries)))
            self._unloaded = chunks[-1][0] + 1 if chunks else None

    async def positions(self, ids: Collection[int]) -> dict[int, int]:
        """Of those messages that are still in the queue."""
        times: dict[int, tuple[float, float]] = {}
        for _, chunk in await self._holding(ids):
            times |= {id_: (chunk.arrived, chunk.dues.get(id_, 0)) for id_ in _ids_in(chunk) if id_ in ids}
        return await find(self._backlog, self._pager, times, self._services.runtime.now())

    async def without(self, ids: Collection[int]) -> Chunks:
        """The chunks that have these messages, as they would be if they had not."""
        return [(last, _without(chunk, ids)) for last, chunk in await self._holding(ids)]

    def stage(self, chunks: Chunks) -> None:
        """Those of `without`, for the commit that is being made."""
        self._staged += (stored := [one for one in chunks if self._place_in_memory(one[0]) is None])
        self._freeing |= set(map(_LAST, stored))
        self._services.journal.note(self)

    def free(self, dedup_id: str, ids: Collection[int], chunks: Chunks) -> None:
        self._replace_in_memory(chunks)
        self._drop([entry_of(dedup_id, id_) for id_ in ids])

    async def sweep(self) -> None:
        """Take a step of letting go of the ids that are past the window, and whose messages have left."""
        now, window = self._services.runtime.now(), self._backlog.settings.dedup_window
        chunks, size = await self._from(self._sweeping, self._page), 0
        old: Chunks = []
        for last, chunk in chunks:
            if chunk.arrived + window > now or size > _STEP_ENTRIES * ENTRY:
                break
            old.append((last, chunk))
            size += len(chunk.entries)
        if not old:
            self._end_sweep(now, chunks[0][1].arrived + window if chunks else now if self._sweeping else inf)
            return
        times = {
            id_: (chunk.arrived, 0.0) for _, chunk in old for id_ in _ids_in(chunk) if chunk.dues.get(id_, 0) <= now
        }
        gone = times.keys() - (await find(self._backlog, self._pager, times, now)).keys()
        for last, chunk in old:
            if entries := [entry for entry in entries_in(chunk.entries) if id_in(entry) in gone]:
                self._drop(entries)
                self._replace(last, _without(chunk, gone))
        self._sweeping = old[-1][0] + 1
        if gone and self._index.has_ids and not await self._services.journal.sync():
            self._end_sweep(now, now)

    async def remove_all(self) -> bool:
        """False if the disk is too full for that."""
        self._table, self._in_memory, journal = IdTable(), [], self._services.journal
        self._recount()
        while self._index.has_ids and await journal.sync():
            if not (chunks := await self._stored(0, self._page)):
                return True
            for last, _ in chunks:
                journal.define(ids_key(self._index.number, last), None, added=0)
        return not self._index.has_ids

    # The rest.

    def _end_sweep(self, now: float, more_at: float) -> None:
        self._sweeping, self.next_sweep = 0, max(more_at, now + self._period)
        if self._table.count or self._staged or self._index.has_ids:
            self.next_sweep = min(self.next_sweep, now + self._backlog.settings.dedup_window + self._period)

    def _take(self, last: int, arrived: float, entries: list[bytes]) -> None:
        for entry in entries:
            self._table.add(entry)
        marks, close = self._marks, self._backlog.settings.dedup_window / _MARKS_IN_WINDOW
        at = bisect_right(marks, last, key=_LAST)
        # A mark that is close behind the one before it is moved on, and not followed by another.
        if at and 0 <= arrived - self._marked_at < close and marks[at - 1][1] >= self._marked_at:
            marks[at - 1] = last, max(arrived, marks[at - 1][1])
        else:
            marks.insert(at, (last, max(arrived, marks[at - 1][1]) if at else arrived))
            self._marked_at = arrived
        self._recount()

    def _drop(self, entries: Iterable[bytes]) -> None:
        for entry in entries:
            self._table.remove(entry)
        self._recount()

    def _recount(self) -> None:
        change = self._table.count * ID_COST + len(self._in_memory) * _CHUNK_COST - self._cost
        self._cost += change
        self._services.memory.reserve(change)
        self._services.id_bytes.add(change)

    def _place_in_memory(self, last: int) -> int | None:
        at = bisect_right(self._in_memory, last, key=_LAST) - 1
        return at if at >= 0 and self._in_memory[at][0] == last else None

    def _replace_in_memory(self, chunks: Chunks) -> None:
        for last, chunk in chunks:
            if (at := self._place_in_memory(last)) is not None:
                self._in_memory[at : at + 1] = [(last, chunk)] * bool(chunk.entries)

    def _replace(self, last: int, chunk: Chunk) -> None:
        if self._place_in_memory(last) is None:
            self._services.journal.define(ids_key(self._index.number, last), chunk if chunk.entries else None, added=0)
        self._replace_in_memory([(last, chunk)])
        self._recount()

    async def _holding(self, ids: Collection[int]) -> Chunks:
        chunks: Chunks = []
        for id_ in sorted(ids):
            if not chunks or id_ > chunks[-1][0]:
                chunks += await self._from(id_, 1)
        return chunks

    async def _from(self, start: int, most: int) -> Chunks:
        stored, at = await self._stored(start, most), bisect_right(self._in_memory, start - 1, key=_LAST)
        return sorted(stored + self._in_memory[at : at + most], key=_LAST)[:most]

    async def _stored(self, start: int, most: int) -> Chunks:
        reader, number, chunks = self._services.reader, self._index.number, Chunks()
        if not self._index.has_ids:
            return chunks
        async with reader.turns:
            rows = await reader.thread.call(
                reader.thread.store.scan, ids_key(number, start), ids_key(number + 1, 0), most
            )
        for key, sealed in rows:
            try:
                chunk = records.unseal_chunk(key, sealed)
            except Damaged:
                log.error("corrupt_ids", queue=self._name, effect="a repeat of some messages would be taken")
                self._services.journal.define(key, None, added=0)
                chunk = Chunk(0, b"", {})
            chunks.append((int.from_bytes(key[-8:]), chunk))
        if size := sum(len(chunk.entries) for _, chunk in chunks):
            self._page = max(1, min(_STEP_CHUNKS, 4 * self._page, _STEP_ENTRIES * ENTRY * len(chunks) // size))
        return chunks


def _ids_in(chunk: Chunk) -> list[int]:
    return list(map(id_in, entries_in(chunk.entries)))


def _without(chunk: Chunk, ids: Collection[int]) -> Chunk:
    entries = b"".join([entry for entry in entries_in(chunk.entries) if id_in(entry) not in ids])
    return Chunk(chunk.arrived, entries, {id_: due for id_, due in chunk.dues.items() if id_ not in ids})
