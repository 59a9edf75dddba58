"""A queue's `status`, and why. Each state is harder to leave than to enter, so that none flickers."""

from math import inf
from typing import Literal, NamedTuple

from msgspec.structs import replace

from hanmq.broker.queues.queue import Queue
from hanmq.core.settings import DEAD_LETTER
from hanmq.core.stats import Totals
from hanmq.core.trend import MINUTE, Sample, Trend
from hanmq.protocol.batch import OVERHEAD

State = Literal["paused", "full", "no_consumer", "stuck", "failing", "losing", "slow", "ok"]

STUCK_AFTER, STUCK_TIMES = 10.0, 4
"""At least so many seconds, and so many times as long as the longest recent job."""
SETTLING = 5.0
_JOBS_REMEMBERED = 15 * MINUTE
_FADING = 0.9
"""How much an attempt counts beside the one after it."""


class Status(NamedTuple):
    status: State
    why: str


OK = Status("ok", "")


def depth_of(queue: Queue) -> tuple[int, int]:
    """How many messages wait, and how many consumers hold. What a stream keeps waits for nobody."""
    return (0, 0) if queue.settings.retain else (queue.count - queue.backlog.held, queue.backlog.held)


class Vitals:
    """What is remembered of a queue that has had messages."""

    __slots__ = (
        "_done_at", "_failed_at", "_failing", "_failures", "_full_at", "_jobs", "_jobs_from", "_lost_at", "_seen",
        "_slow", "_successes", "now", "trend",
    )  # fmt: skip

    def __init__(self, queue: Queue, since: float) -> None:
        self.now = Sample(since, max(0, sum(depth_of(queue)) - queue.totals.published), 0, 0, 0, 0)
        self.trend, self._seen = Trend(self.now), Totals()
        self._done_at = self._failed_at = self._lost_at = self._full_at = -inf
        self._successes = self._failures = 0.0
        self._failing = self._slow = False
        self._jobs, self._jobs_from = [-inf, -inf], since

    def observe(self, queue: Queue, tick: float) -> None:
        seen, totals, before = self._seen, queue.totals, self.now
        self._seen = replace(totals)
        done = max(0, totals.acked - seen.acked if queue.settings.require_ack else totals.delivered - seen.delivered)
        entered, failed = max(0, totals.published - seen.published), max(0, totals.failed - seen.failed)
        waiting, unacked = depth_of(queue)
        self.now = Sample(tick, waiting, unacked, before.entered + entered, before.done + done, before.failed + failed)
        if totals.dropped + totals.expired > seen.dropped + seen.expired:
            self._lost_at = tick
        if done or failed:
            self._note_attempts(done, failed, tick, empty=not queue.count)
        if tick - self._jobs_from > _JOBS_REMEMBERED and self._jobs[1] >= 0:
            self._jobs, self._jobs_from = [self._jobs[1], -inf], tick
        self._jobs[1] = max(self._jobs[1], queue.take_longest_job())

    def status(self, queue: Queue, tick: float) -> Status:
        """The queue has just been observed, and is not paused."""
        if self._is_full(queue, tick):
            return Status("full", queue.limits.why_full())
        ready = queue.ready
        if ready and queue.name == DEAD_LETTER and not queue.subscribers:
            return Status("no_consumer", "Dead letters wait here until they are replayed or purged.")
        if ready and not any(one.acks or not queue.settings.require_ack for one in queue.subscribers):
            only = "It has only listeners, and its messages stay until they are acked."
            return Status("no_consumer", only if queue.subscribers else "Messages wait, and nobody has subscribed.")
        if stuck := self._why_stuck(queue, tick) if ready or queue.backlog.held else None:
            return Status("stuck", stuck)
        if self._failing and (queue.count or tick - self._failed_at < MINUTE):
            dead = f", and {queue.totals.dead_lettered:,} have been dead-lettered" if queue.totals.dead_lettered else ""
            return Status("failing", f"Most recent attempts failed. {queue.count:,} messages are left{dead}.")
        if tick - self._lost_at < MINUTE:
            return Status("losing", "Messages expired or were dropped in the last minute.")
        return self._pace(queue, tick)

    def _note_attempts(self, done: int, failed: int, tick: float, *, empty: bool) -> None:
        kept = _FADING ** (done + failed)
        share = (1 - kept) / (done + failed)
        self._successes, self._failures = self._successes * kept + done * share, self._failures * kept + failed * share
        self._failing = self._failures * (2 if self._failing else 1) > self._successes and not (empty and done > failed)
        self._done_at, self._failed_at = tick if done else self._done_at, tick if failed else self._failed_at

    def _is_full(self, queue: Queue, tick: float) -> bool:
        if queue.limits.out_of_space:
            return True
        if not queue.limits.bounded or (queue.settings.retain and not queue.count):
            return False
        (count, size, weight), each = queue.limits.room(), max(1, queue.log.mean_weight - OVERHEAD)
        room = min(count, size // each if size < inf else inf, weight // queue.log.mean_weight if weight < inf else inf)
        self._full_at = tick if room < 1 else self._full_at
        return tick - self._full_at < SETTLING and room < max(1, queue.count / 10)

    def _why_stuck(self, queue: Queue, tick: float) -> str | None:
        longest = max(self._jobs)
        patience = MINUTE if longest < 0 else max(STUCK_AFTER, STUCK_TIMES * longest)
        for consumer in (*queue.subscribers, *queue.subscribers.retired):
            if consumer.timed_out:
                return f"{consumer.client} ran past `ack_timeout`, and has been silent since."
            if (held := consumer.held_for(tick)) > patience:
                usual = "No job has finished yet." if longest < 0 else f"Jobs take up to {longest:.2g} s."
                return f"{consumer.client} has held one message for {held:.0f} s. {usual}"
        return None

    def _pace(self, queue: Queue, tick: float) -> Status:
        old, recent = self.trend.since(tick - MINUTE)[0], [*self.trend.since(tick - SETTLING), self.now]
        grown, done = self.now.backlog - old.backlog, self.now.done - old.done
        lasting = min(sample.backlog for sample in recent) - old.backlog
        working = tick - self._done_at < max(MINUTE, STUCK_TIMES * max(self._jobs))
        # Some are always on their way, the more so the faster the work goes.
        self._slow = (
            working and not self._only_delayed(queue) and (grown > 0 if self._slow else lasting > 1 + done / 50)
        )
        if not self._slow:
            return OK
        preparing = queue.preparer and queue.preparer.running and not self.now.unacked
        who = "Its hook cannot" if preparing else "Its subscribers cannot"
        who = "Its `rate_limit` does not let it" if queue.settings.rate_limit else who
        return Status("slow", f"{who} keep up: {grown:,.0f} more messages and {done:,.0f} done in the last minute.")

    def _only_delayed(self, queue: Queue) -> bool:
        return not queue.ready and queue.backlog.held <= 1
