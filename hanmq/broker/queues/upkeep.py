"""What a queue's worker does as time passes: delays end, messages expire, and failed ones move.

Each step is bounded. A move and the removal of what it moves are one commit.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice, takewhile
from math import inf

from hanmq.broker.persist.pager import WINDOW_SEGMENTS, Pager
from hanmq.broker.queues.inlet import Inlet, Transfer
from hanmq.broker.queues.services import Services
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.delivery.retries import Failure, as_new, gather, moves_for
from hanmq.core.log.expiry import next_look
from hanmq.core.log.segment import LANE, LANES, LATER, SOON, Arrival, Segment, time_of
from hanmq.core.ranges import END
from hanmq.core.stats import Totals
from hanmq.protocol.batch import NO_EXTRAS, Batch, spans_of
from hanmq.protocol.errors import Refused

HOLLOW_AFTER = 10.0
"""On disk. In memory it is `_HOLLOW_SOON`."""
_HOLLOW_SOON = 0.2
_RETRY_DELAY = 1.0
_RECHECK = 60.0
_STEP_FAILURES = 4096
_MOST_UNSAVED = 4096

Fate = tuple[dict[Inlet, Arrival], int]
"""Where some dead letters go, and how many of them go nowhere."""


class Upkeep:
    __slots__ = (
        "_backlog", "_fate_of", "_inlet", "_log", "_name", "_pager", "_retry_at", "_services", "_sparse", "_totals",
    )  # fmt: skip

    def __init__(
        self, services: Services, name: str, inlet: Inlet, backlog: Backlog, pager: Pager, totals: Totals,
        fate_of: Callable[[Arrival], Fate],
    ) -> None:  # fmt: skip
        self._services, self._name, self._inlet, self._backlog = services, name, inlet, backlog
        self._log, self._pager, self._totals, self._fate_of = backlog.log, pager, totals, fate_of
        self._retry_at = 0.0
        self._sparse: tuple[float, list[Segment]] | None = None

    @property
    def moving(self) -> bool:
        """Whether failed messages are about to be moved, and not waiting for room on the disk."""
        return bool(self._backlog.failures) and self._services.runtime.tick() >= self._retry_at

    def next_step(self) -> float:
        """The tick at which there is something to do."""
        log = self._log
        groups, dedup = self._backlog.groups, self._inlet.dedup
        if log.at_rest and not (self._backlog.failures or self._sparse or groups or dedup):
            return inf
        if log.unread_head() is not None:
            return 0
        now, tick = self._services.runtime.now(), self._services.runtime.tick()
        due = 0 if self._backlog.failures else log.timers.next
        due = min(due, groups.next_due if groups else inf, dedup.next_sweep if dedup else inf)
        for lane in (SOON, LATER) if log.delayed else ():
            if isinstance(head := log.first(lane, lane + LANE), tuple):
                due = min(due, time_of(head[1]))
        if log.sparse and not self._sparse:
            self._sparse = tick + (HOLLOW_AFTER if self._inlet.index.durable else _HOLLOW_SOON), list(log.sparse)
        return max(self._retry_at, min(due - now + tick, self._sparse[0] if self._sparse else inf))

    async def step(self) -> None:
        log, runtime = self._log, self._services.runtime
        if (head := log.unread_head()) is not None:
            await self._pager.read_entries(head, 4 if head in LANES else 256)
        if runtime.tick() < self._retry_at:
            return
        self._backlog.end_pauses(runtime.now())
        if (dedup := self._inlet.dedup) and dedup.next_sweep <= runtime.now():
            await dedup.sweep()
        if log.delayed:
            await self._end_delays(runtime.now())
        if log.timers.next <= runtime.now() and not self._backlog.failures:
            await self._expire(runtime.now())
        if self._backlog.failures:
            await self._move_failures()
        if self._sparse and self._sparse[0] <= runtime.tick():
            await self._hollow(self._sparse[1])
        if len(log.changed) > _MOST_UNSAVED and not await self._services.journal.sync():
            self._retry_later()

    async def remove_all(self) -> None:
        """Empty a deleted queue, until the store has nothing of it."""
        log = self._log
        self._backlog.abandon_failures()
        while (found := log.first(0, END)) is not None or self._unsaved():
            if isinstance(found, int):
                await self._pager.read_entries(found)
            for _, start, end in islice(log.pieces(), WINDOW_SEGMENTS):
                self._backlog.discard(start, end)
            self._services.room.freed()
            stored = not self._unsaved() or await self._services.journal.sync()
            await asyncio.sleep(0 if stored else _RETRY_DELAY)
        while self._inlet.dedup and not await self._inlet.dedup.remove_all():
            await asyncio.sleep(_RETRY_DELAY)

    def _unsaved(self) -> bool:
        return bool(self._log.changed or self._inlet.expected or self._inlet.index.busy)

    def _retry_later(self) -> None:
        self._retry_at = self._services.runtime.tick() + _RETRY_DELAY

    def _window(self, segments: Iterable[Segment]) -> list[Segment]:
        """The first of some segments, as many as may be in memory at once."""
        chosen: dict[Segment, None] = {}
        room = self._services.reader.window
        for segment in segments:
            if segment not in chosen:
                chosen[segment] = None
                room -= segment.weight
                if room <= 0 or len(chosen) == WINDOW_SEGMENTS:
                    break
        return list(chosen)

    def _reached(self, lane: int, now: float) -> Iterable[Segment]:
        start, log = lane, self._log
        while isinstance(found := log.first(start, lane + LANE), tuple) and time_of(found[1]) <= now:
            segment, start = found[0], found[0].end
            if self._backlog.taken.overlaps(segment.first, segment.end):
                return
            yield segment

    async def _end_delays(self, now: float) -> None:
        backlog, unsorted = self._backlog, []
        for lane in (SOON, LATER):
            for segment in islice(self._reached(lane, now), WINDOW_SEGMENTS):
                if segment.due <= now and not (backlog.settings.retain or segment.grouped):
                    backlog.promote(segment)
                else:
                    unsorted.append(segment)
        if unsorted:
            await self._sort(self._window(unsorted), now)

    async def _sort(self, segments: list[Segment], now: float) -> None:
        await self._pager.load(segments)
        loaded = {segment: self._backlog.free(segment.first, segment.end) for segment in segments if segment.batch}
        spans = sorted([span for spans in loaded.values() for span in spans])
        transfer = Transfer(self._services, self._inlet, spans)
        for segment, own in loaded.items():
            batch = gather(segment, [position for span in own for position in range(*span)])
            for part in self._parts_when_due(batch, now) if segment.due <= now else [batch]:
                transfer.add(self._inlet, Arrival(part, *part.measure(), segment.origin, segment.arrived))
        self._backlog.claim(spans)
        if await transfer.move(partial(self._backlog.moved, spans)):
            self._backlog.unclaim(spans)
            self._retry_later()

    def _parts_when_due(self, batch: Batch, now: float) -> Iterator[Batch]:
        """A stream's messages, and a group's, join at the tail as new ones do."""
        joining = [True] * len(batch) if self._backlog.settings.retain else (batch.extras or NO_EXTRAS).groups or []
        if indices := [index for index, joins in enumerate(joining) if joins]:
            yield as_new(batch.pick(indices), now)
        if indices := [index for index, joins in enumerate(joining) if not joins]:
            yield batch.pick(indices)

    async def _expire(self, now: float) -> None:
        log, backlog = self._log, self._backlog
        segments = self._window(iter(partial(log.timers.pop_due, now), None))
        if not segments and log.timers.unread[0] <= now:
            await self._pager.read_timers(now)
        await self._pager.load(segments)
        for segment in segments:
            if segment.batch and segment.batch.extras and (expiries := segment.batch.extras.expiries):
                free = [position for span in backlog.free(segment.first, segment.end) for position in range(*span)]
                times = [expiries[position - segment.first] for position in free]
                backlog.reject(spans_of([position for position, when in zip(free, times) if when <= now]), "expired")
                if later := [when for when in times if now < when < inf]:
                    log.set_timer(segment, next_look(later, log.size))
                else:  # after a restart, nothing is held or claimed
                    taken = backlog.taken.overlaps(segment.first, segment.end)
                    log.set_timer(segment, now + _RECHECK if taken else inf)

    async def _move_failures(self) -> None:
        backlog = self._backlog
        await self._pager.load(self._window(failure.segment for failure in islice(backlog.failures, _STEP_FAILURES)))
        failures = list(takewhile(_is_loaded, islice(backlog.failures, _STEP_FAILURES)))
        failures = list(takewhile(self._fitting(), failures))
        transfer = Transfer(self._services, self._inlet, sorted([(one.start, one.end) for one in failures]))
        retries, letters = moves_for([one for one in failures if not one.segment.transient], self._name)
        for failure in failures:
            if failure.segment.transient and failure.reason != "expired":
                self._tell_callers(failure)
        for arrival in retries:
            transfer.add(self._inlet, arrival)
        moved, dropped = Counter[str](), 0
        for arrival in letters:
            shares, lost = self._fate_of(arrival)
            moved[arrival.origin.reason if arrival.origin else ""] += len(arrival.batch) - lost
            dropped += lost
            for target, share in shares.items():
                transfer.add(target, share)

        def on_moved() -> None:
            backlog.failures_moved(len(failures))
            self._totals.dead_lettered += moved.total()
            self._totals.expired += sum([one.end - one.start for one in failures if one.reason == "expired"])
            for reason, count in moved.items():
                self._services.deaths.note(self._name, reason, count)
            self._totals.dropped += dropped

        if await transfer.move(on_moved):
            self._retry_later()

    def _tell_callers(self, failure: Failure) -> None:
        """A request that has failed is not tried again, and is no dead letter."""
        error = Refused("failed", failure.error or f"The request was given up in the queue {self._name!r}.")
        self._services.replies.refuse_all(failure.segment.messages(failure.start, failure.end), error)

    def _fitting(self) -> Callable[[Failure], bool]:
        """Says yes to failures until they weigh a window."""
        room = self._services.reader.window

        def fits(failure: Failure) -> bool:
            nonlocal room
            had, segment = room > 0, failure.segment
            room -= (failure.end - failure.start) * (
                segment.weight // (segment.end - segment.first) + len(failure.error)
            )
            return had

        return fits

    async def _hollow(self, waiting: list[Segment]) -> None:
        """A few messages must not pin a whole batch, in memory or on disk."""
        log, durable = self._log, self._inlet.index.durable
        segments = self._window(waiting)
        del waiting[: len(segments)]
        if not waiting:
            self._sparse = None
        await self._pager.load([segment for segment in segments if segment in log.sparse])
        for segment in segments:
            if segment in log.sparse and segment.batch and (durable or not segment.stored) and not segment.transient:
                log.hollow(segment)
            log.leave_sparse(segment)


def _is_loaded(failure: Failure) -> bool:
    return failure.segment.batch is not None
