"""Which of a stream's segments may hold a key.

The stream is indexed in *blocks* of segments, after they are stored, so a publish never waits for it. A full
block is written as one row for each *bucket* of terms that it has, so a term's rows lie together however long
the stream is. The newest block is in memory only. All of it can be made again from the messages.

The stream's worker makes every call that awaits.
"""

import asyncio
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import chain, pairwise, takewhile
from operator import attrgetter

import msgspec

from hanmq.broker.persist import records
from hanmq.broker.persist.index import Index
from hanmq.broker.persist.pager import Pager
from hanmq.broker.persist.records import KEYS, Damaged, key_of, keys_key
from hanmq.broker.queues.services import Services
from hanmq.core.log.segment import Segment
from hanmq.core.routing.selector import EVERY_TERM, terms_of
from hanmq.log import log
from hanmq.storage.base import Row

BLOCK_WEIGHT, BLOCK_SEGMENTS, _BLOCK_TERMS = 8 * 2**20, 4096, 32768
_DUE = 1 / 4
_BUCKETS = 256
_HEAD = _BUCKETS
"""In place of a bucket, for the row that says where a block begins and which buckets it has."""
_BLOCKS_AT_ONCE = 128
_UNSTORED_BLOCKS = 8
_ROWS_AT_ONCE = 1024
_ENOUGH = 256
_TERM_COST, _LISTING_COST = 200, 8
_START, _END = attrgetter("start"), attrgetter("end")
_decode_offsets = msgspec.msgpack.Decoder(list[int]).decode


class _Block(msgspec.Struct, eq=False):
    start: int
    end: int
    listed: defaultdict[int, list[int]] | None
    """For each term, the last ids of its segments, less `start`. None once only the store has them."""
    buckets: int = 0
    """A bit for each that has a row."""
    weight: int = 0
    cost: int = 0
    closed: bool = False
    stored: asyncio.Future[bool] | None = None


