"""A seeded load on the ordering library: channels that stay backlogged, and come and go.

The seed fixes the transfer sizes, the churn and each message's prepare time. The threads are real,
so their interleaving is not fixed. Shares and throughput are measured between a warm-up and the end
of the load; the counts of lost and reordered messages cover the whole run, to the last message.
"""

import itertools
import queue
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from hanmq.core.rounds import LARGEST_TRANSFER_SIZE
from hanmq.ordering import OrderingSystem

_WARM_UP = 0.2
_SIZES = range(1, LARGEST_TRANSFER_SIZE + 1)
_BACKLOG = 5_000


class Plan(NamedTuple):
    channels: int = 160
    producers: int = 4
    consumers: int = 4
    threads: int = 256
    prepare: float = 0.5
    process: float = 0.0
    churn: float = 0.0
    out_size: int = 100
    seconds: float = 10.0
    seed: int = 1


@dataclass
class Share:
    transfer_size: int
    messages: int
    expected: float
    actual: float


@dataclass
class Result:
    shares: list[Share]
    throughput: float
    limit: float | None
    p50: float
    p99: float
    lost: int
    reordered: int


class _Channel:
    def __init__(self, number: int, transfer_size: int, seed: int) -> None:
        self.name, self.transfer_size = f"cn-{number:02}", transfer_size
        self.random = random.Random(f"{seed}/{number}")
        self.sent = self.taken = self.next_due = 0
        self.open = True


class _Item(NamedTuple):
    channel: _Channel
    number: int
    prepare: float
    sent_at: float


