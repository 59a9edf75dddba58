"""HanMQ beside NATS, RabbitMQ and Redis, in one run."""

import json
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from importlib.metadata import version
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks import servers, with_hanmq, with_nats, with_rabbitmq, with_redis, with_sockets
from benchmarks.report import COSTS, arguments, figure, machine, medians, table
from benchmarks.roles import Job, Role, latency, rate
from tests.support import released

Server = Callable[[], AbstractContextManager[servers.Running]]


class Contender(NamedTuple):
    server: Server
    consume: Role
    produce: Role
    count: int
    options: dict[str, Any] = {}  # noqa: RUF012


class Work(NamedTuple):
    title: str
    unit: str
    contenders: dict[str, Contender]
    size: int = 128
    measure: Callable[[Job, Role, Role], Any] = rate


IN_MEMORY, PAUSE = {"ack": False}, {"pause": 0.002}
NATS_WEB, STREAMS = partial(servers.nats, websocket=True), partial(servers.rabbitmq, streams=True)
ASYNC, BLOCKING = (with_hanmq.consume, with_hanmq.produce), (with_hanmq.consume_blocking, with_hanmq.produce_blocking)
JETSTREAM = (servers.nats, with_nats.consume_from_stream, with_nats.produce_to_stream)
CORE_NATS = (servers.nats, with_nats.consume, with_nats.produce)
QUORUM = (servers.rabbitmq, with_rabbitmq.consume, with_rabbitmq.produce)
NODE = (partial(with_hanmq.in_node, "consume"), partial(with_hanmq.in_node, "produce"))
STREAM = (STREAMS, with_rabbitmq.consume_from_stream, with_rabbitmq.produce_to_stream)
SOCKETS = (with_sockets.consume, with_sockets.produce)


def singly(title: str, options: dict[str, Any], peer: str, server: Server, roles: ModuleType) -> Work:
    count = 1500 if "pause" in options else 5000
    contenders = {
        name: Contender(its_server, its.consume_singly, its.produce_singly, count, options)
        for name, its_server, its in (("HanMQ", servers.hanmq, with_hanmq), (peer, server, roles))
    }
    return Work(title, "µs, p50 / p99", contenders, measure=latency)


def waiting(callers: int, count: int) -> Work:
    """The peers get as many messages as take them about as long."""
    options, share = {"callers": callers}, count // 2
    contenders = {"HanMQ": Contender(servers.hanmq, with_hanmq.consume, with_hanmq.produce_and_wait, count, options)}
    adding = with_redis.produce_and_wait
    if callers == 1:
        blocking = with_hanmq.consume_blocking, with_hanmq.produce_and_wait_blocking
        contenders["HanMQ, blocking"] = Contender(servers.hanmq, *blocking, count, options)
        adding = with_redis.produce_and_wait_blocking
    contenders |= {
        "Redis Streams": Contender(servers.redis, with_redis.consume, adding, count, options),
        "JetStream, push": Contender(*JETSTREAM[:2], with_nats.produce_to_stream_and_wait, share, options),
        "RabbitMQ quorum": Contender(*QUORUM[:2], with_rabbitmq.produce_and_wait, share, options),
    }
    who = f"{callers} connections that each wait" if callers > 1 else "1 connection that waits"
    return Work(f"Durable, acked, {who}", "messages a second", contenders)


def beside_release(title: str, consume: Role, produce: Role, count: int, options: dict[str, Any]) -> Work:
    old = partial(servers.hanmq, python=released.PYTHON[0], source=released.PACKAGES)
    contenders = {
        "HanMQ": Contender(servers.hanmq, consume, produce, count, options),
        "HanMQ 0.1.0": Contender(old, consume, produce, count, options | {"source": released.PACKAGES}),
    }
    return Work(title, "messages a second", contenders)


