"""Packs arrivals into segments, and gives them their ids and positions.

Delayed messages are sorted into buckets by when they are due. The further off a bucket is, the
wider, so a commit writes few segments however its delays differ. Shortly before a wide bucket
begins, its segments arrive here again, and go into narrower ones.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby, repeat
from math import floor, inf, log2

from hanmq.core.log.segment import FRONT, LATER, SEGMENT_WEIGHT, SOON, Arrival, Origin, Segment, position_at, stamp
from hanmq.protocol.batch import NO_EXTRAS, Batch, join

GRAIN = 1 / 32
"""The narrowest bucket, and so how late a message may be for sharing a segment."""
_BUCKETS_AHEAD = 16


class Tail:
    __slots__ = ("_most", "next_id", "next_serial")

    def __init__(self, next_id: int, next_serial: int = 0, segment_weight: int = SEGMENT_WEIGHT) -> None:
        self.next_id, self.next_serial, self._most = next_id, next_serial, segment_weight

    def cut(self, arrivals: list[Arrival], queue_ttl: float | None, now: float) -> list[Segment]:
        segments: list[Segment] = []
        for (origin, _), run in groupby(arrivals, _kind):
            ttl = inf if queue_ttl is None or origin else queue_ttl
            waiting: list[Batch] = []
            new, arrived = [], now
            for arrival in run:
                if arrival.batch.extras and arrival.batch.extras.ids:
                    waiting.append(arrival.batch)
                    arrived = min(arrived, arrival.arrived)
                else:
                    new.append(arrival)
            for batch, size, weight in _pack(new, stamp(now), self._most):
                if ttl == inf and not (batch.extras and (batch.extras.ttls or batch.extras.delays or batch.extras.ats)):
                    segments.append(self._append(batch, size, weight, origin, now))
                    continue
                prompt, delayed = _by_delay(_with_times(batch, ttl, now))
                if prompt:
                    segments.append(self._append(prompt, *prompt.measure(), origin, now))
                if delayed:
                    first, self.next_id = self.next_id, self.next_id + len(delayed)
                    waiting.append(delayed.with_extras(ids=list(range(first, self.next_id))))
            if waiting:
                segments += self.park(join(waiting), origin, arrived, now)
        return segments

    def park(self, batch: Batch, origin: Origin | None, arrived: float, now: float) -> Iterator[Segment]:
        """Segments for messages that have their ids and the times at which they are due."""
        dues = _dues(batch)
        if len(dues) > 1:
            batch = batch.reordered(sorted(range(len(dues)), key=dues.__getitem__))
        dues, start = _dues(batch), 0
        while start < len(dues):
            width = 2.0 ** floor(log2(max(GRAIN, (dues[start] - now) / _BUCKETS_AHEAD)))
            begins = dues[start] // width * width
            end = bisect_left(dues, max(now, begins + width), start + 1)
            bucket = batch.slice(start, end)
            for part, size, weight in _pack([Arrival(bucket, *bucket.measure())], b"", self._most):
                yield self._parked(part, size, weight, origin, arrived, max(now, begins - width), now)
            start = end

    def skip_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def next_in_front(self, count: int) -> int:
        self.next_serial += count
        return FRONT + self.next_serial - count

    def _append(self, batch: Batch, size: int, weight: int, origin: Origin | None, now: float) -> Segment:
        first, count = self.next_id, len(batch.keys)
        self.next_id += count
        segment = Segment(first, first + count, count, size, weight, now, origin, batch)
        if extras := batch.extras:
            segment.expiry = segment.timer = min(extras.expiries) if extras.expiries else inf
            segment.grouped, segment.transient = any(extras.groups or ()), bool(extras.reply_tos)
        return segment

    def _parked(
        self, batch: Batch, size: int, weight: int, origin: Origin | None, arrived: float, sort_at: float, now: float
    ) -> Segment:
        dues, count, extras = _dues(batch), len(batch.keys), batch.extras
        assert extras and extras.ids
        lane, when = (SOON, dues[-1]) if dues[-1] - max(now, dues[0]) <= GRAIN else (LATER, sort_at)
        first = position_at(lane, when, self.next_serial)
        self.next_serial += count
        # Failures are counted on in place, so they belong to the entry and not to the payload.
        stays = batch.with_extras(failures=None) if extras.failures else batch
        id_range, expiry = (min(extras.ids), max(extras.ids) + 1), min(extras.expiries or [inf])
        segment = Segment(first, first + count, count, size, weight, arrived, origin, stays, id_range, dues[-1], expiry)
        segment.failures = extras.failures and extras.failures[:]
        segment.grouped = any(extras.groups or ())
        return segment


def _kind(arrival: Arrival) -> tuple[Origin | None, bool]:
    """Only arrivals of one kind share a segment."""
    return arrival.origin, arrival.batch.extras is not None and arrival.batch.extras.reply_tos is not None


def _dues(batch: Batch) -> list[float]:
    assert batch.extras and batch.extras.dues
    return batch.extras.dues


def _with_times(batch: Batch, queue_ttl: float, now: float) -> Batch:
    """Delays and TTLs as times. A TTL starts when its message is due."""
    extras = batch.extras or NO_EXTRAS
    dues = extras.delays and [delay and now + delay for delay in extras.delays]
    if extras.ats:
        dues = [at if at > now else due for at, due in zip(extras.ats, dues or repeat(0))]
    expiries = None
    if extras.ttls or queue_ttl < inf:
        ttls = extras.ttls or [queue_ttl] * len(batch)
        if dues or ttls.count(ttls[0]) < len(ttls):
            expiries = [(due or now) + min(ttl, queue_ttl) for due, ttl in zip(dues or repeat(0), ttls)]
        else:
            expiries = [now + min(ttls[0], queue_ttl)] * len(ttls)
    return batch.with_extras(ttls=None, delays=None, ats=None, dues=dues, expiries=expiries)


def _by_delay(batch: Batch) -> tuple[Batch | None, Batch | None]:
    """The messages that are ready at once, and those that are not."""
    dues = batch.extras and batch.extras.dues
    if not dues or all(dues):
        return (None, batch) if dues else (batch, None)
    delayed = [index for index, due in enumerate(dues) if due]
    prompt = batch.pick([index for index, due in enumerate(dues) if not due]).with_extras(dues=None)
    return prompt, batch.pick(delayed) if delayed else None


def _pack(arrivals: list[Arrival], date: bytes, most: int) -> list[tuple[Batch, int, int]]:
    """Batches that weigh about `most`, each with its size and weight."""
    packed: list[tuple[Batch, int, int]] = []
    parts: list[Batch] = []
    size = weight = 0
    for arrival in arrivals:
        if parts and weight + arrival.weight > most:
            packed.append((join(parts, date), size, weight))
            parts, size, weight = [], 0, 0
        if arrival.weight > most:
            packed += _cut_up(join([arrival.batch], date), arrival.weight, most)
        else:
            parts.append(arrival.batch)
            size += arrival.size
            weight += arrival.weight
    if parts:
        packed.append((join(parts, date), size, weight))
    return packed


def _cut_up(batch: Batch, weight: int, most: int) -> Iterator[tuple[Batch, int, int]]:
    """By count, which is quick, and by weight only where the messages differ much."""
    length = -(-len(batch) // -(-weight // most))
    for start in range(0, len(batch), length):
        part = batch.slice(start, start + length)
        size, weight = part.measure()
        if weight <= most + most // 4:
            yield part, size, weight
        else:
            yield from [(less, *less.measure()) for less in part.split(most)]