class Simulation:
    def __init__(
        self, plan: Plan, trace: Callable[[str], None] | None = None, system: Callable[..., Any] = OrderingSystem
    ) -> None:
        self._plan, self._trace = plan, trace
        self._random = random.Random(plan.seed)
        # Sizes go round, so that each is as common as the others.
        count = plan.channels + int(plan.churn * plan.seconds) + 1
        sizes = itertools.cycle(self._random.sample(_SIZES, len(_SIZES)))
        self._all = [_Channel(number, next(sizes), plan.seed) for number in range(1, count + 1)]
        self._open: list[_Channel] = []
        table = {channel.name: channel.transfer_size for channel in self._all}
        self._system = system(table, self._prepare if plan.prepare else None, plan.out_size, plan.threads)
        self._taking = threading.Lock()
        self._loading, self._finished = True, False
        self._measuring = False
        self._counts: Counter[int] = Counter()
        self._latencies: list[float] = []
        self._reordered = 0

    def run(self, update: Callable[[str], None] = lambda _: None) -> Result:
        plan = self._plan
        for channel in self._all[: plan.channels]:
            self._create(channel)
        producers = [_started(self._produce, index) for index in range(plan.producers)]
        consumers = [_started(self._consume) for _ in range(plan.consumers)]
        try:
            seconds, expected = self._load(update)
        finally:
            self._loading = self._measuring = False
        for thread in producers:
            thread.join()
        self._drain(update)
        self._finished = True
        for thread in consumers:
            thread.join()
        self._system.close()
        return self._result(seconds, expected)

    def _load(self, update: Callable[[str], None]) -> tuple[float, Counter[int]]:
        """Churn channels until time is up. Returns the time measured, and each size's due in it."""
        plan, spare = self._plan, self._all[self._plan.channels :]
        started = measured_from = time.monotonic()
        expected: Counter[int] = Counter()
        replaced = 0
        while (elapsed := time.monotonic() - started) < plan.seconds:
            if not self._measuring and elapsed >= _WARM_UP * plan.seconds:
                self._measuring, measured_from = True, time.monotonic()
            while replaced < int(elapsed * plan.churn):
                self._open.pop(self._random.randrange(len(self._open))).open = False
                self._create(spare[replaced])
                replaced += 1
            if self._measuring:
                # A destroyed channel keeps its share until it has given all that it accepted.
                for channel in self._all:
                    expected[channel.transfer_size] += channel.transfer_size * (channel.sent > channel.taken)
            update(f"{elapsed:.0f} of {plan.seconds:g} s, {self._total('taken'):,} messages")
            time.sleep(min(0.1, plan.seconds / 20))
        return time.monotonic() - measured_from, expected

    def _drain(self, update: Callable[[str], None]) -> None:
        """Wait for what was accepted, for as long as it keeps coming."""
        patience = 2 + 2 * (self._plan.prepare + self._plan.process)
        left_before, moved_at = 0, time.monotonic()
        while (left := self._total("sent") - self._total("taken")) > 0 and time.monotonic() - moved_at < patience:
            if left != left_before:
                left_before, moved_at = left, time.monotonic()
            update(f"draining, {left:,} left")
            time.sleep(0.02)

    def _total(self, counter: str) -> int:
        return sum(getattr(channel, counter) for channel in self._all)

    def _create(self, channel: _Channel) -> None:
        self._system.channel_created(channel.name)
        self._open.append(channel)
        self._say(channel, f"created with transfer size {channel.transfer_size}")

    def _produce(self, index: int) -> None:
        plan = self._plan
        # Every size to each producer, or a run that ends in mid-round would favour some sizes.
        mine = [channel for at, channel in enumerate(self._all) if at // len(_SIZES) % plan.producers == index]
        # Deep enough that no channel runs dry while its messages are being prepared or wait outside.
        depth = max(4, (_BACKLOG + 2 * plan.out_size + 8 * plan.threads) // (5 * plan.channels))
        while self._loading:
            living = set(self._open)
            for channel in [channel for channel in mine if not channel.open]:
                mine.remove(channel)
                self._system.channel_destroyed(channel.name)
                self._say(channel, "destroyed")
            for channel in filter(living.__contains__, mine):
                for _ in range(depth * channel.transfer_size - (channel.sent - channel.taken)):
                    item = _Item(channel, channel.sent, channel.random.uniform(0, plan.prepare), time.monotonic())
                    channel.sent += 1
                    self._say(channel, "enqueued", item.number)
                    self._system.message_received(channel.name, item)
            time.sleep(0.02 if plan.prepare or plan.process else 0.001)

    def _prepare(self, item: _Item) -> None:
        if self._loading:
            time.sleep(item.prepare)

    def _consume(self) -> None:
        out = self._system.get_queue()
        while not self._finished:
            with suppress(queue.Empty):
                # Taking and noting are one step, or two consumers could seem to reorder a channel.
                with self._taking:
                    item: _Item = out.get(timeout=0.02)
                    self._note(item)
                if self._plan.process and self._loading:
                    time.sleep(self._plan.process)
                self._say(item.channel, "processed", item.number)

    def _note(self, item: _Item) -> None:
        channel = item.channel
        if item.number < channel.next_due:
            self._reordered += 1
        channel.next_due = max(channel.next_due, item.number + 1)
        channel.taken += 1
        if self._measuring:
            self._counts[channel.transfer_size] += 1
            self._latencies.append(time.monotonic() - item.sent_at)

    def _say(self, channel: _Channel, event: str, number: int | str = "") -> None:
        if self._trace:
            self._trace(f"{channel.name} {event} {number}".rstrip())

    def _result(self, seconds: float, expected: Counter[int]) -> Result:
        plan, counts, latencies = self._plan, self._counts, sorted(self._latencies) or [0.0]
        total, due = max(1, counts.total()), max(1, expected.total())
        shares = [Share(s, counts[s], 100 * expected[s] / due, 100 * counts[s] / total) for s in _SIZES if expected[s]]
        limits = [plan.threads / (plan.prepare / 2)] if plan.prepare else []
        limits += [plan.consumers / plan.process] if plan.process else []
        return Result(
            shares,
            counts.total() / seconds,
            min(limits, default=None),
            latencies[len(latencies) // 2],
            latencies[len(latencies) * 99 // 100],
            sum(max(0, channel.sent - channel.taken) for channel in self._all),
            self._reordered,
        )


def _started(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
