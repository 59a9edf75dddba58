import asyncio
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from hanmq.broker.broker import Broker
from hanmq.config import ConfigError, parse_config
from tests.support.simulated import LoopClock, Simulation
from tests.support.waiting import eventually

BERLIN = ZoneInfo("Europe/Berlin")
STEP = 300


class Nights(Simulation):
    """Five-minute steps on a simulated clock, with a kill at any point of a commit now and then."""

    async def open(self):
        self.disk.full = False
        schedule = {"cron": self.cron, "timezone": "Europe/Berlin", "key": "q"}
        config = parse_config({"schedules": {"s": schedule}, "queues": {"q": {}}})
        self.broker = await self.finish(Broker.open(config, {}, self.disk, LoopClock()))

    async def run(self, plan):
        self.cron, first, hours, down = plan
        self.loop.now = first.timestamp() + 1
        await self.open()
        for step in range(1, hours * 12):
            self.loop.now += STEP
            if step in down:
                self.broker.parts.services.runtime.halt()
                continue
            await self.turns(self.random.randint(0, 8))
            if self.random.random() < 0.5 or self.broker.parts.services.runtime.halted:
                await self.crash()
            await self.finish(asyncio.sleep(0))
            await self.finish(self.turns(12))
        queue = self.broker.parts.catalogue.queues["q"]
        while queue.log.unread:
            await self.finish(queue.pager.read_entries(0))
        await self.finish(self.broker.stop(60))
        times = sorted(segment.arrived for segment in queue.log.segments() for _ in range(segment.left))
        return [datetime.fromtimestamp(time, BERLIN).strftime("%d %H:%M%z")[:-2] for time in times]


SPRING, AUTUMN = datetime(2027, 3, 27, 23, 10, tzinfo=UTC), datetime(2027, 10, 30, 22, 10, tzinfo=UTC)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("plan", "fired"),
    [
        (("30 2 * * *", SPRING, 26, ()), ["28 03:00+02", "29 02:30+02"]),
        (("30 2 * * *", AUTUMN, 28, ()), ["31 02:30+02", "01 02:30+01"]),
        (("@hourly", SPRING, 3, ()), ["28 01:00+01", "28 03:00+02", "28 04:00+02"]),
        (("0 * * * *", AUTUMN, 4, ()), ["31 01:00+02", "31 02:00+02", "31 02:00+01", "31 03:00+01"]),
        (("0 * * * *", AUTUMN, 4, range(2, 37)), ["31 02:15+01", "31 03:00+01"]),
        (("30 2 * * *", AUTUMN, 5, range(2, 36)), ["31 02:10+01"]),
    ],
    ids=["spring", "autumn", "spring-hourly", "autumn-hourly", "three-missed", "missed-in-the-repeated-hour"],
)
def test_a_schedule_fires_once_for_each_tick(plan, fired, seed):
    assert Nights.play(seed, plan) == fired


@pytest.mark.parametrize("queue", ["", "durable = false"])
def test_it_publishes_what_its_table_says(serve, connect, queue):
    table = 'cron = "* * * * * *"\nkey = "q"\ncontent = { kind = "daily" }\nheaders = { h = 1 }\ngroup = "g"'
    wire = connect(serve(f"[queues.q]\n{queue}\n[schedules.s]\n{table}"))
    first, second = eventually(lambda: len(found := wire.command("peek", queue="q")) > 1 and found)[:2]
    assert (first["content"], first["headers"], first["group"]) == ({"kind": "daily"}, {"h": 1}, "g")
    assert first["date"][:19] < second["date"][:19]


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"cron": "61 * * * *"}, "schedules.s.cron.*Bad minute.*0-59"),
        ({"cron": "@reboot"}, "schedules.s.cron.*@hourly"),
        ({"cron": "every day"}, "schedules.s.cron.*give minute"),
        ({"cron": "0 0 31 2 *"}, "schedules.s.cron"),
        ({"timezone": "Europe/Berln"}, "schedules.s.timezone.*Europe/Berlin"),
        ({"timezone": "../etc"}, "schedules.s.timezone"),
        ({"exchange": "missing"}, "schedules.s.*no exchange"),
        ({"group": "g" * 256}, "schedules.s.*`group`"),
        ({"content": float("nan")}, "schedules.s.*nan"),
    ],
)
def test_a_bad_table_stops_the_start(start, table, words):
    with pytest.raises(ConfigError, match=words):
        start(schedules={"s": {"cron": "0 3 * * *", "key": "q", **table}})


def test_a_key_that_leads_nowhere_is_logged(serve):
    broker = serve('[schedules.s]\ncron = "* * * * * *"\nkey = "reprots"')
    assert "reprots" in eventually(lambda: "schedule_unroutable" in broker.log and broker.log)
