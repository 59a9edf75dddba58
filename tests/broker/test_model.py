"""A seeded simulation: the real broker, without sockets, on a clock and a disk that the test controls."""

import json
from base64 import b64decode
from math import inf

import pytest

from hanmq.broker import api
from hanmq.broker.broker import Broker
from hanmq.broker.publish.receipts import Receipt
from hanmq.broker.queues import upkeep
from hanmq.config import parse_config
from hanmq.core.access import Grant
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.delivery.cursor import Cursor
from hanmq.core.log import log
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch, Extras
from hanmq.protocol.json_replies import encode
from tests.support.simulated import LoopClock, QuietPeer, Simulation

ACK_TIMEOUT = 50
SHARED = {"require_ack": True, "max_attempts": 3, "ack_timeout": ACK_TIMEOUT}
CONFIG = {
    "max_memory": 60_000,
    "max_buffer": 2**30,
    "queues": {
        "a": {"bindings": ["a", "both"], **SHARED},
        "b": {"bindings": ["b", "both"], "max_messages": 40, **SHARED},
    },
}
ROUTES = {"a": "a", "b": "b", "both": "ab", "nowhere": ""}


class Client(QuietPeer):
    def __init__(self, world):
        self.world, self.held, self.last, self.consumers, self.heard = world, {}, {}, {}, set()
        self.connection = world.broker.connect(self, Grant("anyone", admin=True))
        self.channel = self.connection.channel(self)

    def leave(self, *, clean):
        self.connection.leave(clean=clean)
        self.connection.close()

    def confirm(self, publish, confirm):
        self.world.confirmed(confirm)

    def deliver(self, consumer, delivery, *, shared):
        for id_, body in zip(delivery.all_ids(), delivery.batch.bodies):
            self.world.delivered(self, delivery.queue, id_, int(body))
        return 100

    def dismiss(self, error, queue=None):
        self.consumers.pop(queue)


