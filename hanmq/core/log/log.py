"""A log: which messages it holds and where, whoever has read them.

Every position is `present` in a segment whose entry is in memory, or lies in a stretch that is
`unread` and known only to the store, or holds nothing. The counts cover the first two alike, so
when a lane has been read to its end, whatever is still counted as unread has been lost.
"""

from collections.abc import Callable, Iterator, Sequence
from math import inf

from hanmq.core.log.expiry import Timers
from hanmq.core.log.memory import Memory
from hanmq.core.log.segment import BLANK, FRONT, LANE, LANES, SOON, Piece, Segment, Tally, lane_of
from hanmq.core.log.table import Table
from hanmq.core.log.tail import Tail
from hanmq.core.ranges import END, Ranges
from hanmq.protocol.batch import NO_EXTRAS, OVERHEAD, Batch, Span, count_of

_BLANK_WEIGHT = 24
_LARGE_WEIGHT = 8192


class Log:
    def __init__(self, memory: Memory, tail: Tail, stored: dict[int, Tally], on_change: Callable[[], None]) -> None:
        """`stored` is what the store has in each lane, and `on_change` is called when `changed` gets its first."""
        self.tail, self._memory, self._on_change = tail, memory, on_change
        self.present, self.unread = Ranges(), Ranges()
        self.spent = Ranges()
        """Present, but not to be found after a restart."""
        self._pins: list[Ranges] = []
        self.timers = Timers(self.holds)
        self.changed: dict[Segment, None] = {}
        """What the store has yet to be told of."""
        self.sparse: dict[Segment, None] = {}
        """Large segments of which little is left."""
        self.count = self.size = self.delayed = self.delayed_size = self.unroutable_weight = 0
        self.gone, self.gone_at = 0, 0.0
        """The highest id that has left for good, and when that message arrived."""
        self.last_retry = 0.0
        """No message waits for a retry beyond this time."""
        self.on_remove: Callable[[int, int], None] | None = None
        self._table = Table()
        self._unread_tallies: dict[int, Tally] = {}
        for lane, tally in stored.items():
            if tally.segments or tally.count:
                self.unread.add(lane, (tail.next_id, tail.next_in_front(0), lane + LANE - 1)[min(2, lane // LANE)])
                self._unread_tallies.setdefault(lane, Tally()).add(tally)
                self._count(lane, tally, 1)
                self.timers.unread_from(0)

    @property
    def mean_weight(self) -> int:
        return OVERHEAD + self.size // (self.count or 1)

    @property
    def segment_count(self) -> int:
        return len(self._table) + sum([tally.segments for tally in self._unread_tallies.values()])

    @property
    def at_rest(self) -> bool:
        """Whether nothing in it is unread, sparse, or waiting for a time."""
        return not (self.delayed or self._unread_tallies or self.sparse) and self.timers.next == inf

    def holds(self, segment: Segment) -> bool:
        return segment in self._table

    def segments(self) -> list[Segment]:
        return self._table.all()

    def first(self, start: int, end: int) -> Piece | int | None:
        """The first messages in a span; or the position to read from, if the store may have earlier ones."""
        low, high = self.present.span_from(start)
        if self._unread_tallies and (unread := self.unread.span_from(start)[0]) < low:
            return unread if unread < end else None
        if low >= end:
            return None
        segment = self._table.at(low)
        high = high if high < end else end
        return segment, low, high if high < segment.end else segment.end

    def pieces(self, start: int = 0, end: int = END) -> Iterator[Piece]:
        """The present messages in a span, by segment. The log may change meanwhile."""
        while start < end:
            start, stop = self.present.span_from(start)
            if start >= end:
                return
            segment = self._table.at(start)
            stop = min(stop, end, segment.end)
            yield segment, start, stop
            start = stop

    def unspent(self, start: int, end: int) -> list[Span]:
        return self.spent.outside_all(self.present.within(start, end))

    def unread_head(self) -> int | None:
        """Where to read so that the first entry of each lane is in memory, which tells ages and times."""
        for lane in self._unread_tallies:
            if isinstance(head := self.first(lane, lane + LANE), int):
                return head
        return None

    def oldest_arrival(self) -> float:
        heads = [self.first(lane, lane + LANE) for lane in LANES]
        return min([head[0].arrived for head in heads if isinstance(head, tuple)], default=inf)

    # Messages coming and going.

    def add(self, segment: Segment) -> None:
        self._place(segment, [(segment.first, segment.end)])
        self.count += segment.left
        self.size += segment.size
        if segment.origin:
            self.unroutable_weight += segment.tally(0, 0).unroutable_weight
        if segment.first >= SOON:
            self.delayed += segment.left
            self.delayed_size += segment.size

    def remove(self, spans: Sequence[Span]) -> None:
        """The spans ascend, and are present."""
        self.present.remove_all(spans)
        if self.spent:
            self.spent.remove_all(spans)
        for start, end in spans:
            if self.on_remove:
                self.on_remove(start, end)
            while start < end:
                segment = self._table.at(start)
                stop = end if end < segment.end else segment.end
                self._take_from(segment, stop - start, segment.size_of(start, stop))
                start = stop

    def note_gone(self, spans: Sequence[Span]) -> None:
        """These present messages are leaving for good. Those that are not yet due were nobody's to miss."""
        if spans and (end := spans[-1][1]) <= FRONT:
            if end - 1 > self.gone:
                self.gone, self.gone_at = end - 1, self._table.at(end - 1).arrived
            return
        for low, high in spans:
            for segment, start, end in self.pieces(low, min(high, SOON)):
                last = max(segment.ids(start, end)) if segment.batch else (segment.id_range or (0, end))[1] - 1
                if last > self.gone:
                    self.gone, self.gone_at = last, segment.arrived

    def set_gone(self, id_: int, arrived: float) -> None:
        self.gone, self.gone_at = id_, arrived

    def spend(self, spans: Sequence[Span]) -> None:
        self.spent.add_all(spans)
        for span in spans:
            for segment, _, _ in self.pieces(*span):
                self.touch(segment)

    def promote(self, segment: Segment) -> None:
        """Move a delayed segment that is due to the end of FRONT. Its payload stays as it is."""
        spans = self._lift(segment)
        shift = self.tail.next_in_front(segment.end - segment.first) - segment.first
        segment.first, segment.end, segment.timer = segment.first + shift, segment.end + shift, segment.expiry
        self.delayed -= segment.left
        self.delayed_size -= segment.size
        self._place(segment, [(start + shift, end + shift) for start, end in spans])
        self.touch(segment)

    def hollow(self, segment: Segment) -> None:
        """Let go of the content of the messages that have left a segment. Its batch is in memory."""
        self._count(segment.first, segment.tally(0, 0), -1)
        spans = self._lift(segment)
        first, end = spans[0][0], spans[-1][1]
        gaps = [(start - first, stop - first) for start, stop in Ranges(spans).outside(first, end)]
        segment.batch = _blanked(segment.messages(first, end), gaps)
        segment.failures = segment.failures and segment.failures[first - segment.first : end - segment.first]
        segment.weight = segment.batch.measure()[1] - (OVERHEAD - _BLANK_WEIGHT) * count_of(gaps)
        segment.first, segment.end, segment.in_store = first, end, False
        self._place(segment, spans)
        self._count(first, segment.tally(0, 0), 1)
        self.touch(segment)

    def leave_sparse(self, segment: Segment) -> None:
        self.sparse.pop(segment, None)

    def set_timer(self, segment: Segment, timer: float) -> None:
        segment.timer = timer
        self.timers.add(segment)
        self.touch(segment)

    def set_pause(self, segment: Segment, start: int, end: int, due: float, now: float) -> None:
        running = {position: when for position, when in (segment.pauses or {}).items() if when > now}
        segment.pauses = running | dict.fromkeys(range(start, end), due)
        self.touch(segment)

    def note_retry(self, due: float) -> None:
        self.last_retry = max(self.last_retry, due)

    def touch(self, segment: Segment) -> None:
        if segment.transient:
            return
        if not self.changed:
            self._on_change()
        self.changed[segment] = None
        segment.unsaved = True

    # Between memory and the store.

    def pin(self, positions: Ranges) -> None:
        """Keep in memory the entries of whatever is in this set, from now on."""
        self._pins.append(positions)

    def restore(self, span: Span, entries: list[tuple[Segment, list[Span]]]) -> Tally | None:
        """Take in all that the store has in an unread span. Returns what the lane turns out to have lost."""
        lane = lane_of(span[0])
        if (unread := self._unread_tallies.get(lane)) is None:
            return None
        for segment, left in entries:
            if self.unread.within(segment.first, segment.end) == [(segment.first, segment.end)]:
                unread.add(segment.tally(segment.left, segment.size), -1)
                if left:
                    self._place(segment, left)
                else:  # it was kept only for a listener
                    self._count(lane, segment.tally(0, segment.size), -1)
                    self.touch(segment)
        self.unread.remove(*span)
        if self.unread.overlaps(lane, lane + LANE):
            return None
        self._count(lane, self._unread_tallies.pop(lane), -1)
        return unread

    def fill(self, segment: Segment, batch: Batch) -> None:
        """A segment's payload has been read."""
        self._memory.release(segment)
        segment.batch = batch
        self._memory.keep(segment, self)
        if segment.left < len(batch.keys):
            # Messages that left while it was on disk took an even share of its size.
            first, spans = segment.first, self.present.within(segment.first, segment.end)
            size = sum(sum(map(len, batch.bodies[start - first : end - first])) for start, end in spans)
            if size != segment.size:
                self._count(first, Tally(size=size - segment.size), 1)
                segment.size = size
                self.touch(segment)

    def saving(self, segment: Segment) -> None:
        self.changed.pop(segment, None)

    def not_saved(self, segment: Segment) -> None:
        self.changed[segment] = None
        segment.unsaved = True  # one whose move was refused had no change of its own

    def saved(self, segment: Segment) -> None:
        segment.unsaved = segment in self.changed
        if segment.left:
            self._memory.keep(segment, self)

    def forget(self, segment: Segment) -> bool:
        first, end = segment.first, segment.end
        lane = lane_of(first)
        if segment.unsaved or any(pin.overlaps(first, end) for pin in self._pins):
            return False
        if self.present.span_from(lane)[0] >= first and not self.unread.overlaps(lane, first):
            return False
        self._lift(segment)
        self._unread_tallies.setdefault(lane, Tally()).add(segment.tally(segment.left, segment.size))
        self.timers.unread_from(segment.timer)
        # Join it to unread neighbours across the gaps between, or there would be a span for each segment.
        before, after = self.unread.end_before(first), self.unread.span_from(end)[0]
        first = before if before > lane and not self.present.overlaps(before, first) else first
        self.unread.add(first, after if after < lane + LANE and not self.present.overlaps(end, after) else end)
        return True

    def _place(self, segment: Segment, spans: list[Span]) -> None:
        self._table.add(segment)
        self.present.add_all(spans)
        if self._unread_tallies:
            self.unread.remove(segment.first, segment.end)
        if segment.timer < inf:
            self.timers.add(segment)
        self._memory.keep(segment, self)

    def _lift(self, segment: Segment) -> list[Span]:
        self._table.remove(segment)
        self._memory.release(segment)
        self.sparse.pop(segment, None)
        return self.present.remove(segment.first, segment.end)

    def _take_from(self, segment: Segment, count: int, size: int) -> None:
        segment.left -= count
        segment.size -= size
        self.count -= count
        self.size -= size
        if segment.first >= SOON:
            self.delayed -= count
            self.delayed_size -= size
        if not segment.left:
            if segment.origin:
                self.unroutable_weight -= segment.tally(0, 0).unroutable_weight
            self._table.remove(segment)
            self._memory.release(segment)
            segment.batch = None
            if self.sparse:
                self.sparse.pop(segment, None)
        elif segment.weight > _LARGE_WEIGHT and 4 * (segment.size + 2 * OVERHEAD * segment.left) < segment.weight:
            self.sparse[segment] = None
        if segment.stored or segment.unsaved:
            self.touch(segment)

    def _count(self, position: int, tally: Tally, sign: int) -> None:
        self.count += sign * tally.count
        self.size += sign * tally.size
        self.unroutable_weight += sign * tally.unroutable_weight
        if position >= SOON:
            self.delayed += sign * tally.count
            self.delayed_size += sign * tally.size


def _blanked(batch: Batch, gaps: list[Span]) -> Batch:
    if not gaps:
        return batch
    batch, kinds = batch.reordered(range(len(batch))), bytearray(batch.kinds)
    for start, end in gaps:
        kinds[start:end] = [BLANK] * (end - start)
        for texts in (batch.keys, *(batch.extras or NO_EXTRAS).texts()):
            texts[start:end] = [texts[0][:0]] * (end - start)
        for data in filter(None, (batch.bodies, batch.dates, batch.headers)):
            data[start:end] = [b""] * (end - start)
    batch.kinds = bytes(kinds)
    return batch
