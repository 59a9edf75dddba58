"""A seeded simulation: the real broker, without sockets, on a clock and a disk that the test controls."""

import asyncio
import random
import time
from collections import deque

import pytest

from hanmq.broker import compaction, intake
from hanmq.broker.broker import Broker
from hanmq.broker.session import Session
from hanmq.config import parse_config
from hanmq.core.grants import Grant
from hanmq.core.queue_state import QueueState
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch
from hanmq.storage import StorageFull, StoreOptions
from hanmq.storage.memory import MemoryStore

ACK_TIMEOUT = 50
SHARED = {"require_ack": True, "max_attempts": 3, "ack_timeout": ACK_TIMEOUT}
CONFIG = {
    "max_memory": 60_000,
    "queues": {
        "a": {"bindings": ["a", "both"], **SHARED},
        "b": {"bindings": ["b", "both"], "max_messages": 40, **SHARED},
    },
}
ROUTES = {"a": "a", "b": "b", "both": "ab", "nowhere": ""}


class Clock(asyncio.SelectorEventLoop):
    now = 1e6

    def time(self):
        return self.now


class Disk(MemoryStore):
    """Stands in for the store and its thread. A call ends only when the test lets it."""

    durable = True
    full = False

    def __init__(self):
        super().__init__(StoreOptions("memory"))
        self.store, self.calls = self, deque()

    def commit(self, change):
        if self.full == "completely" or (self.full and change.payloads):
            raise StorageFull("The disk is full.")
        super().commit(change)

    def call(self, function, *arguments):
        self.calls.append((future := asyncio.get_running_loop().create_future(), function, arguments))
        return future

    def step(self):
        future, function, arguments = self.calls.popleft()
        try:
            outcome = future.set_result, function(*arguments)
        except StorageFull as error:
            outcome = future.set_exception, error
        if not future.done():
            outcome[0](outcome[1])


class Client:
    name = address = "simulated"
    writable, swamped = True, False

    def __init__(self, world):
        self.world, self.held, self.last = world, {}, {}
        self.session = Session(world.broker, self, Grant("anyone", admin=True))

    def send(self, request):
        self.session.receive([request], 0)

    def reply(self, reply):
        if isinstance(reply, m.Confirm):
            self.world.confirmed(reply)

    def deliver(self, delivery, **_):
        for index, body in enumerate(delivery.batch.bodies):
            self.world.delivered(self, delivery.queue, delivery.first + index, int(body))
        return 100

    def flush(self): ...
    def set_reading(self, reading): ...
    def abort(self): ...