class World(Simulation):
    def __init__(self, seed):
        super().__init__(seed)
        self.sent = {}  # by number: key, earliest and latest delivery
        self.owed, self.refused, self.acked, self.gone_for_good = set(), set(), set(), set()
        self.disturbed, self.ids, self.newest, self.batches = set(), {}, {}, []
        self.failed = set()

    async def open(self):
        self.disk.full = False
        self.broker = await self.finish(Broker.open(parse_config(CONFIG), {}, self.disk, LoopClock()))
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
        if not client.consumers[queue].acks:
            self.expect((queue, id_) not in client.heard, f"{message} reached a listener twice")
            client.heard.add((queue, id_))
            if not earliest and message not in self.failed:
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
            if client.channel.outbox.credit.timed_out:
                client.held.clear()

    # What happens to the broker.

    async def publish(self):
        choice, first = self.random.choice, len(self.sent)
        numbers = range(first, first + choice([1, 1, 1, 4, 30]))
        ttls, delays = (
            [choice(some) for _ in numbers] if choice([0, 1]) else [choice(some)] * len(numbers)
            for some in ([inf, inf, inf, inf, 5, 70], [0, 0, 0, 0, 0, 0, 3, 3.01, 60, 61, 61.5])
        )
        for number, ttl, delay in zip(numbers, ttls, delays):
            self.sent[number] = [choice(list(ROUTES)), self.loop.now + delay if delay else 0, inf, ttl + delay]
        bodies = [str(number).encode().ljust(choice([5, 5, 3000])) for number in numbers]
        batch = Batch([self.sent[n][0] for n in numbers], bodies, bytes(len(bodies)), extras=Extras(ttls, delays))
        self.batches.append(numbers)
        self.publisher.channel.publish(m.Publish(batch, ref=len(self.batches) - 1))

    async def join(self):
        if len(self.clients) < 4:
            self.clients.append(client := Client(self))
            acks = self.random.random() < 0.8
            client.channel.set_prefetch(self.random.choice([1, 3, 50] if acks else [0, 1]))
            for queue in self.random.choice(["a", "b", "ab"]):
                client.consumers[queue] = client.channel.consume(queue, acks=acks)

    async def settle(self):
        self.notice_timeouts()
        for client in self.clients:
            client.channel.set_prefetch(None if client.channel.outbox.credit.prefetch else self.random.choice([0, 1]))
            for queue, id_ in self.random.sample(list(client.held), self.random.randint(0, len(client.held))):
                number, spans = client.held.pop((queue, id_)), [(id_, id_ + 1)]
                if self.random.random() < 0.75:
                    self.acked.add((queue, number))
                    client.channel.ack(client.consumers[queue], spans)
                else:
                    self.failed.add((queue, number))
                    reason = "max_attempts" if self.random.random() < 0.8 else "rejected"
                    nack = api.Nack("why", self.random.choice([None, 0, 40]), reason)
                    client.channel.nack(client.consumers[queue], spans, nack)

    async def leave(self):
        if self.clients:
            self.clients.pop(self.random.randrange(len(self.clients))).leave(clean=self.random.random() < 0.5)

    async def wait(self):
        self.loop.now += self.random.choice([0.03, 0.03, 1, 4, ACK_TIMEOUT + 1])
        await self.turns(2)

    async def restart(self):
        self.disk.full = False
        while self.clients:
            self.clients.pop().leave(clean=True)
        await self.turns(3)
        await self.finish(self.broker.stop(60))
        self.check_running()
        self.gone_for_good |= self.acked
        self.acked = set()
        await self.open()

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
        await self.finish(self.turns(50))
        missing = self.owed - ever_acked - await self.finish(self.still_stored())
        self.expect(not missing, f"confirmed messages were lost: {sorted(missing)[:5]}")
        for _ in range(2):
            for queue in ("a", "b", "dead-letter"):
                await self.finish(self.publisher.connection.command("purge", {"queue": queue}))
        await self.finish(self.broker.stop(60))
        self.check_running()
        overview = self.broker.reports.overview()
        self.expect(not overview["totals"].corrupt, "the counts were wrong")
        rows = [key for key in self.disk.rows if key[:1] in b"st"]
        self.expect(not (rows or self.disk.payloads or overview["memory"] or overview["messages"]), "space leaked")
        return self.faults

    async def still_stored(self):
        found = set()
        for queue in ("a", "b", "dead-letter"):
            messages = json.loads(
                encode(await self.publisher.connection.command("peek", {"queue": queue, "limit": 9999}))
            )
            self.expect(len({message["id"] for message in messages}) == len(messages), f"{queue} has an id twice")
            for message in messages:
                found.add((message.get("headers", {}).get("x-queue", queue), int(b64decode(message["content"]))))
        return found


@pytest.fixture
def simulate(monkeypatch):
    # So that the small batches here are hollowed too.
    monkeypatch.setattr(upkeep, "HOLLOW_AFTER", 1)
    monkeypatch.setattr(log, "_LARGE_WEIGHT", 0)

    return lambda seed: World.play(seed, 500)


@pytest.mark.parametrize("seed", range(40))
def test_every_confirmed_message_is_acked_dead_lettered_or_still_queued(simulate, seed):
    assert simulate(seed) == []


def lose_what_is_returned(monkeypatch):
    monkeypatch.setattr(Backlog, "give_back", Backlog.ack)


def confirm_before_the_commit(monkeypatch):
    taken = Receipt.taken
    monkeypatch.setattr(Receipt, "taken", lambda receipt, routed, _: taken(receipt, routed, False))


def deliver_the_newest_first(monkeypatch):
    head = Backlog.head

    def last_of_the_run(backlog, cursor, most, now):
        found = head(backlog, cursor, most, now)
        return (found[0], found[2] - 1, found[2]) if isinstance(found, tuple) else found

    monkeypatch.setattr(Backlog, "head", last_of_the_run)
    monkeypatch.setattr(Cursor, "advance", lambda cursor, start, end: cursor.unsent.remove(start, end) and start)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [(lose_what_is_returned, "lost"), (confirm_before_the_commit, "lost"), (deliver_the_newest_first, "out of order")],
)
def test_the_simulation_catches_a_planted_bug(simulate, monkeypatch, plant, symptom):
    plant(monkeypatch)
    assert any(symptom in fault for seed in range(5) for fault in simulate(seed))
