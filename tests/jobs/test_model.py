"""The seeded simulation, for jobs: groups, ids, resends, cancel, move and pause."""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import pytest

from hanmq.broker import api
from hanmq.broker.broker import Broker
from hanmq.broker.persist.producers import Producers
from hanmq.broker.queues import upkeep
from hanmq.broker.queues.dedup import Dedup
from hanmq.config import parse_config
from hanmq.core.access import Grant
from hanmq.core.delivery.groups import Groups
from hanmq.core.log import log
from hanmq.core.log.segment import Segment
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch, Extras
from hanmq.protocol.errors import Refused
from tests.support.simulated import LoopClock, QuietPeer, Simulation

ACK_TIMEOUT = 50


class Job:
    def __init__(self, world):
        choice = world.random.choice
        self.group, self.delay = choice(["", "g", "g", "h", "i"]), choice([0] * 8 + [3, 60, 61, 2000])
        self.dedup_id = choice(["", f"d{world.random.randrange(40)}"])
        self.sent_at, self.stored_at, self.fate, self.ids = world.loop.now, None, None, {}


class Peer(QuietPeer):
    def __init__(self, world, producer=""):
        self.world, self.held, self.consumers = world, {}, {}
        self.connection = world.broker.connect(self, Grant("anyone", admin=True))
        self.channel = self.connection.channel(self, producer)

    def leave(self, *, clean):
        self.connection.leave(clean=clean)
        self.connection.close()

    def confirm(self, publish, confirm):
        if self is self.world.publisher:
            self.world.confirmed(confirm)

    def deliver(self, consumer, delivery, *, shared):
        for id_, body in zip(delivery.all_ids(), delivery.batch.bodies):
            self.world.delivered(self, delivery.queue, id_, int(body))
        return 100


