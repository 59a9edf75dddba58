"""Each queue's status through the real broker, on a clock that the test moves, and watched every second."""

import asyncio
from itertools import groupby

import pytest

from hanmq.broker.api import Nack
from hanmq.broker.broker import Broker
from hanmq.config import parse_config
from hanmq.core.access import Grant
from hanmq.protocol.batch import Batch
from hanmq.protocol.messages import Publish
from tests.support.simulated import LoopClock, QuietPeer, Simulation


class Client(QuietPeer):
    """A worker takes `seconds` over each job, one at a time, and fails those that `fails` names."""

    def __init__(self, broker, name, seconds=None, fails=lambda _: False, prefetch=5):
        self.name, self.seconds, self.fails, self.held, self.busy_for, self.count = name, seconds, fails, [], 0, 0
        self.channel = broker.connect(self, Grant("admin", admin=True)).channel(self)
        self.channel.set_prefetch(prefetch)

    def confirm(self, publish, confirm): ...

    def deliver(self, consumer, delivery, *, shared):
        self.held += delivery.all_ids()
        return 1

    def work_a_second(self):
        self.busy_for = self.busy_for + 1 if self.held else 0
        while self.held and self.seconds is not None and self.busy_for >= self.seconds:
            self.busy_for, self.count, id_ = self.busy_for - self.seconds, self.count + 1, self.held.pop(0)
            if self.fails(self.count):
                self.channel.nack(self.consumer, [(id_, id_ + 1)], Nack())
            else:
                self.channel.ack(self.consumer, [(id_, id_ + 1)])


class Watch(Simulation):
    async def run(self, scene):
        settings, workers, arrivals, seconds = scene
        config = parse_config({"queues": {"q": settings}})
        self.broker = await self.finish(Broker.open(config, {}, self.disk, LoopClock()))
        self.queue, producer = self.broker.parts.catalogue.queue("q"), Client(self.broker, "producer")
        clients = [Client(self.broker, f"worker-{number}", **worker) for number, worker in enumerate(workers)]
        for client in clients:
            client.consumer = client.channel.consume("q", acks=True)
        self.seen = []
        for second in range(seconds):
            if count := arrivals(second):
                producer.channel.publish(Publish(Batch(["q"] * count, [bytes(10)] * count, bytes(count))))
            for client in clients:
                client.work_a_second()
            self.loop.now += 1
            for _ in range(2):
                await self.finish(asyncio.sleep(0))
            self.seen.append(self.broker.reports.queue(self.queue))
        self.chart = self.broker.reports.monitor.chart(self.queue)
        self.check_running()
        self.broker.parts.services.runtime.halt()
        return self

    @property
    def statuses(self):
        return [status for status, _ in groupby(row["status"] for row in self.seen)]


def watch(settings, workers, arrivals, seconds=200):
    return Watch.play(0, (settings, workers, arrivals, seconds))


def every(seconds, count=1):
    return lambda second: count * (second % seconds == 0)


def once(count):
    return lambda second: count * (second == 0)


HUNG, QUICK = {}, {"seconds": 0.1}
SCENES = {
    "a healthy queue": ({}, [QUICK], lambda second: second * 7 % 5, ["ok"]),
    "rare long jobs": ({}, [{"seconds": 20}], every(30), ["ok"]),
    "nobody subscribed": ({}, [], every(1), ["no_consumer"]),
    "a hung worker and a TTL": ({"ttl": 15}, [HUNG], every(1), ["ok", "losing", "stuck"]),
    "a hung worker and drop_oldest": (
        {"max_messages": 9, "overflow": "drop_oldest"},
        [HUNG],
        every(1),
        ["ok", "losing", "stuck"],
    ),
    "a worker that is silent after its timeout": ({"ack_timeout": 30}, [HUNG], once(3), ["ok", "stuck"]),
    "20 s a job": ({}, [{"seconds": 20}], every(5), ["ok", "slow"]),
    "one hung worker among working ones": ({}, [QUICK, HUNG, QUICK], every(1, 3), ["ok", "slow", "stuck"]),
    "one error in 15 while falling behind": (
        {},
        [{"seconds": 0.5, "fails": lambda n: n % 15 == 0}],
        every(1, 4),
        ["ok", "slow"],
    ),
    "bare nacks that back off to a minute": (
        {"max_attempts": 99},
        [{"seconds": 0.1, "fails": bool}],
        once(5),
        ["ok", "failing"],
    ),
    "at max_bytes": ({"max_bytes": 55}, [], lambda second: int(second < 5), ["no_consumer", "full"]),
    "at max_messages while a worker nibbles": (
        {"max_messages": 50},
        [{"seconds": 3}],
        every(1),
        ["ok", "slow", "full"],
    ),
    "a burst that is worked off": ({}, [{"seconds": 0.5}], once(60), ["ok", "slow", "ok"]),
    "a worker that recovers": ({}, [{"seconds": 0.1, "fails": lambda n: n < 9}], every(2), ["ok", "failing", "ok"]),
    "paused": ({"paused": True}, [QUICK], every(1), ["paused"]),
    "a stream": ({"retain": 30}, [], every(1), ["ok"]),
}


@pytest.mark.parametrize("name", SCENES)
def test_the_status_is_right_and_does_not_flicker(name):
    *scene, statuses = SCENES[name]
    assert watch(*scene).statuses == statuses


def test_stuck_names_the_connection_and_out_counts_only_work_done():
    assert "'worker-1' at simulated" in watch({}, [QUICK, HUNG], every(1, 2), 30).seen[-1]["why"]
    last = watch({"ttl": 5}, [HUNG], every(1, 4), 40).seen[-1]
    assert last["rates"] == {"in": pytest.approx(4, abs=0.8), "out": 0} and last["totals"].expired > 100


def test_a_chart_holds_the_last_hour_in_a_few_hundred_points():
    chart = watch({}, [QUICK], lambda second: 2 * (second > 3000 or not second), 3800).chart
    assert 3500 < chart[0][0] <= 3600 and len(chart) < 400
    assert {point[3] for point in chart if point[0] > 820} == {0} and {point[3] for point in chart[-30:]} == {2}