class KeyIndex:
    def __init__(self, services: Services, name: str, index: Index, pager: Pager) -> None:
        self._services, self._name, self._index, self._log, self._pager = services, name, index, index.log, pager
        self._blocks: list[_Block] = []
        self._loaded = self._broken = False
        self._gone_at_start = self._log.gone
        self._unindexed = 0.0
        """What has come since it was last up to date, in blocks."""

    @property
    def end(self) -> int:
        """Every message below this id is indexed."""
        return max(self._blocks[-1].end if self._blocks else 0, self._log.gone + 1)

    @property
    def due(self) -> bool:
        """Whether it has something to do though nobody is searching."""
        if not self._loaded:
            return bool(self._unindexed) or self._log.gone > self._gone_at_start
        return self._unindexed >= _DUE or bool(self._blocks and self._blocks[0].end <= self._log.gone + 1)

    def count(self, segment: Segment) -> None:
        # An earlier run may have left nearly a block, so the first to come is reason enough.
        self._unindexed += max(segment.weight / BLOCK_WEIGHT, 1 / BLOCK_SEGMENTS) if self._loaded else _DUE

    async def tidy(self, end: int) -> None:
        await self._load()
        for block in list(takewhile(lambda block: block.end <= self._log.gone + 1, self._blocks[:4])):
            self._drop(block)
        if self._unindexed >= _DUE:
            await self.advance(end)

    async def advance(self, end: int) -> None:
        """Index the messages below an id, or as many as fill a block."""
        self._services.room.withdraw(self._give_way)
        await self._load()
        await self._let_go_of_stored()
        while (start := self.end) < end:
            if not self._blocks or self._blocks[-1].closed or self._blocks[-1].end < start:
                self._close()
                self._blocks.append(_Block(start, start, defaultdict(list)))
            block = self._blocks[-1]
            if not (segments := await self._pager.load_from(start)):
                block.end = end
            for segment in segments:
                if self._add(block, segment):
                    self._close()
                    return
        self._unindexed = 0.0
        if self._index.durable:
            self._services.room.offer(self._give_way)

    async def find(self, terms: Collection[int], low: int, high: int, *, backward: bool) -> tuple[list[int], int]:
        """The last ids of some segments that have one of the terms, nearest first, and the id that it came to."""
        blocks, buckets = self._blocks, {term % _BUCKETS for term in terms}
        first, last = bisect_right(blocks, low, key=_END), bisect_left(blocks, high, key=_START)
        most = max(4, _BLOCKS_AT_ONCE // len(buckets))
        chosen = blocks[max(first, last - most) : last][::-1] if backward else blocks[first : min(last, first + most)]
        if chosen and chosen[0].listed is not None:
            chosen = list(takewhile(lambda block: block.listed is not None, chosen))
        rows = await self._read([block for block in chosen if block.listed is None], buckets)
        found: list[int] = []
        reached = high if backward else low
        try:
            for block in chosen:
                if len(found) >= _ENOUGH:
                    break
                if offsets := set(self._offsets(block, terms, rows)):
                    lasts = sorted(map(block.start.__add__, offsets), reverse=backward)
                    found += [last for last in lasts if low <= last < high]
                reached = block.start if backward else block.end
        except Damaged:
            self._broken, self._loaded = True, False
            self._forget()
        return found, reached

    async def remove_all(self) -> bool:
        """False if the disk is too full for that."""
        self._forget()
        start, end = key_of(KEYS, self._index.number), key_of(KEYS, self._index.number + 1)
        while self._index.durable and await self._services.journal.sync():
            if not (rows := await self._scan((start, end))):
                return True
            for key, _ in rows:
                self._services.journal.define(key, None, added=0)
        return not self._index.durable

    # Making blocks.

    def _add(self, block: _Block, segment: Segment) -> bool:
        """Returns whether that has filled the block."""
        listed, offset = block.listed, segment.end - 1 - block.start
        assert listed is not None
        block.end = segment.end
        keys, known = set(segment.batch.keys if segment.batch else [""]), len(listed)
        for term in (terms := set(chain.from_iterable(map(terms_of, keys)))):
            listed[term].append(offset)
        self._charge(block, _TERM_COST * (len(listed) - known) + _LISTING_COST * (4 + len(terms)))
        block.weight += segment.weight
        # A start must read the open block again, so it is kept short unless it has many rows to write.
        most = BLOCK_WEIGHT if len(listed) > _BUCKETS else BLOCK_WEIGHT // 2
        return block.weight >= most or len(listed[EVERY_TERM]) >= BLOCK_SEGMENTS or len(listed) >= _BLOCK_TERMS

    def _close(self) -> None:
        if not self._blocks or (block := self._blocks[-1]).closed:
            return
        block.closed = True
        if self._index.durable and block.listed is not None and block.end > self._log.gone + 1:
            rows: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
            for term, offsets in block.listed.items():
                rows[term % _BUCKETS][term] = offsets
            block.buckets = sum(1 << bucket for bucket in rows)
            for bucket, row in (*rows.items(), (_HEAD, (block.start, block.buckets.to_bytes(_BUCKETS // 8)))):
                self._services.journal.define(keys_key(self._index.number, bucket, block.end), row, added=0)
            block.stored = self._services.journal.sync()

    async def _let_go_of_stored(self) -> None:
        """It waits for the store only if that is far behind, or indexing could not keep up with publishers."""
        recent = takewhile(lambda block: block.listed is not None, reversed(self._blocks))
        written = [(block, block.stored) for block in recent if block.stored]
        if len(written) > _UNSTORED_BLOCKS:
            await written[-1][1]
        for block, stored in reversed(written):  # oldest first, so that those in memory stay the newest
            if stored.done() and stored.result():
                self._charge(block, -block.cost)
                block.listed = block.stored = None
            elif stored.done():
                block.stored = self._services.journal.sync()
            if block.stored:
                break

    def _drop(self, block: _Block) -> None:
        self._blocks.remove(block)
        self._charge(block, -block.cost)
        for bucket in range(_HEAD + 1) if block.buckets else ():
            if bucket == _HEAD or block.buckets >> bucket & 1:
                self._services.journal.define(keys_key(self._index.number, bucket, block.end), None, added=0)

    def _give_way(self) -> None:
        if self._blocks and not self._blocks[-1].closed:
            self._drop(self._blocks[-1])

    def _forget(self) -> None:
        self._services.room.withdraw(self._give_way)
        while self._blocks:
            self._charge(block := self._blocks.pop(), -block.cost)

    def _charge(self, block: _Block, cost: int) -> None:
        block.cost += cost
        self._services.memory.reserve(cost)

    # Reading them back.

    async def _load(self) -> None:
        """Read where the stored blocks lie. If any is damaged or missing, the stream is indexed anew."""
        if self._loaded:
            return
        number, blocks = self._index.number, list[_Block]()
        start, end = keys_key(number, _HEAD, 0), keys_key(number, _HEAD + 1, 0)
        try:
            while self._index.durable and not self._broken and (rows := await self._scan((start, end))):
                for key, sealed in rows:
                    begins, buckets = records.unseal_block(key, sealed)
                    blocks.append(_Block(begins, int.from_bytes(key[-8:]), None, int.from_bytes(buckets), closed=True))
                start = rows[-1][0] + b"\0"
        except Damaged:
            self._broken = True
        floor = self._log.gone + 1
        edges = pairwise([_Block(0, floor, None), *(block for block in blocks if block.end > floor)])
        if self._broken or any(later.start > earlier.end for earlier, later in edges):
            log.warning("key_index_rebuilt", queue=self._name, effect="no message is lost")
            await self.remove_all()
            blocks, self._unindexed = [], _DUE
        self._blocks, self._loaded, self._broken = blocks, True, False

    async def _read(self, blocks: list[_Block], buckets: set[int]) -> dict[bytes, bytes]:
        ranges = []
        for bucket in buckets:
            if ends := [block.end for block in blocks if block.buckets >> bucket & 1]:
                ranges.append([keys_key(self._index.number, bucket, end) for end in (min(ends), max(ends) + 1)])
        return dict(await self._scan(*ranges)) if ranges else {}

    def _offsets(self, block: _Block, terms: Collection[int], rows: dict[bytes, bytes]) -> Iterable[int]:
        for term in terms:
            if block.listed is not None:
                yield from block.listed.get(term, ())
            elif block.buckets >> (bucket := term % _BUCKETS) & 1:
                key = keys_key(self._index.number, bucket, block.end)
                if offsets := records.unseal_bucket(key, rows.get(key)).get(term):
                    yield from _decode_offsets(offsets)

    async def _scan(self, *ranges: Sequence[bytes]) -> list[Row]:
        """The first rows in each range of keys."""
        thread = self._services.reader.thread
        async with self._services.reader.turns:
            return await thread.call(
                lambda: [row for start, end in ranges for row in thread.store.scan(start, end, _ROWS_AT_ONCE)]
            )
