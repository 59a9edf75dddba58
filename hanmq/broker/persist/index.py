"""Writes one log to the store: a row for each segment, one for its timer if it has one, and the counts.

The counts change in the same commit as the rows, by just what those rows change, so any share of
the notes can be stored without the rest.
"""

from collections.abc import Sequence
from math import inf

from hanmq.broker.persist.journal import Journal
from hanmq.broker.persist.records import COUNTS, Counts, Entry, key_of, seal, seal_payload, segment_key, timer_key
from hanmq.core.log.log import Log
from hanmq.core.log.memory import Memory
from hanmq.core.log.segment import LANE, LANES, Segment, Stored, Tally
from hanmq.core.log.tail import Tail
from hanmq.core.ranges import Ranges
from hanmq.protocol.batch import Batch, Span, count_of
from hanmq.storage import Change

_WEIGHT_OF_A_NOTE = 8192
"""Writing or deleting this much payload counts as one more note."""


class Index:
    def __init__(self, journal: Journal, memory: Memory, number: int, counts: Counts, tail: Tail) -> None:
        self.number, self._journal, self._counts = number, journal, counts
        self.log = Log(memory, tail, dict(zip(LANES, counts.lanes)), self._note)
        self.log.set_gone(counts.gone, counts.gone_at)
        self.log.note_retry(counts.last_retry)
        self.taken = counts.taken
        """As the store has it."""
        self.durable = False
        """Whether messages that are not in the store are to be put there."""
        self._new: list[Segment] = []
        self._leaving: Ranges | None = None
        self._kept_records: tuple[int, ...] = ()
        self._writing: list[tuple[Segment, Stored | None, Batch | None, bool]] = []
        self._counts_key = key_of(COUNTS, number)
        self._counts_changed = self._counts_written = False

    @property
    def busy(self) -> bool:
        """Whether a commit is to change its rows, apart from those of changed segments."""
        return bool(self._writing) or self._counts_changed or self._counts_written

    def set_durable(self, durable: bool) -> None:
        self.durable = durable
        for segment in self.log.segments() if durable else ():
            if not segment.in_store:
                self.log.touch(segment)

    def stage(self, segments: list[Segment]) -> None:
        """New segments for the commit that is being made. They are not yet in the log."""
        self._new += segments
        self._journal.note(self)

    def stage_removal(self, spans: Sequence[Span]) -> None:
        """The commit that is being made is to be without these."""
        self._leaving = self._leaving or Ranges()
        self._leaving.add_all(spans)
        self._journal.note(self)

    def stage_taken(self, id_: int) -> None:
        """The commit that is being made brings the messages of its source up to this one."""
        self._counts.taken, self._counts_changed = id_, True
        self._journal.note(self)

    @property
    def has_ids(self) -> bool:
        """Whether the store may have rows of `dedup_id`s for it."""
        return self._counts.has_ids

    def set_has_ids(self, has_ids: bool) -> None:
        if has_ids != self._counts.has_ids:
            self._counts.has_ids, self._counts_changed = has_ids, True
            self._journal.note(self)

    def correct(self, lane: int, lost: Tally) -> None:
        tally_in(self._counts, lane).add(lost, -1)
        self._counts_changed = True
        self._journal.note(self)

    def keep_payload(self, segment: Segment) -> None:
        """A damaged one stays in the store, for a person to look at."""
        if segment.stored:
            self._kept_records += (segment.stored.record,)

    def outdated(self) -> set[int]:
        """The records whose rows the store may still show, though they have changed here."""
        segments = [*self.log.changed, *(writing[0] for writing in self._writing)]
        return {segment.stored.record for segment in segments if segment.stored}

    def write(self, change: Change, budget: int, *, payloads: bool) -> int:
        log, spent = self.log, 0
        for segment in self._new:
            self._write(change, segment, [(segment.first, segment.end)], noted=False)
        if log.changed or self._leaving:
            chosen, spent = self._choose(budget, payloads=payloads)
            for segment in chosen:
                log.saving(segment)
                self._write(change, segment, self._left(segment) if segment.left else [], noted=True)
        self._new, self._leaving = [], None
        if self._counts_changed:
            counts, self._counts.next_id = self._counts, log.tail.next_id
            counts.next_serial, counts.gone, counts.gone_at = log.tail.next_serial, log.gone, log.gone_at
            counts.last_retry = log.last_retry
            change.rows[self._counts_key] = seal(self._counts_key, counts)
        self._counts_written, self._counts_changed = self._counts_changed, False
        return spent

    def written(self, *, stored: bool) -> bool:
        log, writing, self._writing = self.log, self._writing, []
        for segment, state, batch, noted in writing:
            if stored:
                segment.stored = state
                segment.in_store |= state is not None and batch is segment.batch
                if noted:
                    log.saved(segment)
            else:
                self._recount(state, segment.stored)
                if noted:
                    log.not_saved(segment)
        self.taken = self._counts.taken = self._counts.taken if stored else self.taken
        self._counts_changed |= self._counts_written and not stored
        self._counts_written = False
        return bool(log.changed) or self._counts_changed

    def _note(self) -> None:
        self._journal.note(self)

    def _choose(self, budget: int, *, payloads: bool) -> tuple[dict[Segment, None], int]:
        log, spent = self.log, 0
        leaving = self._leaving
        chosen = {segment: None for span in leaving for segment, _, _ in log.pieces(*span)} if leaving else {}
        for segment in log.changed:
            if spent >= budget:
                break
            whole = not (segment.left and segment.in_store)
            if payloads or not (self.durable and segment.left and whole):
                chosen[segment] = None
                spent += 1 + whole * segment.weight // _WEIGHT_OF_A_NOTE
        return chosen, spent

    def _left(self, segment: Segment) -> list[Span]:
        spans = self.log.unspent(segment.first, segment.end)
        return self._leaving.outside_all(spans) if self._leaving else spans

    def _write(self, change: Change, segment: Segment, left: list[Span], *, noted: bool) -> None:
        """A segment keeps its row while it is in the log at all, so that its payload is not left behind."""
        if segment.transient:
            return
        old, new, rows = segment.stored, None, change.rows
        if old:
            rows[segment_key(self.number, old.end - 1, old.record)] = None
            if old.timer < inf:
                rows[timer_key(self.number, old.timer, old.end - 1)] = None
        if segment.left and (old or self.durable or not noted):
            record = old.record if old and segment.in_store else self._journal.next_number()
            if not segment.in_store:
                assert segment.batch is not None
                change.payloads[record] = seal_payload(record, segment.origin, segment.batch)
            new = write_entry(rows, self.number, record, segment, left)
        if old and not (new and new.record == old.record) and old.record not in self._kept_records:
            change.payloads[old.record] = None
        self._recount(old, new)
        self._writing.append((segment, new, segment.batch, noted))

    def _recount(self, old: Stored | None, new: Stored | None) -> None:
        if old:
            tally_in(self._counts, old.end - 1).add(old.tally, -1)
        if new:
            tally_in(self._counts, new.end - 1).add(new.tally)
        self._counts_changed |= old is not new


def tally_in(counts: Counts, position: int) -> Tally:
    lanes, index = counts.lanes, position // LANE
    while len(lanes) <= index:
        lanes.append(Tally())
    return lanes[index]


def write_entry(rows: dict[bytes, bytes | None], queue: int, record: int, segment: Segment, left: list[Span]) -> Stored:
    first, last, count = segment.first, segment.end - 1, count_of(left)
    spans = [(0, count)] if count > last - first else [(start - first, end - first) for start, end in left]
    size = segment.size if count == segment.left else sum([segment.size_of(*span) for span in left])
    entry = Entry(
        last + 1 - first, spans, size, segment.weight, segment.arrived, segment.origin, segment.id_range, segment.due,
        segment.expiry if segment.expiry < inf else None, None, segment.failures, segment.grouped, segment.pauses,
    )  # fmt: skip
    if segment.timer < inf:
        entry.timer = segment.timer
        rows[timer_key(queue, segment.timer, last)] = b""
    key = segment_key(queue, last, record)
    rows[key] = seal(key, entry)
    return Stored(record, segment.end, segment.timer, segment.tally(count, size))