class World:
    def __init__(self, seed):
        self.random, self.disk, self.loop = random.Random(seed), Disk(), asyncio.get_running_loop()
        self.sent = {}  # by number: key, earliest and latest delivery
        self.owed, self.refused, self.acked, self.gone_for_good = set(), set(), set(), set()
        self.disturbed, self.ids, self.newest, self.batches = set(), {}, {}, []
        self.faults = []

    def expect(self, holds, fault):
        if not holds:
            self.faults.append(fault)

    async def turns(self, count):
        for _ in range(count):
            await asyncio.sleep(0)

    async def finish(self, work):
        task = asyncio.ensure_future(work)
        while not task.done() or self.disk.calls:
            if self.disk.calls:
                self.disk.step()
            await self.turns(6)
        return task.result()

    async def open(self):
        self.disk.full = False
        self.broker = await self.finish(Broker.open(parse_config(CONFIG), {}, self.disk))
        self.publisher, self.clients = Client(self), []

    # What the clients see.

    def confirmed(self, confirm):
        for index, number in enumerate(self.batches[confirm.ref]):
            if index in confirm.refusals:
                self.refused.add(number)
            else:
                self.owed |= {(queue, number) for queue in ROUTES[self.sent[number][0]] or [""]}
                self.sent[number][2] = min(self.sent[number][2], self.loop.now + self.sent[number][3])

    def delivered(self, client, queue, id_, number):
        key, earliest, latest, _ = self.sent[number]
        message = (queue, number)
        self.expect(queue in ROUTES[key] and number not in self.refused, f"{message} was invented")
        self.expect(earliest <= self.loop.now <= latest, f"{message} came early or expired")
        self.expect(self.ids.setdefault((queue, id_), number) == number, f"the id of {message} was reused")
        self.expect(message not in self.gone_for_good, f"{message} came back after its ack was stored")
        if not client.session.outbox.subscriptions[queue].ack:
            if not earliest:
                self.expect(number > client.last.get(queue, -1), f"{message} reached a listener out of order")
                client.last[queue] = number
            return
        self.notice_timeouts()
        self.expect(all((queue, id_) not in other.held for other in self.clients), f"{message} is held twice")
        if not earliest and message not in self.disturbed:
            self.expect(number > self.newest.get(queue, -1), f"{message} is out of order")
            self.newest[queue] = number
        self.disturbed.add(message)
        client.held[queue, id_] = number

    def notice_timeouts(self):
        for client in self.clients:
            if client.session.outbox._timed_out:
                client.held.clear()

    # What happens to the broker.

    async def publish(self):
        choice, first = self.random.choice, len(self.sent)
        ttl, delay = choice([None, None, None, 5]), choice([None, None, None, 3])
        numbers = range(first, first + choice([1, 1, 1, 4, 30]))
        for number in numbers:
            life = (ttl or float("inf")) + (delay or 0)
            self.sent[number] = [choice(list(ROUTES)), self.loop.now + delay if delay else 0, float("inf"), life]
        bodies = [str(number).encode().ljust(choice([5, 5, 3000])) for number in numbers]
        batch = Batch([self.sent[number][0] for number in numbers], bodies, bytes(len(bodies)))
        self.batches.append(numbers)
        self.publisher.send(m.Publish(batch, "", ttl, delay, ref=len(self.batches) - 1))

    async def join(self):
        if len(self.clients) < 4:
            self.clients.append(client := Client(self))
            queues = self.random.choice([["a"], ["b"], ["a", "b"]])
            client.send(m.Subscribe(queues, ack=self.random.random() < 0.8, prefetch=self.random.choice([1, 3, 50])))

    async def settle(self):
        self.notice_timeouts()
        for client in self.clients:
            for queue, id_ in self.random.sample(list(client.held), self.random.randint(0, len(client.held))):
                number, spans = client.held.pop((queue, id_)), [(id_, id_ + 1)]
                if self.random.random() < 0.75:
                    self.acked.add((queue, number))
                    client.send(m.Ack(queue, spans))
                else:
                    client.send(m.Nack(queue, spans, requeue=self.random.random() < 0.8))

    async def leave(self):
        if self.clients:
            self.clients.pop(self.random.randrange(len(self.clients))).session.end(clean=self.random.random() < 0.5)

    async def wait(self):
        self.loop.now += self.random.choice([0.03, 0.03, 1, 4, ACK_TIMEOUT + 1])
        await self.turns(2)

    async def write(self):
        if self.disk.calls:
            self.disk.step()

    async def fill_disk(self):
        self.disk.full = self.random.choice([False, False, False, True, "completely"])

    async def crash(self):
        if self.disk.calls and self.random.random() < 0.5:
            self.disk.step()  # it reached the disk, but the broker never learnt so
        self.check_running()
        self.broker.fail(RuntimeError("killed"))
        self.disk.calls.clear()
        await self.turns(3)
        await self.open()

    async def restart(self):
        self.disk.full = False
        while self.clients:
            self.clients.pop().session.end(clean=True)
        await self.turns(3)
        await self.finish(self.broker.stop(60))
        self.check_running()
        self.gone_for_good |= self.acked
        self.acked = set()
        await self.open()

    def check_running(self):
        if self.broker.failure.done():
            raise self.broker.failure.result()

    async def run(self, steps):
        await self.open()
        actions = {self.publish: 20, self.join: 6, self.settle: 14, self.leave: 4, self.wait: 10, self.write: 40}
        actions |= {self.fill_disk: 2, self.crash: 1, self.restart: 1}
        ever_acked = set()
        for action in self.random.choices(list(actions), list(actions.values()), k=steps):
            ever_acked |= self.acked
            if action == self.crash:
                self.acked = set()
            await action()
            await self.turns(self.random.randint(0, 5))
        ever_acked |= self.acked
        await self.restart()
        await self.finish(self.broker.journal.sync())
        missing = self.owed - ever_acked - await self.finish(self.still_stored())
        self.expect(not missing, f"confirmed messages were lost: {sorted(missing)[:5]}")
        for queue in self.broker.registry.queues.values():
            queue.discard(0, 2**53)
        await self.finish(self.broker.stop(60))
        memory = self.broker.memory
        self.expect(not (self.disk._entries or self.disk._payloads or memory.cached or memory.resident), "space leaked")
        return self.faults

    async def still_stored(self):
        found = set()
        self.broker.memory.limit = 2**40
        for queue in self.broker.registry.queues.values():
            await queue.pager.load([segment for segment, _, _ in queue.state.backlog.pieces()])
            for segment, start, end in queue.state.backlog.pieces():
                home = segment.origin.queue if segment.origin else queue.name
                found |= {(home, int(body)) for body in segment.messages(start, end).bodies}
        return found


@pytest.fixture
def simulate(monkeypatch):
    monkeypatch.setattr(compaction, "MERGE_COUNT", 2)
    monkeypatch.setattr(compaction, "_LARGE_WEIGHT", 0)

    def simulate(seed, steps=500):
        with asyncio.Runner(loop_factory=Clock) as runner, monkeypatch.context() as patch:
            patch.setattr(time, "time", runner.get_loop().time)
            patch.setattr(time, "monotonic", runner.get_loop().time)

            async def main():
                return await World(seed).run(steps)

            return runner.run(main())

    return simulate


@pytest.mark.parametrize("seed", range(40))
def test_every_confirmed_message_is_acked_dead_lettered_or_still_queued(simulate, seed):
    assert simulate(seed) == []


def lose_what_is_returned(monkeypatch):
    monkeypatch.setattr(QueueState, "give_back", lambda state, start, end, now: state.ack(start, end))


def confirm_before_the_commit(monkeypatch):
    original = intake.Receipt.step_done

    def hasty(receipt):
        receipt.awaited = min(receipt.awaited, 1)
        original(receipt)

    monkeypatch.setattr(intake.Receipt, "step_done", hasty)


def deliver_the_newest_first(monkeypatch):
    def head(state, cursor, now):
        return next(state.backlog.pieces(list(cursor)[-1][1] - 1), None) if cursor else None

    monkeypatch.setattr(QueueState, "head", head)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [(lose_what_is_returned, "lost"), (confirm_before_the_commit, "lost"), (deliver_the_newest_first, "out of order")],
)
def test_the_simulation_catches_a_planted_bug(simulate, monkeypatch, plant, symptom):
    plant(monkeypatch)
    assert any(symptom in fault for seed in range(5) for fault in simulate(seed))
