"""Which of each producer's numbered messages have been accepted, so that one that is sent again is stored once.

They are stored in the messages' own commit. One row holds all producers that have sent lately, so that a commit
costs the same however many share it. Once enough of it has been written in vain, each gets a row of its own.
"""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b

from hanmq.broker.persist import records
from hanmq.broker.persist.journal import Journal
from hanmq.broker.persist.records import PRODUCER, RECENT_PRODUCERS, Damaged, seal
from hanmq.broker.runtime import Runtime
from hanmq.core.ranges import Ranges
from hanmq.log import log
from hanmq.protocol.batch import Span
from hanmq.storage import Change, Store
from hanmq.storage.base import rows_under

IDLE_FOR = 3600.0
MOST_PRODUCERS = 100_000
_MOST_SPANS = 4096
_ROW_COST = 64
"""A row of its own costs a producer as much as being written this often in the shared one."""
_FORGOTTEN_AT_ONCE = 4


class Producer:
    __slots__ = ("accepted", "has_row", "holders", "key", "newest_line", "recent", "seen", "used_at")

    def __init__(self, key: bytes) -> None:
        self.key, self.accepted = key, Ranges()
        self.seen = 0
        """Above every number that has come, accepted or not."""
        self.used_at, self.newest_line = 0.0, 0
        self.has_row = self.recent = False
        self.holders = 0


def producer_key(*names: str) -> bytes:
    return blake2b(records.encode(names), digest_size=16).digest()


def read_producers(store: Store) -> dict[bytes, Producer]:
    producers: dict[bytes, Producer] = {}
    for kind in (PRODUCER, RECENT_PRODUCERS):
        for row in rows_under(store, kind):
            stored = None
            with suppress(Damaged):
                stored = records.unseal_producers(*row)
            if stored is None:
                log.error("corrupt_producers", effect="a message that is sent again now may be stored twice")
            for key, edges in (stored or {}).items():
                producer = producers.setdefault(key, Producer(key))
                producer.accepted.add_all(list(zip(edges[::2], edges[1::2])))
                producer.seen = max(producer.seen, *edges, 0)
                producer.has_row, producer.recent = producer.has_row or kind == PRODUCER, kind != PRODUCER
    return producers


class Producers:
    def __init__(self, runtime: Runtime, journal: Journal, stored: dict[bytes, Producer]) -> None:
        self._runtime, self._journal = runtime, journal
        self._all = OrderedDict(stored)
        """Those used longest ago come first. Only time in which a broker runs counts."""
        self._started = runtime.tick()
        self._recent = {key: one.accepted.edges for key, one in stored.items() if one.recent}
        self._open: list[tuple[Producer, Sequence[Span]]] = []
        self._staged: list[tuple[Producer, Sequence[Span]]] = []
        self._spread, self._wasted = False, 0

    def hold(self, key: bytes) -> Producer:
        """It is not forgotten until an hour after its `release`."""
        if (producer := self._all.get(key)) is None:
            self._forget_idle(self._runtime.tick() - self._started)
            producer = self._all[key] = Producer(key)
        producer.holders += 1
        return producer

    def release(self, producer: Producer) -> None:
        producer.holders -= 1
        producer.used_at = self._runtime.tick() - self._started
        self._all.move_to_end(producer.key)

    def accept(self, producer: Producer, spans: Sequence[Span], *, commits: bool) -> None:
        """With `commits`, the messages are in the transfer whose staging calls `stage` next."""
        accepted = producer.accepted
        for start, end in spans:
            accepted.add(start, end)
        if accepted.span_count > _MOST_SPANS:
            accepted.remove(0, accepted.edges[-_MOST_SPANS])
        if commits:
            self._open.append((producer, spans))

    def save(self, producer: Producer) -> None:
        """With no message. None of its own may be waiting for a commit."""
        producer.has_row = True
        self._journal.define(PRODUCER + producer.key, {producer.key: producer.accepted.edges}, added=0)

    def stage(self) -> None:
        if self._open and self._journal.durable:
            self._staged = self._open
            self._journal.note(self)
        self._open = []

    def write(self, change: Change, budget: int, *, payloads: bool) -> int:
        recent = self._recent
        for producer, _ in self._staged:
            recent[producer.key] = producer.accepted.edges
        self._wasted += max(0, len(recent) - len(self._staged))
        self._spread = self._wasted > _ROW_COST * len(recent)
        for key, edges in recent.items() if self._spread else ():
            if key in self._all:
                self._all[key].has_row = True
                change.rows[PRODUCER + key] = seal(PRODUCER + key, {key: edges})
        change.rows[RECENT_PRODUCERS] = None if self._spread else seal(RECENT_PRODUCERS, recent)
        return 0

    def written(self, *, stored: bool) -> bool:
        for producer, spans in () if stored else self._staged:
            producer.accepted.remove_all(spans)
        if stored and self._spread:
            self._recent, self._wasted = {}, 0
        self._staged = []
        return False

    def _forget_idle(self, now: float) -> None:
        for _ in range(min(_FORGOTTEN_AT_ONCE, len(self._all))):
            oldest = next(iter(self._all.values()))
            if oldest.holders:
                self._all.move_to_end(oldest.key)
            elif now - oldest.used_at > IDLE_FOR or len(self._all) >= MOST_PRODUCERS:
                del self._all[oldest.key]
                self._recent.pop(oldest.key, None)
                if oldest.has_row:
                    self._journal.define(PRODUCER + oldest.key, None, added=0)
