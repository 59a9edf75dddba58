"""What grows with use: backlogs, timers, idle queues and bindings. `--scale 10` tries ten times as much."""

import asyncio
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from benchmarks import servers
from benchmarks.report import arguments, figure, machine, table
from benchmarks.roles import Job, play, rate
from benchmarks.with_hanmq import QUEUE, consume, produce
from hanmq.core.routing.exchanges import TopicExchange
from hanmq.protocol.batch import Batch
from hanmq.protocol.bindings import Binding
from hanmq_client import Admin, AsyncAdmin, Consumer, Producer

MIB = 2**20
ONE_QUEUE = f'[queues."{QUEUE}"]\nrequire_ack = true'
WAITS = (3600, 86400)
Rows = Iterator[tuple[str, str]]


def peak_resident(server: servers.Running) -> float:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def folder_size(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.glob("hanmq-data/*")) / MIB


def idle_cpu(server: servers.Running) -> str:
    time.sleep(1)
    return f"{psutil.Process(server.pid).cpu_percent(4):.1f}% of a core"


@contextmanager
def restarted(config: str, folder: Path) -> Iterator[tuple[servers.Running, str]]:
    """The broker before it was killed; the time runs from the launch to the first answer."""
    started = time.monotonic()
    with servers.hanmq(config, folder) as server, Admin(server.url) as admin:
        admin.overview()
        yield server, f"{time.monotonic() - started:.2f} s"


def drain(job: Job) -> float:
    return job.ready()


