"""The seeded simulation, for a stream: its listeners, its history, and the queues that it feeds."""

import asyncio
import json
import re
from base64 import b64decode

import pytest

from hanmq.broker.broker import Broker
from hanmq.broker.persist import records
from hanmq.broker.persist.index import Index
from hanmq.broker.queues import upkeep
from hanmq.broker.streams import keys, stream
from hanmq.broker.streams.feeder import Feeder
from hanmq.config import parse_config
from hanmq.core.access import Grant
from hanmq.core.delivery import followers
from hanmq.core.log import log
from hanmq.core.log.segment import FRONT
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch, Extras
from hanmq.protocol.json_replies import encode
from hanmq.protocol.reading import Start
from tests.support.simulated import LoopClock, QuietPeer, Simulation

KEYS = ["a.1", "a.1", "a.2", "a.2.x", "b.1", "b.1", "b.1", "b.2", "b.1", "a.1", "rare"]
PATTERNS = {
    ("#",): ".*",
    ("a.1",): r"a\.1",
    ("a.*",): r"a\.\d",
    ("rare",): "rare",
    ("*.2",): r".\.2",
    ("a.#", "a.1", "rare"): "a.*|rare",
}
FED = {"all": ("#",), "some": ("a.*",)}
STREAM_NUMBER = 2  # the dead letters come first
LIMITS = [{}, {"max_messages": 60}, {"max_bytes": 30_000}, {"max_messages": 400}]


class Peer(QuietPeer):
    def __init__(self, world):
        self.world = world
        self.connect()

    def connect(self):
        self.connection = self.world.broker.connect(self, Grant("anyone", admin=True))
        self.channel = self.connection.channel(self)

    def leave(self):
        self.connection.leave(clean=True)
        self.connection.close()

    def confirm(self, publish, confirm):
        numbers = self.world.batches[confirm.ref]
        self.world.confirmed |= {number for at, number in enumerate(numbers) if at not in confirm.refusals}
        self.world.refused |= {numbers[at] for at in confirm.refusals}

    def cancelled(self, consumer, error): ...


class Worker(Peer):
    def __init__(self, world):
        super().__init__(world)
        self.held = []
        for queue in world.fed:
            self.channel.consume(queue, acks=True)

    def deliver(self, consumer, delivery, *, shared):
        for id_, body in zip(delivery.all_ids(), delivery.batch.bodies):
            self.world.taken[delivery.queue][id_] = int(body)
            self.held.append((consumer, id_))
        return 100


class Listener(Peer):
    """It resumes as the clients do."""

    def __init__(self, world, keys):
        super().__init__(world)
        self.keys, self.position, self.joining = keys, None, None

    def join(self, start):
        self.joining = asyncio.ensure_future(self._join(start))

    async def _join(self, start):
        world, resumes = self.world, self.position is not None
        request = m.Subscribe(["s"], keys=self.keys, start=Start(self.position) if resumes else start, resume=resumes)
        end = world.stream.end
        async with self.connection.open_queues(request, {"s": False}) as opened:
            consumer = self.channel.consume("s", acks=False, keys=self.keys, first=opened.first, progress=True)
        if not resumes:
            self.position = consumer.position
            self.check_start(start, end, opened.gap)
        elif opened.gap:
            self.passed(consumer, opened.gap)
        else:
            world.expect(consumer.position == self.position, "a listener resumed elsewhere")

    def check_start(self, start, end, gap):
        world = self.world
        kept = world.matching(self.keys, world.stream.log.gone, end)
        coming = [id_ for id_ in kept if id_ > self.position]
        if start and start.last is not None:
            world.expect(coming == kept[len(kept) - min(start.last, len(kept)) :], "`last` started wrongly")
        elif start and start.since:
            world.expect(coming == [id_ for id_ in kept if world.log[id_][1] >= start.since], "`since` started wrongly")
            missing = [id_ for id_, (_, at) in world.log.items() if id_ <= self.position and at >= start.since]
            world.expect(gap or not missing, "`since` skipped in silence")
        else:
            world.expect(coming == (kept if start else []), "a listener started wrongly")

    def deliver(self, consumer, delivery, *, shared):
        world = self.world
        for id_, body in zip(delivery.all_ids(), delivery.batch.bodies):
            world.expect(world.log[id_][0] == int(body), f"{id_} has another's content")
            world.expect(world.matching(self.keys, self.position, id_ + 1) == [id_], f"{id_} is out of turn")
            self.position = id_
        return 100

    def passed(self, consumer, gap):
        world, position = self.world, consumer.position
        gone = world.stream.log.gone if gap else 0
        world.expect(not gap or any(self.position < id_ <= gone for id_ in world.log), "a gap was false")
        world.expect(not world.matching(self.keys, max(gone, self.position), position + 1), "some were skipped")
        self.position = position


