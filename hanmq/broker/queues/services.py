"""What all of a broker's queues share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from hanmq.broker.persist.journal import Journal
from hanmq.broker.persist.pager import Reader
from hanmq.broker.queues.replies import Replies
from hanmq.broker.runtime import REVIEW, Alarm, Runtime
from hanmq.config import Config
from hanmq.core.log.memory import Memory
from hanmq.log import log
from hanmq.pool.pool import Pool
from hanmq.protocol.errors import Refused

LOG_PERIOD = 60.0


class Room:
    """Where callers wait for a queue to change, mostly for room, and who gives some up when memory is short."""

    def __init__(self, runtime: Runtime, memory: Memory) -> None:
        self._runtime, self._memory = runtime, memory
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}
        self._yielding: dict[Callable[[], None], None] = {}

    async def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        if condition():
            return True
        future = self._runtime.loop.create_future()
        self._waiters[future] = condition
        try:
            await asyncio.wait([future], timeout=timeout)
        finally:
            del self._waiters[future]
        return future.done() or condition()

    def freed(self) -> None:
        if self._waiters:
            self._runtime.soon(REVIEW, self._wake)

    def offer(self, give_way: Callable[[], None]) -> None:
        """`give_way` frees memory that nobody is waiting to read."""
        self._yielding[give_way] = None

    def withdraw(self, give_way: Callable[[], None]) -> None:
        self._yielding.pop(give_way, None)

    def make(self) -> None:
        """Take up offers, oldest first, while memory is short."""
        if not self._yielding:
            return
        for _ in range(256):
            if not self._yielding or self._memory.room > self._memory.limit // 8:
                return
            give_way = next(iter(self._yielding))
            del self._yielding[give_way]
            give_way()
        self._runtime.soon(REVIEW, self.make)
        self.freed()

    def _wake(self) -> None:
        for future, condition in self._waiters.items():
            if not future.done() and condition():
                future.set_result(None)


class Quota:
    """Something of which the whole broker may have only so much."""

    def __init__(self, limit: int, refusal: str) -> None:
        self._limit, self._refusal, self._used = limit, refusal, 0

    def check(self, amount: int) -> None:
        if self._used + amount > self._limit:
            raise Refused("limit_reached", self._refusal.format(self._limit))

    def add(self, amount: int) -> None:
        self._used += amount


class DeathLog:
    """Logs dead-lettering at once, and then at most once a minute for a queue and a reason."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._alarm = runtime, Alarm(runtime, self._flush)
        self._quiet: dict[tuple[str, str], tuple[float, int]] = {}
        """Until when, and how many have come meanwhile. The earliest is first."""

    def note(self, queue: str, reason: str, count: int) -> None:
        if quiet := self._quiet.get((queue, reason)):
            self._quiet[queue, reason] = quiet[0], quiet[1] + count
        elif count:
            log.warning("dead_lettered", queue=queue, reason=reason, count=count)
            self._quiet[queue, reason] = (until := self._runtime.tick() + LOG_PERIOD), 0
            self._alarm.set(until)

    def _flush(self) -> None:
        for key, (until, count) in list(islice(self._quiet.items(), 256)):
            if until <= self._runtime.tick():
                del self._quiet[key]
                self.note(*key, count)
        if self._quiet:
            self._alarm.set(next(iter(self._quiet.values()))[0])


@dataclass(slots=True)
class Services:
    config: Config
    runtime: Runtime
    journal: Journal
    memory: Memory
    reader: Reader
    pool: Pool
    room: Room
    replies: Replies
    listened: Quota
    """The keys that listeners have asked for, and their labels."""
    id_bytes: Quota
    deaths: DeathLog
    stirred: dict[object, None] = field(default_factory=dict)
    """The queues in which something has happened since they were last sampled."""
    preparing: set[object] = field(default_factory=set)
    """The preparers that hold results, and so share a budget."""