def backlog(count: int, size: int) -> Rows:
    with servers.hanmq() as server:
        live = rate(Job(server.url, count // 4, size), consume, produce)
    with servers.scratch() as folder:
        with servers.hanmq(ONE_QUEUE, folder) as server:
            play(Job(server.url, count, size), produce)
            peak = peak_resident(server)
        with restarted(ONE_QUEUE, folder) as (server, took):
            drained = rate(Job(server.url, count, size), consume, drain)
            ended = time.monotonic()
            while (left := folder_size(folder)) >= 64 and time.monotonic() < ended + 120:
                time.sleep(0.1)
            yield "Peak resident memory", f"{max(peak, peak_resident(server)):.0f} MiB"
            yield "Start after SIGKILL", took
            yield "Drain", f"{figure(drained)} a second, {drained / live:.0%} of the live rate"
            yield "Folder afterwards", f"{left:.0f} MiB, after {time.monotonic() - ended:.0f} s"


def with_own(option: str, count: int) -> Callable[[servers.Running], float]:
    """Each of these fills a queue, and returns the seconds that the part to be measured took."""

    def fill(server: servers.Running) -> float:
        chance, content, started = random.Random(1), bytes(128), time.monotonic()
        with Producer(server.url, timeout=300) as producer:
            for _ in range(count):
                producer.send(content, "bench.key", wait=False, **{option: chance.uniform(*WAITS)})
        return time.monotonic() - started

    return fill


def nacked(count: int, fields: Callable[[int], dict[str, Any]]) -> Callable[[servers.Running], float]:
    def fill(server: servers.Running) -> float:
        play(Job(server.url, count), produce)
        started = time.monotonic()
        with Consumer(server.url) as consumer:
            consumer.register(QUEUE)
            for number, message in zip(range(count), consumer):
                message.nack(**fields(number))
        with Admin(server.url, timeout=300) as admin:
            while (queue := admin.queues(search=QUEUE)[0])["ready"] + queue["unacked"]:
                time.sleep(0.05)
        return time.monotonic() - started

    return fill


def distinct(count: int, fill: Callable[[servers.Running], float], queue: str = QUEUE, skip: float = 0) -> Rows:
    """For the drain, the broker's wall clock is set `skip` seconds ahead, so that all is due."""
    with servers.scratch() as folder:
        with servers.hanmq(ONE_QUEUE, folder) as server:
            yield "In", f"{figure(count / fill(server))} a second, at up to {peak_resident(server):.0f} MiB"
            yield "CPU while they wait", idle_cpu(server)
        with restarted(ONE_QUEUE, folder) as (server, took):
            yield "Start after SIGKILL", f"{took}, {server.resident / MIB:.0f} MiB"
        with servers.hanmq(ONE_QUEUE, folder, skip=skip) as server:
            drained = rate(Job(server.url, count, options={"queues": queue}), consume, drain)
            yield "Drain", f"{figure(drained)} a second, at up to {peak_resident(server):.0f} MiB"


def lateness(count: int) -> Rows:
    late = []
    with servers.hanmq(ONE_QUEUE) as server, Producer(server.url) as producer, Consumer(server.url) as consumer:
        consumer.register(QUEUE)
        consumer.on_message(lambda message: late.append(time.time() - message.content))
        chance, first = random.Random(1), time.time() + 10
        for _ in range(count):
            due = first + chance.uniform(0, 20)
            producer.send(due, "bench.key", wait=False, delay=max(0, due - time.time()))
        while len(late) < count:
            time.sleep(0.1)
    late.sort()
    yield "Late by (ms: least, p50, p99)", figure(tuple(1000 * late[count * share // 100] for share in (0, 50, 99)))


def idle_queues(count: int) -> Rows:
    async def declare(url: str) -> None:
        async with AsyncAdmin(url, timeout=300) as admin:
            for number in range(count):
                await admin.declare(f"device.{number}.events")

    with servers.hanmq() as server, Admin(server.url) as admin:
        admin.declare("first")
        before = server.resident
        asyncio.run(declare(server.url))
        yield "CPU", idle_cpu(server)
        yield "Memory for each", f"{(server.resident - before) / count / 1000:.1f} KB"


def routing(most: int) -> Rows:
    def microseconds(bindings: int) -> float:
        exchange: TopicExchange[int] = TopicExchange()
        for number in range(bindings):
            exchange.bind(Binding(key=["device.{}.#", "*.{}.alarm.*"][number % 2].format(number)), number)
        keys = [f"device.{number * 7919 % bindings}.alarm.{number}" for number in range(200_000)]
        started = time.monotonic()
        assert all(exchange.route(Batch(keys, [], b"")))
        return (time.monotonic() - started) / len(keys) * 1e6

    few, many = map(statistics.median, zip(*[(microseconds(100), microseconds(most)) for _ in range(3)]))
    yield "A key never seen before", f"{many:.1f} µs, {many / few:.2f}x that with 100 bindings"


def help_time() -> Rows:
    def once() -> float:
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "hanmq", "--help"], check=True, capture_output=True)
        return time.monotonic() - started

    yield "Time", f"{statistics.median(once() for _ in range(9)):.2f} s"


def _own_delay(_: int) -> dict[str, Any]:
    return {"delay": random.uniform(*WAITS)}


def _own_error(number: int) -> dict[str, Any]:
    return {"requeue": False, "error": f"order {number} has no address"}


def main() -> None:
    cases = {
        "large": ("A backlog of {:,} messages of 4 KiB", 2**19, lambda count: backlog(count, 4096)),
        "small": ("A backlog of {:,} messages of 128 B", 10**7, lambda count: backlog(count, 128)),
        "delays": (
            "{:,} messages with a delay each",
            10**7,
            lambda n: distinct(n, with_own("delay", n), skip=WAITS[1]),
        ),
        "ttls": ("{:,} with a TTL each", 10**6, lambda n: distinct(n, with_own("ttl", n))),
        "retries": ("{:,} with a retry each", 10**6, lambda n: distinct(n, nacked(n, _own_delay), skip=WAITS[1])),
        "errors": ("{:,} with an error each", 10**6, lambda n: distinct(n, nacked(n, _own_error), "dead-letter")),
        "lateness": ("{:,} fall due over 20 s", 500_000, lateness),
        "queues": ("{:,} idle queues", 10_000, idle_queues),
        "routing": ("{:,} bindings", 100_000, routing),
        "help": ("`hanmq --help`", 1, lambda _: help_time()),
    }
    options, rows = arguments(__doc__, list(cases)), []
    for title, count, measure in map(cases.__getitem__, options.only):
        count = int(count * options.scale)
        rows += [[title.format(count) * (not index), *row] for index, row in enumerate(measure(count))]
    table(["Load", "Measure", "Result"], rows)
    print(machine())


if __name__ == "__main__":
    main()
