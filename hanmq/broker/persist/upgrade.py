"""Converts format 1 to format 2, in commits that each leave the store whole, so it can go on after any stop.

The definitions go first, in one commit. Then each step turns some old entries into new rows. A payload
stays as it is unless its messages need columns for a TTL, a delay, a retry or an origin.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import inf
from typing import Any

from msgspec import Struct

from hanmq.broker.persist import records
from hanmq.broker.persist.index import tally_in, write_entry
from hanmq.broker.persist.records import Bound, Counts, Damaged, Root, Unsealer, key_of, seal
from hanmq.core.log.segment import Origin, Reason, Segment
from hanmq.core.log.tail import Tail
from hanmq.core.ranges import Ranges
from hanmq.log import log
from hanmq.protocol.batch import Batch, Span, count_of, join
from hanmq.protocol.bindings import Binding, Kind
from hanmq.storage import Change, StorageFull, Store
from hanmq.storage.base import OLD_DEFINITION, OLD_ENTRY, Row, StorageUnfit, rows_under

_STEP_ROWS = 4096
_STEP_WEIGHT = 8 * 2**20


class _Queue(Struct, tag="queue"):
    settings: dict[str, Any]
    bindings: dict[Binding, bool]
    configured: bool = False
    templated: bool = False


class _Exchange(Struct, tag="exchange"):
    kind: Kind


class _IdCeiling(Struct, tag="id-ceiling"):
    above_every_id: int


class _Entry(Struct, array_like=True, gc=False):
    queue: str
    first: int
    end: int
    left: list[Span]
    size: int
    weight: int
    arrived: float
    due: float
    expiry: float | None
    origin: tuple[Reason, str, int, str, str] | None
    """The reason, queue, attempts, error and exchange."""
    retries: dict[int, tuple[int, float]] | None
    """For each message that has failed: how many times, and when it is next due."""
    damaged: bool


class _Payload(Struct, array_like=True, gc=False):
    entry: _Entry
    batch: Batch


_unseal_definition: Unsealer[_Queue | _Exchange | _IdCeiling] = Unsealer(_Queue | _Exchange | _IdCeiling)
_unseal_entry: Unsealer[_Entry] = Unsealer(_Entry)
_unseal_payload: Unsealer[_Payload] = Unsealer(_Payload)


def upgrade(store: Store) -> int:
    """Returns how many messages were found damaged."""
    definitions = list(rows_under(store, OLD_DEFINITION))
    if not (definitions or any(rows_under(store, OLD_ENTRY))):
        return 0
    if any(key == OLD_DEFINITION + records.INCOMPLETE for key, _ in definitions):
        raise StorageUnfit("A `hanmq migrate` into this storage was interrupted. Run it again.")
    log.info("upgrading_storage", to_format=2)
    try:
        if definitions:
            store.commit(_definitions(store, definitions))
        return _Entries(store).convert()
    except StorageFull as error:
        raise StorageUnfit(
            f"{error} The storage is being converted to format 2, and nothing is lost. Free some space and start again."
        ) from None


def _definitions(store: Store, old: list[Row]) -> Change:
    numbers = (int(key[len(OLD_ENTRY) :]) for key, _ in rows_under(store, OLD_ENTRY))
    root, change = Root(1, last_number=max(numbers, default=0)), Change()

    def define(kind: bytes, value: object) -> int:
        root.last_number += 1
        root.definitions += 1
        change.rows[key_of(kind, root.last_number)] = seal(key_of(kind, root.last_number), value)
        return root.last_number

    for key, sealed in old:
        change.rows[key], place = None, key[len(OLD_DEFINITION) :]
        definition, name = _unseal_definition(place, sealed), place.decode().partition("/")[2]
        if isinstance(definition, _IdCeiling):
            root.id_ceiling = definition.above_every_id
        elif isinstance(definition, _Exchange):
            define(records.DEFINITION, records.ExchangeDefinition(name, definition.kind))
        else:
            configured, templated = definition.configured, definition.templated
            by_admin = configured or (any(definition.bindings.values()) and not templated)
            queue = records.QueueDefinition(name, definition.settings, None if by_admin else "", configured, templated)
            number = define(records.DEFINITION, queue)
            change.rows[key_of(records.COUNTS, number)] = seal(key_of(records.COUNTS, number), Counts())
            for binding, given_by_admin in definition.bindings.items():
                define(records.BINDING, Bound(number, binding, given_by_admin))
    change.rows[records.ROOT] = seal(records.ROOT, root)
    return change


class _Entries:
    def __init__(self, store: Store) -> None:
        self._store, self._now, self._lost = store, time.time(), 0
        roots = [records.unseal_root(*row) for row in rows_under(store, records.ROOT)]
        definitions = [(key, records.unseal_definition(key, data)) for key, data in rows_under(store, b"d")]
        self._root = roots[0] if roots else Root()
        self._numbers = {
            d.name: int.from_bytes(key[1:]) for key, d in definitions if type(d) is records.QueueDefinition
        }
        self._counts = {int.from_bytes(row[0][1:]): records.unseal_counts(*row) for row in rows_under(store, b"c")}

    def convert(self) -> int:
        entries = self._decoded()
        while step := list(self._some(entries)):
            self._store.commit(self._convert(step))
        return self._lost

    def _decoded(self) -> Iterator[tuple[int, _Entry | None]]:
        for key, sealed in rows_under(self._store, OLD_ENTRY):
            record = int(key[len(OLD_ENTRY) :])
            try:
                yield record, _unseal_entry(b"%d" % record, sealed)
            except Damaged:
                payload = self._payload(record, self._store.read([record]))
                count = payload and len(payload.batch)
                log.error("corrupt_entry_rebuilt" if payload else "corrupt_record", messages=count, record=record)
                self._lost += not payload
                yield record, payload.entry if payload else None

    def _some(self, entries: Iterator[tuple[int, _Entry | None]]) -> Iterator[tuple[int, _Entry | None]]:
        weight = 0
        for record, entry in islice(entries, _STEP_ROWS):
            yield record, entry
            weight += entry.weight if entry and self._needs_columns(entry) else 0
            if weight >= _STEP_WEIGHT:
                return

    def _needs_columns(self, entry: _Entry) -> bool:
        return bool(entry.expiry is not None or entry.origin or entry.retries or entry.due > self._now)

    def _convert(self, step: list[tuple[int, _Entry | None]]) -> Change:
        change = Change({OLD_ENTRY + b"%020d" % record: None for record, _ in step})
        sound = [(record, entry) for record, entry in step if entry and not entry.damaged]
        payloads = self._store.read([record for record, entry in sound if self._needs_columns(entry)])
        waiting: defaultdict[tuple[int, Origin | None], list[tuple[Batch, float]]] = defaultdict(list)
        for record, entry in sound:
            if not entry.left:
                change.payloads[record] = None
                continue
            if (queue := self._numbers.get(entry.queue)) is None:
                raise StorageUnfit(f"The stored definition of the queue {entry.queue!r} is missing. Restore a backup.")
            segment = Segment(entry.first, entry.end, count_of(entry.left), entry.size, entry.weight, entry.arrived)
            if not self._needs_columns(entry):
                self._store_segment(change, queue, record, segment, entry.left)
            elif payload := self._payload(record, payloads):
                left, later = self._add_columns(segment, entry, payload.batch)
                change.payloads[record] = None
                self._store_segment(change, queue, record, segment, left)
                waiting[queue, segment.origin] += [(later, entry.arrived)] if later else []
            else:
                log.error("corrupt_record", queue=entry.queue, messages=segment.left, record=record)
                self._lost += segment.left
        for (queue, origin), parts in waiting.items():
            self._park(change, queue, origin, parts)
        for queue in {self._numbers[entry.queue] for _, entry in sound if entry.left}:
            change.rows[key_of(records.COUNTS, queue)] = seal(key_of(records.COUNTS, queue), self._counts[queue])
        change.rows[records.ROOT] = seal(records.ROOT, self._root)
        return change

    def _add_columns(self, segment: Segment, entry: _Entry, batch: Batch) -> tuple[list[Span], Batch | None]:
        """Returns what stays in the segment, and the messages that are to wait."""
        count, ids, retries = len(batch), range(entry.first, entry.end), entry.retries or {}
        if entry.expiry is not None:
            batch = batch.with_extras(expiries=[entry.expiry] * count)
            segment.expiry = segment.timer = entry.expiry
        if entry.origin:
            reason, queue, attempts, error, exchange = entry.origin
            segment.origin = Origin(reason, queue, exchange)
            batch = batch.with_extras(
                attempts=[attempts] * count if attempts else None, errors=[error] * count if error else None
            )
        segment.failures = [retries.get(id_, (0, 0))[0] for id_ in ids] if retries else None
        segment.batch, segment.weight = batch, batch.measure()[1]
        if not retries and entry.due <= self._now:
            return entry.left, None
        left, dues = Ranges(entry.left), [max(entry.due, retries.get(id_, (0, 0))[1]) for id_ in ids]
        later = [
            id_ - entry.first for span in entry.left for id_ in range(*span) if dues[id_ - entry.first] > self._now
        ]
        for offset in later:
            left.remove(entry.first + offset, entry.first + offset + 1)
        dues = [min(due, inf if entry.expiry is None else entry.expiry) for due in dues]
        waiting = batch.with_extras(ids=list(ids), dues=dues, failures=segment.failures)
        return list(left), waiting.pick(later) if later else None

    def _park(self, change: Change, queue: int, origin: Origin | None, parts: list[tuple[Batch, float]]) -> None:
        if parts:
            tail, arrived = Tail(0, self._counts[queue].next_serial), min(part[1] for part in parts)
            for segment in tail.park(join([part[0] for part in parts]), origin, arrived, self._now):
                self._root.last_number += 1
                self._store_segment(change, queue, self._root.last_number, segment, [(segment.first, segment.end)])
            self._counts[queue].next_serial = tail.next_serial

    def _store_segment(self, change: Change, queue: int, record: int, segment: Segment, left: list[Span]) -> None:
        if left:
            if segment.batch:
                change.payloads[record] = records.seal_payload(record, segment.origin, segment.batch)
            stored = write_entry(change.rows, queue, record, segment, left)
            tally_in(self._counts[queue], segment.first).add(stored.tally)
            self._root.messages += stored.tally.count

    def _payload(self, record: int, payloads: dict[int, bytes]) -> _Payload | None:
        with suppress(Damaged):
            return _unseal_payload(b"%d" % record, payloads.pop(record, None))
        return None
