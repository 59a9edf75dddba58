"""Samples the queues in which something has happened, so that an idle one costs nothing."""

import asyncio
from collections import deque
from itertools import islice, pairwise

from hanmq.broker.admin.status import OK, Status, Vitals
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.core.settings import DEAD_LETTER
from hanmq.core.trend import HOUR, Sample, Trend

PERIOD = 2.0
_IN_PERIOD = 500
"""With more busy queues than this, each is sampled less often, which bounds both time and memory."""
_SPACING = 10.0
_RATE_SPAN = 5.0
_PAUSED = Status("paused", "It delivers nothing until it is resumed. Publishing goes on.")

Point = tuple[float, ...] | None
"""Seconds ago, waiting, unacked, and the rates in, out and failed. None is a time when the broker stood still."""


class Monitor:
    def __init__(self, services: Services) -> None:
        self._runtime, self._stirred = services.runtime, services.stirred
        self._vitals: dict[Queue, Vitals] = {}
        self._all = Trend(Sample(self._runtime.tick(), 0, 0, 0, 0, 0))
        self._sum = self._all.last
        self._outages: deque[tuple[float, float]] = deque(maxlen=64)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(PERIOD)
            self.sample()

    def sample(self) -> None:
        tick, lag = self._runtime.tick(), PERIOD * (1 + len(self._stirred) // _IN_PERIOD)
        if tick - self._all.last.at > 3 * PERIOD:
            self._outages.append((self._all.last.at, tick))
        spacing = _SPACING * max(1, len(self._vitals) / _IN_PERIOD)
        for queue in list(islice(self._stirred, _IN_PERIOD)):
            del self._stirred[queue]
            assert isinstance(queue, Queue)
            if vitals := self._observe(queue, tick):
                if tick - vitals.trend.last.at > 2 * lag:  # it was idle until lately
                    vitals.trend.add(vitals.trend.last._replace(at=tick - lag), spacing)
                vitals.trend.add(vitals.now, spacing)
                vitals.status(queue, tick)
        self._all.add(self._sum._replace(at=tick), _SPACING)

    def status(self, queue: Queue) -> Status:
        if queue.settings.paused:
            return _PAUSED
        if vitals := self._observe(queue, tick := self._runtime.tick()):
            return vitals.status(queue, tick)
        return Status("full", queue.limits.why_full()) if queue.limits.out_of_space else OK

    def rates(self, queue: Queue | None) -> dict[str, float]:
        """Messages a second over the last moments, of one queue or of all. `out` is work done."""
        trend, now = self._trend_of(queue)
        old = trend.since(now.at - _RATE_SPAN)[0]
        span = max(PERIOD, now.at - old.at)
        return {"in": round((now.entered - old.entered) / span, 2), "out": round((now.done - old.done) / span, 2)}

    def chart(self, queue: Queue | None) -> list[Point]:
        trend, now = self._trend_of(queue)
        samples, points = [*trend], list[Point]()
        if now.at - samples[-1].at > 2 * PERIOD:
            samples += [samples[-1]._replace(at=now.at - PERIOD), now]
        for old, new in pairwise(samples):
            if new.at > now.at - HOUR and new.at > old.at:
                rates = [round((late - early) / (new.at - old.at), 2) for early, late in zip(old[3:], new[3:])]
                if any(start < new.at and old.at < end for start, end in self._outages):
                    points.append(None)
                elif not points:
                    points.append((round(min(HOUR, now.at - old.at), 1), old.waiting, old.unacked, *rates))
                points.append((round(now.at - new.at, 1), new.waiting, new.unacked, *rates))
        return points

    def _trend_of(self, queue: Queue | None) -> tuple[Trend, Sample]:
        tick = self._runtime.tick()
        if queue is None:
            return self._all, self._sum._replace(at=tick)
        if vitals := self._observe(queue, tick):
            return vitals.trend, vitals.now
        return Trend(Sample(next(iter(self._all)).at, 0, 0, 0, 0, 0)), Sample(tick, 0, 0, 0, 0, 0)

    def _observe(self, queue: Queue, tick: float) -> Vitals | None:
        if (vitals := self._vitals.get(queue)) is None:
            if queue.deleted or not (queue.count or queue.totals.published):
                return None
            vitals = self._vitals[queue] = Vitals(queue, tick - PERIOD)
            before = Sample(0, 0, 0, 0, 0, 0)
        else:
            before = vitals.now
        vitals.observe(queue, tick)
        after = vitals.now._replace(waiting=0, unacked=0) if queue.deleted else vitals.now
        if queue.name != DEAD_LETTER and after[1:] != before[1:]:
            self._sum = Sample._make(total + new - old for total, new, old in zip(self._sum, after, before))
        if queue.deleted:
            del self._vitals[queue]
        return None if queue.deleted else vitals