WORKS = {
    "durable": Work(
        "Durable, acked, 128 B",
        "messages a second",
        {
            "HanMQ": Contender(servers.hanmq, *ASYNC, 2_000_000),
            "HanMQ, blocking": Contender(servers.hanmq, *BLOCKING, 2_000_000),
            "JetStream, push": Contender(*JETSTREAM, 100_000),
            "JetStream, pull": Contender(*JETSTREAM, 100_000, {"pull": True}),
            "RabbitMQ quorum": Contender(*QUORUM, 60_000),
            "Redis Streams": Contender(servers.redis, with_redis.consume, with_redis.produce, 200_000),
            "RabbitMQ stream": Contender(*STREAM, 500_000),
        },
    ),
    "batches": Work(
        "Durable, 128 B, 500 to a call",
        "messages a second",
        {
            "HanMQ": Contender(servers.hanmq, with_hanmq.consume_blocking, with_hanmq.produce_many, 2_000_000),
            "RabbitMQ stream": Contender(*STREAM, 1_000_000, {"batches": True}),
        },
    ),
    "memory": Work(
        "In memory, 128 B",
        "messages a second",
        {
            "HanMQ": Contender(servers.hanmq, *ASYNC, 2_000_000, IN_MEMORY),
            "HanMQ, blocking": Contender(servers.hanmq, *BLOCKING, 2_000_000, IN_MEMORY),
            "Core NATS": Contender(*CORE_NATS, 600_000),
        },
    ),
    "durable-4k": Work(
        "Durable, acked, 4 KiB",
        "messages a second",
        {
            "HanMQ": Contender(servers.hanmq, *ASYNC, 150_000),
            "JetStream, push": Contender(*JETSTREAM, 60_000),
            "JetStream, pull": Contender(*JETSTREAM, 60_000, {"pull": True}),
        },
        size=4096,
    ),
    "memory-4k": Work(
        "In memory, 4 KiB",
        "messages a second",
        {"HanMQ": Contender(servers.hanmq, *ASYNC, 300_000, IN_MEMORY), "Core NATS": Contender(*CORE_NATS, 300_000)},
        size=4096,
    ),
    "waiting-100": waiting(100, 80_000),
    "waiting-10": waiting(10, 30_000),
    "waiting-1": waiting(1, 6000),
    "latency-memory": singly("One at a time, in memory", IN_MEMORY, "Core NATS", servers.nats, with_nats),
    "latency-durable": singly("One at a time, durable", {}, "RabbitMQ quorum", servers.rabbitmq, with_rabbitmq),
    "paused-memory": singly(
        "The same after 2 ms idle, in memory", IN_MEMORY | PAUSE, "Core NATS", servers.nats, with_nats
    ),
    "paused-durable": singly(
        "The same after 2 ms idle, durable", PAUSE, "RabbitMQ quorum", servers.rabbitmq, with_rabbitmq
    ),
    "10000-queues": beside_release("Durable, acked, over 10,000 queues", *ASYNC, 300_000, with_hanmq.queues(10_000)),
    "javascript": beside_release("Durable, acked, the JavaScript client", *NODE, 600_000, {}),
    "broadcast": Work(
        "One queue to 1,000 JSON listeners",
        "deliveries a second",
        {
            "HanMQ": Contender(servers.hanmq, *SOCKETS, 8000, {"copies": 1000}),
            "NATS over WebSocket": Contender(NATS_WEB, *SOCKETS, 8000, {"copies": 1000, "nats": True}),
        },
    ),
    "frames": Work(
        "One JSON envelope a frame",
        "messages a second",
        {
            "HanMQ": Contender(servers.hanmq, *SOCKETS, 500_000),
            "Bare relay": Contender(servers.bare_relay, *SOCKETS, 200_000),
        },
    ),
}


def idle_memory(job: Job, server: servers.Running) -> float:
    with_sockets.connect(job, subscribe=False).close()
    before = server.resident
    socks = with_sockets.connect_many(job, job.count, subscribe=False)
    time.sleep(1)
    return (server.resident - before) / len(socks) / 1000


IDLE = "idle"
WORKS[IDLE] = Work(
    "Memory for each of 10,000 idle connections",
    "KB",
    {
        "HanMQ": Contender(servers.hanmq, *SOCKETS, 10_000),
        "NATS over WebSocket": Contender(NATS_WEB, *SOCKETS, 10_000, {"nats": True}),
    },
)


def run(work: Work, contender: Contender, scale: float) -> tuple[float, ...]:
    """The work's figures, and then the three processor times."""
    with contender.server() as server:
        count = max(1, int(contender.count * scale))
        job = Job(server.url, count, work.size, contender.options, server_pid=server.pid)
        if work is WORKS[IDLE]:
            return idle_memory(job, server), 0, 0, 0
        result = work.measure(job, contender.consume, contender.produce)
        return *(result if isinstance(result, tuple) else [result]), *job.costs()


def ratio(ours: tuple[float, ...], theirs: tuple[float, ...]) -> str:
    return " / ".join(f"{one / other:.2f}x" for one, other in zip(ours, theirs))


def versions() -> str:
    found = [f"{name} {version(name)}" for name in ("hanmq", "websockets", "nats-py", "pika", "rstream", "redis")]
    for name in ("nats-server", "redis-server"):
        said = subprocess.run([servers.program(name), "--version"], capture_output=True, text=True).stdout
        found.append(f"{name} {re.findall(r'[0-9]+[.][0-9.]+', said)[0]}")
    found += [path.stem.rsplit("-", 1)[0] for path in servers.ROOT.glob(".tools/rabbitmq/conda-meta/rabbitmq-server-*")]
    return ", ".join(found)


def main() -> None:
    options, rows, figures = arguments(__doc__, list(WORKS)), [], {}
    for work in map(WORKS.__getitem__, options.only):
        runs = {name: partial(run, work, contender, options.scale) for name, contender in work.contenders.items()}
        figures[work.title] = results = medians(runs, options.rounds)
        for name, result in results.items():
            first, costs = name == "HanMQ", figure(result[-3:]) * any(result[-3:])
            compared = "" if first else ratio(results["HanMQ"], result[:-3])
            rows.append([f"**{work.title}** ({work.unit})" * first, name, figure(result[:-3]), compared, costs])
    table(["Work", "Contender", "Median", "HanMQ ÷ it", COSTS], rows)
    print(f"{machine()}; {versions()}.")
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