class World(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.settings = {"bindings": ["#"], "retain": self.random.choice([30, 200, 10**6]), **LIMITS[seed % 4]}
        self.fed = FED if seed % 3 else {}
        self.log, self.sent, self.batches, self.confirmed, self.refused = {}, [], [], set(), set()
        self.taken, self.listeners = {queue: {} for queue in self.fed}, []
        self.disk.on_commit = self.note_what_is_stored

    def note_what_is_stored(self, change):
        """The model learns what has entered the stream from what reaches the disk."""
        for key, sealed in change.rows.items():
            if sealed and key.startswith(records.key_of(records.SEGMENT, STREAM_NUMBER)):
                last, record = records.read_segment_key(key)
                if last < FRONT and last not in self.log:
                    bodies = records.unseal_payload(b"%d" % record, change.payloads[record]).batch.bodies
                    arrived = records.unseal_entry(key, sealed).arrived
                    self.log |= {id_: (int(body), arrived) for id_, body in enumerate(bodies, last + 1 - len(bodies))}

    def matching(self, keys, after, end):
        wanted = re.compile(PATTERNS[keys]).fullmatch
        return [id_ for id_, (number, _) in self.log.items() if after < id_ < end and wanted(self.sent[number][0])]

    async def open(self):
        self.disk.full = False
        queues = {
            name: {"source": "s", "keys": [*keys], "after": 0, "max_messages": 25} for name, keys in self.fed.items()
        }
        config = parse_config({"max_memory": 120_000, "max_buffer": 2**30, "queues": {**queues, "s": self.settings}})
        self.broker = await self.finish(Broker.open(config, {}, self.disk, LoopClock()))
        self.stream = self.broker.parts.catalogue.queues["s"]
        self.publisher, self.worker = Peer(self), Worker(self)
        for listener in self.listeners:
            listener.joining.cancel()
            listener.connect()
            listener.join(None)

    async def publish(self):
        choice, first = self.random.choice, len(self.sent)
        delays = [choice([0] * 12 + [3, 40]) for _ in range(choice([1, 1, 1, 4, 30]))]
        self.sent += [(choice(KEYS), self.loop.now + delay) for delay in delays]
        self.batches.append(numbers := range(first, len(self.sent)))
        bodies = [str(number).encode().ljust(choice([5, 5, 2000])) for number in numbers]
        batch = Batch([self.sent[n][0] for n in numbers], bodies, bytes(len(bodies)), extras=Extras(None, delays))
        self.publisher.channel.publish(m.Publish(batch, ref=len(self.batches) - 1))

    async def join(self):
        if len(self.listeners) == 5:
            (leaving := self.listeners.pop(self.random.randrange(5))).joining.cancel()
            leaving.leave()
        self.listeners.append(listener := Listener(self, self.random.choice(list(PATTERNS))))
        starts = [None, Start(0), Start(last=self.random.choice([0, 1, 7, 90])), Start(since=self.loop.now - 9)]
        listener.join(self.random.choice(starts))

    async def pause(self):
        for listener in self.listeners:
            listener.channel.set_prefetch(self.random.choice([0, 1, 1]))

    async def settle(self):
        while self.worker.held:
            consumer, id_ = self.worker.held.pop()
            self.worker.channel.ack(consumer, [(id_, id_ + 1)])

    async def wait(self):
        self.loop.now += self.random.choice([0.03, 0.03, 1, 4, 20])
        await self.turns(2)

    async def look_back(self):
        keys, limit = self.random.choice(list(PATTERNS)), self.random.choice([1, 5, 200])
        before = self.random.choice([*self.log, self.stream.end])
        arguments = {"queue": "s", "keys": [*keys], "before": before, "limit": limit}
        gone, end = self.stream.log.gone, min(before, self.stream.end)
        result = await self.finish(Peer(self).connection.command("history", arguments))
        found = {message["id"]: int(b64decode(message["content"])) for message in json.loads(encode(result))}
        most, least = (self.matching(keys, floor, end)[-limit:] for floor in (gone, self.stream.log.gone))
        self.expect(len(found) >= len(least) and [*found] == most[len(most) - len(found) :], "the history was wrong")
        self.expect(all(self.log[id_][0] == number for id_, number in found.items()), "the history was invented")

    async def drain(self):
        self.disk.full = False
        for _ in range(400):
            for listener in self.listeners:
                listener.channel.set_prefetch(1)
            await self.settle()
            self.loop.now += 0.6
            await self.finish(self.turns(8))
            feeds = [self.broker.parts.catalogue.queues[name] for name in self.fed]
            waiting = self.stream.log.delayed or self.publisher.channel.unconfirmed or self.worker.held
            if not (waiting or any(queue.count or queue.feed.behind for queue in feeds)):
                break
        await self.finish(self.turns(300))

    async def run(self, steps):
        await self.open()
        actions = {self.publish: 20, self.join: 4, self.pause: 4, self.settle: 8, self.wait: 8, self.write: 60}
        actions |= {self.look_back: 2, self.fill_disk: 2, self.crash: 1}
        for action in self.random.choices(list(actions), list(actions.values()), k=steps):
            await action()
            await self.turns(self.random.randint(0, 5))
        await self.drain()
        self.check_running()
        self.check_the_end()
        for queue in [*self.fed, "s"]:
            await self.finish(self.publisher.connection.command("delete", {"queue": queue}))
        await self.finish(self.turns(400))
        self.check_running()
        rows = [key for key in self.disk.rows if key[:1] in b"kst"]
        self.expect(not (rows or self.disk.payloads or self.broker.reports.overview()["memory"]), "space leaked")
        await self.finish(self.broker.stop(60))
        return self.faults

    def check_the_end(self):
        numbers, settings = [number for number, _ in self.log.values()], self.stream.settings
        self.expect(len(set(numbers)) == len(numbers), "a message entered twice")
        self.expect(self.confirmed <= set(numbers) and not self.refused & set(numbers), "a confirm was wrong")
        self.expect(all(at >= self.sent[number][1] for number, at in self.log.values()), "one entered early")
        kept = self.matching(("#",), self.stream.log.gone, self.stream.end)
        self.expect(len(kept) == self.stream.count <= (settings.max_messages or 10**9), "the count was wrong")
        if not (settings.max_messages or settings.max_bytes):
            young = [id_ for id_, (_, at) in self.log.items() if at > self.loop.now - settings.retain]
            self.expect(set(young) <= set(kept), "one was dropped early")
        self.expect(
            all(self.log[id_][1] > self.loop.now - settings.retain - 2 for id_ in kept), "one was kept too long"
        )
        for listener in self.listeners:
            listener.joining.result()
            self.expect(not self.matching(listener.keys, listener.position, self.stream.end), "a listener is stuck")
        for queue, patterns in self.fed.items():
            wanted = [self.log[id_][0] for id_ in self.matching(patterns, 0, self.stream.end)]
            self.expect([number for _, number in sorted(self.taken[queue].items())] == wanted, f"{queue} took wrongly")


@pytest.fixture
def simulate(monkeypatch):
    # Small, so that there are many segments, blocks and listeners that fall behind.
    for owner, name, value in [
        (stream.Stream, "segment_weight", 6000),
        (keys, "BLOCK_WEIGHT", 40_000),
        (keys, "BLOCK_SEGMENTS", 12),
        (keys, "_BLOCKS_AT_ONCE", 4),
        (followers, "MOST_SPANS", 4),
        (stream, "MOST_SPANS", 4),
        (upkeep, "HOLLOW_AFTER", 1),
        (log, "_LARGE_WEIGHT", 0),
    ]:
        monkeypatch.setattr(owner, name, value)
    return lambda seed: World.play(seed, 600)


@pytest.mark.parametrize("seed", range(24))
def test_listeners_get_what_matches_or_a_true_gap_and_source_queues_take_each_once(simulate, seed):
    assert simulate(seed) == []


def skip_in_silence(monkeypatch):
    take_for = stream.Stream.take_for

    def quietly(self, follower, most):
        follower.skip_to(self.log.gone + 1)
        return take_for(self, follower, most)

    monkeypatch.setattr(stream.Stream, "take_for", quietly)


def see_a_gap_in_every_jump_of_ids(monkeypatch):
    monkeypatch.setattr(stream.Stream, "has_dropped", lambda self, start: 0 < (start.after or 0) < self.end - 10**4)


def forget_what_was_taken(monkeypatch):
    monkeypatch.setattr(Index, "stage_taken", lambda *_: None)


def drop_what_is_not_yet_taken(monkeypatch):
    monkeypatch.setattr(Feeder, "hold", 2**100)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (skip_in_silence, "out of turn"),
        (see_a_gap_in_every_jump_of_ids, "gap was false"),
        (forget_what_was_taken, "took wrongly"),
        (drop_what_is_not_yet_taken, "took wrongly"),
    ],
)
def test_the_simulation_catches_a_planted_bug(simulate, monkeypatch, plant, symptom):
    plant(monkeypatch)
    assert any(symptom in fault for seed in range(1, 12) for fault in simulate(seed))