class World(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.window = [10**6, 20][seed % 2]
        self.jobs, self.unanswered, self.cancels = [], {}, Counter()
        self.heads, self.commands, self.cancelling = {}, [], Counter()

    async def open(self):
        self.disk.full = False
        shared = {"max_attempts": 10**6, "ack_timeout": ACK_TIMEOUT, "dedup_window": self.window}
        queues = {"a": {**shared, "max_messages": 150}, "b": shared}
        config = parse_config({"max_memory": 80_000, "queues": queues})
        self.broker = await self.finish(Broker.open(config, {}, self.disk, LoopClock()))
        self.queues = self.broker.parts.catalogue.queues
        self.workers, self.newest = [], {}
        self.connect()

    def connect(self):
        """As a client does: all that is unanswered is sent again."""
        self.publisher = Peer(self, "producer")
        for numbers in self.unanswered.values():
            self.send(numbers)

    def send(self, numbers):
        jobs = [self.jobs[number] for number in numbers]
        columns = ([getattr(job, name) for job in jobs] for name in ("delay", "dedup_id", "group"))
        extras = Extras(**dict(zip(("delays", "dedup_ids", "groups"), columns)))
        bodies = [str(number).encode().ljust(2000 if number % 5 == 0 else 5) for number in numbers]
        batch, lowest = Batch(["a"] * len(jobs), bodies, bytes(len(jobs)), extras=extras), min(self.unanswered)
        self.publisher.channel.publish(m.Publish(batch, "", numbers[0], None, numbers[0] + 1, lowest + 1))

    # What the clients see.

    def confirmed(self, confirm):
        for index, number in enumerate(self.unanswered.pop(confirm.ref)):
            job, duplicate = self.jobs[number], index in (confirm.duplicates or ())
            job.fate = "refused" if index in confirm.refusals else "duplicate" if duplicate else "stored"
            job.stored_at = self.loop.now

    def delivered(self, worker, queue, id_, number):
        job = self.jobs[number]
        self.expect(not self.queues[queue].settings.paused, "a paused queue delivered")
        self.expect(self.loop.now >= job.sent_at + job.delay, f"{number} came early")
        self.expect(queue == "b" or "b" not in job.ids, f"{number} was moved and stayed")
        if queue == "a" and not job.ids and job.dedup_id and job.fate == "stored":
            later = [one for one in self.with_id(job.dedup_id) if one.fate == "stored" and one.sent_at > job.stored_at]
            self.expect(not later, f"{job.dedup_id} was taken again while its message waited")
        self.expect(job.ids.setdefault(queue, id_) == id_, f"{number} was stored twice")
        self.notice_timeouts()
        if job.group:
            group = queue, job.group
            held = {(key[0], self.jobs[held].group) for one in self.workers for key, held in one.held.items()}
            self.expect(group not in held, f"two of {group} are held at once")
            self.expect(id_ >= self.newest.get(group, 0), f"{group} is out of order")
            self.expect(id_ <= self.heads.get(group, (id_,))[0], f"the head of {group} was overtaken")
            self.newest[group], self.heads[group] = id_, (id_, number)
            if self.cancelling[job.dedup_id]:  # once it is given back, it may be removed
                del self.heads[group]
        worker.held[queue, id_] = number

    def with_id(self, dedup_id):
        return [job for job in self.jobs if job.dedup_id == dedup_id]

    def notice_timeouts(self):
        for worker in self.workers:
            if worker.channel.outbox.credit.timed_out:
                worker.held.clear()

    # What happens to the broker.

    async def publish(self):
        first = len(self.jobs)
        self.jobs += [Job(self) for _ in range(self.random.choice([1, 1, 1, 4, 12]))]
        self.unanswered[first] = range(first, len(self.jobs))
        self.send(self.unanswered[first])

    async def reconnect(self):
        self.publisher.leave(clean=False)
        self.connect()

    async def join(self):
        if len(self.workers) < 4:
            self.workers.append(worker := Peer(self))
            worker.channel.set_prefetch(self.random.choice([1, 3, 50]))
            worker.consumers = {queue: worker.channel.consume(queue, acks=True) for queue in "ab"}

    async def leave(self):
        if self.workers:
            self.workers.pop(self.random.randrange(len(self.workers))).leave(clean=self.random.random() < 0.5)

    async def settle(self, acking=0.6):
        self.notice_timeouts()
        for worker in self.workers:
            worker.channel.set_prefetch(None)
            for queue, id_ in self.random.sample(list(worker.held), self.random.randint(0, len(worker.held))):
                job, consumer, spans = (
                    self.jobs[worker.held.pop((queue, id_))],
                    worker.consumers[queue],
                    [(id_, id_ + 1)],
                )
                nack = api.Nack("why", self.random.choice([None, 0, 40, 500]), failed=self.random.random() < 0.7)
                if self.random.random() < acking:
                    self.heads.pop((queue, job.group), None)
                    worker.channel.ack(consumer, spans)
                    continue
                if nack.failed and self.random.random() < 0.2:
                    self.heads.pop((queue, job.group), None)
                    nack.reason = "rejected"
                worker.channel.nack(consumer, spans, nack)

    async def command(self, name, **arguments):
        with suppress(Refused):
            return await Peer(self).connection.command(name, arguments)

    def begin(self, work):
        self.commands.append(asyncio.ensure_future(work))

    async def cancel(self):
        async def cancel(dedup_id):
            self.cancels[dedup_id] += 1  # unless it is known to have removed nothing
            if not await self.command("cancel", dedup_id=dedup_id, key="a"):
                self.cancels[dedup_id] -= 1
            self.cancelling[dedup_id] -= 1

        dedup_id = f"d{self.random.randrange(40)}"
        self.cancelling[dedup_id] += 1
        if not any(self.jobs[number].dedup_id == dedup_id for _, number in self.heads.values()):
            return self.begin(cancel(dedup_id))
        await self.finish(cancel(dedup_id), before_each_turn=self.forget_heads)

    async def move(self):
        moving = self.command("move", queue="a", to="b", limit=self.random.choice([1, 5]))
        await self.finish(moving, before_each_turn=self.forget_heads)

    def forget_heads(self):
        """A command may be removing them."""
        self.heads.clear()

    async def pause(self):
        self.begin(self.command(self.random.choice(["pause", "resume", "resume"]), queue="a"))

    async def wait(self):
        self.loop.now += self.random.choice([0.03, 0.03, 1, 4, ACK_TIMEOUT + 1])
        await self.turns(2)

    async def crash(self):
        while self.commands:
            self.commands.pop().cancel()
        self.cancelling.clear()
        await super().crash()

    async def drain(self):
        self.disk.full = False
        await self.finish(asyncio.gather(*self.commands))
        await self.finish(self.command("resume", queue="a"))
        await self.join()
        for _ in range(3000):
            await self.settle(acking=1)
            await self.finish(self.turns(4))
            if not (self.unanswered or self.queues["a"].count or self.queues["b"].count):
                return
            self.loop.now += 0.1 if any(worker.held for worker in self.workers) else 40
        self.faults.append("a group is stuck")

    async def run(self, steps):
        await self.open()
        actions = {self.publish: 16, self.join: 5, self.settle: 16, self.leave: 3, self.wait: 8, self.write: 45}
        actions |= {self.reconnect: 3, self.cancel: 5, self.move: 1, self.pause: 2, self.fill_disk: 2, self.crash: 2}
        for action in self.random.choices(list(actions), list(actions.values()), k=steps):
            await action()
            await self.turns(self.random.randint(0, 5))
        await self.drain()
        self.check_running()
        self.check_the_end()
        await self.finish(self.command("purge", queue="dead-letter"))
        for _ in range(3):
            self.loop.now += 2 * self.window + 2000
            await self.finish(self.turns(300))
        overview, rows = self.broker.reports.overview(), [key for key in self.disk.rows if key[:1] in b"jst"]
        self.expect(
            not (rows or self.disk.payloads or overview["memory"] or overview["totals"].corrupt), "space leaked"
        )
        await self.finish(self.broker.stop(60))
        self.check_running()
        return self.faults

    def check_the_end(self):
        for job in self.jobs:
            self.expect(job.fate == "stored" or not job.ids, f"one that was {job.fate} was stored")
        missing = Counter(job.dedup_id for job in self.jobs if job.fate == "stored" and not job.ids)
        self.expect(not missing - self.cancels, f"confirmed messages were lost: {missing - self.cancels}")
        for dedup_id in {job.dedup_id for job in self.jobs} - {""}:
            jobs = self.with_id(dedup_id)
            stored = [job for job in jobs if job.fate == "stored"]
            self.expect(stored or all(job.fate == "refused" for job in jobs), f"{dedup_id} repeats nothing")
            done = [job for job in stored if job.ids]
            close = [1 for one, other in pairwise(done) if other.stored_at < one.sent_at + self.window]
            self.expect(len(close) <= self.cancels[dedup_id], f"{dedup_id} was taken twice in its window")


@pytest.fixture
def simulate(monkeypatch):
    monkeypatch.setattr(upkeep, "HOLLOW_AFTER", 1)
    monkeypatch.setattr(log, "_LARGE_WEIGHT", 0)
    return lambda seed: World.play(seed, 500)


@pytest.mark.parametrize("seed", range(24))
def test_groups_keep_their_order_and_nothing_is_stored_twice(simulate, seed):
    assert simulate(seed) == []


def retry_a_head_elsewhere(monkeypatch):
    monkeypatch.setattr(Segment, "stays_in_place", False)


def never_let_the_next_follow(monkeypatch):
    leave = Groups.leave
    monkeypatch.setattr(Groups, "leave", lambda groups, spans: leave(groups, spans)[1:])


def store_no_numbers(monkeypatch):
    monkeypatch.setattr(Producers, "write", lambda *_, **__: 0)


def keep_the_numbers_of_a_refused_commit(monkeypatch):
    written = Producers.written
    monkeypatch.setattr(Producers, "written", lambda producers, stored: written(producers, stored=True))


def store_no_ids(monkeypatch):
    monkeypatch.setattr(Dedup, "write", lambda *_, **__: 0)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (retry_a_head_elsewhere, "overtaken"),
        (never_let_the_next_follow, "stuck"),
        (store_no_numbers, "stored twice"),
        (keep_the_numbers_of_a_refused_commit, "lost"),
        (store_no_ids, "taken"),
    ],
)
def test_the_simulation_catches_a_planted_bug(simulate, monkeypatch, plant, symptom):
    plant(monkeypatch)
    assert any(symptom in fault for seed in range(40) for fault in simulate(seed))
