"""Reads one log back from the store: entries first, and then the payloads of those that are wanted.

Its queue's worker makes every call, so no two overlap.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from math import inf

import msgspec

from hanmq.broker.persist import records
from hanmq.broker.persist.index import Index
from hanmq.broker.persist.records import Damaged, Entry
from hanmq.broker.persist.thread import StoreThread
from hanmq.core.log.memory import ENTRY_COST, Memory
from hanmq.core.log.segment import BLANK, LANE, SOON, Origin, Segment, Stored, lane_of
from hanmq.core.ranges import END, Ranges
from hanmq.log import log
from hanmq.protocol.batch import NO_EXTRAS, Span, count_of, spans_of

WINDOW_WEIGHT = 4 * 2**20
WINDOW_SEGMENTS = 1024
_SCANS_AT_ONCE = 32
_NEAR = 8


class Reader:
    """What all pagers share."""

    def __init__(self, thread: StoreThread, memory: Memory) -> None:
        self.thread, self.memory = thread, memory
        self.turns = asyncio.Semaphore(2)  # a commit waits behind the reads that came before it
        self.paging: set[object] = set()

    @property
    def window(self) -> int:
        return min(WINDOW_WEIGHT, self.memory.cache_limit // (4 * len(self.paging) + 4))


class Pager:
    __slots__ = ("_index", "_loading", "_log", "_name", "_on_loss", "_reader")

    def __init__(self, reader: Reader, name: str, index: Index, on_loss: Callable[[Segment | None, int], None]) -> None:
        """`on_loss` gets a segment whose payload is damaged, or a count of messages whose rows are gone."""
        self._reader, self._index, self._log, self._on_loss = reader, index, index.log, on_loss
        self._name, self._loading = name, Ranges()
        self._log.pin(self._loading)

    def rest(self) -> None:
        self._reader.paging.discard(self)

    async def read_entries(self, start: int, limit: int = WINDOW_SEGMENTS) -> None:
        """Those of the unread stretch at a position. They stay in memory until the caller next awaits."""
        await self._read_stretches({start: max(1, min(limit, self._most_entries))})

    @property
    def _most_entries(self) -> int:
        return max(1, self._reader.memory.cache_limit // (4 * ENTRY_COST))

    async def _read_stretches(self, limits: dict[int, int]) -> None:
        """The same at several positions, in one call to the store."""
        async with self._reader.turns:
            spans = [(*self._log.unread.span_from(start), limit) for start, limit in limits.items()]
            if not (spans := [span for span in spans if span[0] < END]):
                return
            # A commit may end between the scan and what follows it. What that adds here must stay in memory.
            outdated = self._index.outdated()
            for start, end, _ in spans:
                self._loading.add(start, end)
            scanned = await self._reader.thread.call(lambda: [self._scan(*span) for span in spans])
            self._loading.remove(0, END)
        outdated, count = outdated | self._index.outdated(), 0
        for (start, end, _), (entries, more) in zip(spans, scanned):
            current = [entry for entry in entries if entry[0].stored and entry[0].stored.record not in outdated]
            count += len(current)
            if lost := self._log.restore((start, entries[-1][0].end if more and entries else end), current):
                self._index.correct(lane_of(start), lost)
                if lost.count > 0:
                    self._on_loss(None, lost.count)
        self._reader.memory.trim(count)

    async def read_timers(self, now: float) -> None:
        """Read the entries of the unread segments whose timers are due."""
        timers, number = self._log.timers, self._index.number
        bounds = records.timer_key(number, *timers.take_unread()), records.key_of(records.TIMER, number + 1)
        async with self._reader.turns:
            rows = await self._reader.thread.call(self._reader.thread.store.scan, *bounds, WINDOW_SEGMENTS)
        listed = [records.read_timer_key(key) for key, _ in rows]
        due = [position for when, position in listed[: WINDOW_SEGMENTS - 1] if when <= now]
        if len(due) < len(listed):
            timers.unread_from(*listed[len(due)])
        # With one TTL for all, timers come in the order of the log, and one read serves many.
        for run in _ascending_runs(due):
            for count, position in enumerate(run):
                if position in self._log.unread:
                    await self.read_entries(position, len(run) - count)

    async def read_ahead(self, start: int) -> None:
        """Load a window of one lane. Reaching its start calls for the next, so a reader never waits."""
        self._reader.paging.add(self)
        if segments := await self.load_from(start):
            segments[0].read_ahead = segments[-1].end

    async def load_from(self, start: int) -> list[Segment]:
        end, room = lane_of(start) + LANE, self._reader.window
        while isinstance(found := self._log.first(start, end), int):
            await self.read_entries(found)
        segments: list[Segment] = []
        while isinstance(found, tuple) and len(segments) < WINDOW_SEGMENTS and (room > 0 or not segments):
            segments.append(found[0])
            room -= found[0].weight + 2 * ENTRY_COST
            found = self._log.first(found[0].end, end)
        await self.load(segments)
        return segments

    async def load_at(self, positions: Sequence[int]) -> list[Segment | None]:
        """The segment, if there is one, at each of the first few of some scattered positions in MAIN."""
        log, positions = self._log, positions[: self._most_entries]
        if unread := [position for position in positions if position in log.unread]:
            await self._read_stretches(_stretches(unread, self._most_entries))
        while positions[0] in log.unread:
            await self.read_entries(positions[0], 1)
        found: list[Segment | None] = []
        room = self._reader.window
        for position in positions:
            if isinstance(piece := log.first(position, position + 1), int) or (found and room <= 0):
                break
            found.append(segment := piece[0] if piece else None)
            room -= segment.weight + 2 * ENTRY_COST if segment else 0
        await self.load(list(dict.fromkeys(filter(None, found))))
        return found

    async def load(self, segments: list[Segment], keeping: Sequence[Segment] = ()) -> None:
        """Bring segments' batches into memory. They stay until the caller next awaits; damaged ones are reported.

        The entries of `keeping` stay in memory too.
        """
        reader, tried = self._reader, set[Segment]()
        self._loading.add_all(sorted([(segment.first, segment.end) for segment in {*segments, *keeping}]))
        batches = {segment: segment.batch for segment in segments if segment.batch}
        try:
            if missing := {s.stored.record: s for s in segments if s.stored and s.left and s.batch is None}:
                async with reader.turns:
                    payloads = await reader.thread.call(reader.thread.store.read, list(missing))
                for record, segment in missing.items():
                    with suppress(Damaged):
                        batches[segment] = records.unseal_payload(b"%d" % record, payloads.pop(record, None)).batch
                tried.update(missing.values())
            for segment in segments:
                if segment.left and segment in batches:
                    self._log.fill(segment, batches[segment])
                elif segment.left and segment in tried:
                    self._index.keep_payload(segment)
                    self._on_loss(segment, 0)
            reader.memory.trim(len(segments))
        finally:
            self._loading.remove(0, END)

    # The rest runs in the store's thread.

    def _scan(self, low: int, high: int, limit: int) -> tuple[list[tuple[Segment, list[Span]]], bool]:
        """The entries, and whether there may be more. A row that cannot be used shows in the counts."""
        entries: list[tuple[Segment, list[Span]]] = []
        start, end = (records.segment_bound(self._index.number, position) for position in (low, high))
        while True:
            rows = self._reader.thread.store.scan(start, end, limit)
            for key, sealed in rows:
                with suppress(Damaged):
                    last, record = records.read_segment_key(key)
                    entries.append(_segment(self._entry(key, sealed, last, record), last, record))
            if entries or len(rows) < limit:
                return entries, len(rows) == limit
            start = rows[-1][0] + b"\0"

    def _entry(self, key: bytes, sealed: bytes, last: int, record: int) -> Entry:
        with suppress(Damaged):
            return records.unseal_entry(key, sealed)
        payload = records.unseal_payload(b"%d" % record, self._reader.thread.store.read([record]).get(record))
        batch, extras = payload.batch, payload.batch.extras or NO_EXTRAS
        left = spans_of([index for index, kind in enumerate(batch.kinds) if kind != BLANK])
        origin = msgspec.msgpack.decode(payload.origin)
        entry = Entry(len(batch), left, *batch.measure(), arrived=inf, due=max(extras.dues or [0]))
        entry.origin = msgspec.convert(origin, Origin) if isinstance(origin, dict) else None
        entry.id_range = (min(extras.ids), max(extras.ids) + 1) if extras.ids else None
        entry.expiry = min(extras.expiries) if extras.expiries else None
        entry.grouped = any(extras.groups or ())
        entry.timer = entry.expiry if last < SOON else None
        # The messages are sound. Only their acks and attempts are lost, so some may be delivered again.
        log.error("corrupt_entry_rebuilt", queue=self._name, messages=count_of(left), record=record)
        return entry


def _stretches(positions: list[int], most: int) -> dict[int, int]:
    """Where to read, and how many entries, for the first of some positions. Those that lie near share a read."""
    stretches: list[list[int]] = []
    for position in positions:
        if stretches and abs(position - stretches[-1][-1]) <= _NEAR:
            most -= abs(position - stretches[-1][-1])
            stretches[-1].append(position)
        elif len(stretches) < _SCANS_AT_ONCE:
            most -= 1
            stretches.append([position])
        else:
            break
        if most <= 0:
            break
    return {min(stretch): min(WINDOW_SEGMENTS, max(stretch) + 1 - min(stretch)) for stretch in stretches}


def _ascending_runs(numbers: list[int]) -> list[list[int]]:
    edges = [at for at in range(1, len(numbers)) if numbers[at] < numbers[at - 1]]
    return [numbers[start:end] for start, end in pairwise([0, *edges, len(numbers)])]


def _segment(entry: Entry, last: int, record: int) -> tuple[Segment, list[Span]]:
    first, count = last + 1 - entry.length, count_of(entry.left)
    expiry, timer = (inf if when is None else when for when in (entry.expiry, entry.timer))
    segment = Segment(first, last + 1, count, entry.size, entry.weight, entry.arrived, entry.origin, None)
    segment.id_range, segment.due, segment.expiry, segment.timer = entry.id_range, entry.due, expiry, timer
    segment.failures, segment.in_store = entry.failures, True
    segment.grouped, segment.pauses = entry.grouped, entry.pauses
    segment.stored = Stored(record, last + 1, timer, segment.tally(count, entry.size))
    return segment, [(first + start, first + end) for start, end in entry.left]
