"""A clock and a disk that a test controls, for the real broker to run on without sockets."""

import asyncio
import random
from collections import deque

from hanmq.broker.persist.thread import StoreThread
from hanmq.broker.runtime import Clock
from hanmq.storage import StorageFull, StoreOptions
from hanmq.storage.memory import MemoryStore


class Loop(asyncio.SelectorEventLoop):
    now = 1e6

    def time(self):
        return self.now


class QuietPeer:
    """What a simulated client needs to have, and does nothing with."""

    name = address = protocol = "simulated"
    writable = True

    def answer(self, reply): ...
    def unblocked(self): ...
    def flush(self): ...
    def abort(self): ...


class LoopClock(Clock):
    def now(self):
        return asyncio.get_running_loop().time()

    tick = now


class Disk(MemoryStore):
    """Stands in for the store and its thread. A call ends only when the test lets it."""

    durable = True
    full = False

    def __init__(self):
        super().__init__(StoreOptions("memory"))
        self.store, self.calls, self._loop = self, deque(), asyncio.get_running_loop()

    def commit(self, change):
        if (
            self.full == "completely"
            or (self.full and any(change.payloads.values()))
            or (self.full and len(change.rows) > 8)
        ):
            raise StorageFull("The disk is full.")
        super().commit(change)
        self.on_commit(change)

    def on_commit(self, change): ...

    def submit(self, outcome, function, *arguments):
        self.calls.append((outcome, function, arguments))

    call = StoreThread.call

    def step(self):
        outcome, function, arguments = self.calls.popleft()
        try:
            result = function(*arguments), None
        except StorageFull as error:
            result = None, error
        outcome(*result)


class Simulation:
    """A subclass has `open`, which sets `broker`."""

    def __init__(self, seed):
        self.random, self.disk, self.loop = random.Random(seed), Disk(), asyncio.get_running_loop()
        self.faults = []

    @classmethod
    def play(cls, seed, steps):
        async def main():
            return await cls(seed).run(steps)

        with asyncio.Runner(loop_factory=Loop) as runner:
            return runner.run(main())

    def expect(self, holds, fault):
        if not holds:
            self.faults.append(fault)

    async def turns(self, count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def finish(self, work, before_each_turn=bool):
        task = asyncio.ensure_future(work)
        while not task.done() or self.disk.calls:
            if self.disk.calls:
                self.disk.step()
            for _ in range(6):
                before_each_turn()
                await asyncio.sleep(0)
        return task.result()

    async def write(self):
        if self.disk.calls:
            self.disk.step()

    async def fill_disk(self):
        self.disk.full = self.random.choice([False, False, False, True, "completely"])

    async def crash(self):
        if self.disk.calls and self.random.random() < 0.5:
            self.disk.step()  # it reached the disk, but the broker never learnt so
        self.check_running()
        self.broker.parts.services.runtime.fail(RuntimeError("killed"))
        self.disk.calls.clear()
        await self.turns(3)
        await self.open()

    def check_running(self):
        if self.broker.failure.done():
            raise self.broker.failure.result()
