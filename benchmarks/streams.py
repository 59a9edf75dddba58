"""Streams: writing, replay from disk, finding a rare key, and many listeners. Messages have 128 bytes."""

import asyncio
import json
import logging
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

import uvloop

from benchmarks import servers, with_hanmq, with_nats, with_sockets
from benchmarks.report import Rows, figure, medians, report_parts
from benchmarks.roles import KEYS, Job, Role, play, processor_time
from benchmarks.scale import peak_resident
from hanmq_client import AsyncConsumer, AsyncProducer, Consumer, Producer

QUEUE = '[queues.events]\nbindings = ["bench.#"]\n'
STREAM = f"{QUEUE}retain = 86400\n"
RARE = "bench.rare.key"


def keys(count: int) -> dict[str, list[str]]:
    return {"keys": [f"bench.key.{number}" for number in range(count)]}


# Writing.


async def timed(role: Role, job: Job) -> float:
    started = await role(job)
    return time.monotonic() - started


def write_rate(config: str, role: Role, job: Job) -> float:
    with servers.hanmq(config) as server:
        return job.count / play(replace(job, url=server.url), partial(timed, role))[0]


def writing(scale: float, rounds: int) -> Rows:
    loads = {
        "Pipelined, 64 keys": (with_hanmq.produce, 2_000_000, {}),
        "Pipelined, 5,000 keys": (with_hanmq.produce, 2_000_000, keys(5000)),
        "Pipelined, no key twice": (with_hanmq.produce, 300_000, keys(int(300_000 * scale))),
        "100 connections that each wait, 5,000 keys": (
            with_hanmq.produce_and_wait,
            40_000,
            keys(5000) | {"callers": 100},
        ),
        "1 connection that waits": (with_hanmq.produce_and_wait, 4000, {"callers": 1}),
    }
    for name, (role, count, options) in loads.items():
        job = Job("", int(count * scale), options=options)
        runs = {"stream": partial(write_rate, STREAM, role, job), "queue": partial(write_rate, QUEUE, role, job)}
        ours, plain = medians(runs, rounds).values()
        yield name, f"{figure(ours)} a second, {ours / plain:.0%} of a queue's rate"


# Replay.


async def replay(job: Job) -> float:
    left = job.count
    async with AsyncConsumer(job.url) as consumer:
        started = await job.all_ready()
        await consumer.register(job.options.get("queue", "events"), after=0, **job.options.get("fields", {}))
        async for message in consumer:
            message.ack()
            left -= 1
            if not left:
                break
        return time.monotonic() - started


def replay_blocking(job: Job) -> float:
    with Consumer(job.url) as consumer:
        started = job.ready()
        consumer.register("events", after=0)
        assert sum(1 for _ in islice(consumer, job.count)) == job.count
        return time.monotonic() - started


def replay_in_node(job: Job) -> float:
    started = with_hanmq.in_node("replay", job)
    return time.monotonic() - started


def replay_by_command(job: Job) -> float:
    command = [sys.executable, "-m", "hanmq", "read", "events", "--url", job.url]
    started, printed = with_hanmq.in_subprocess(job, command, lambda _: None, b"")
    assert printed.count(b"\n") == job.count
    return time.monotonic() - started


def replay_rate(role: Role, count: int, share: float = 1, **options: object) -> float:
    with servers.scratch() as folder:
        with servers.hanmq(STREAM, folder) as server, Producer(server.url) as producer:
            for key in Job("", count).routing_keys():
                producer.send("x" * 128, key, wait=False)
        with servers.hanmq(STREAM, folder) as server:
            return count * share / play(Job(server.url, int(count * share), options=options), role)[0]


def jetstream_rates(count: int) -> tuple[float, float]:
    with servers.nats() as server:
        play(job := Job(server.url, count), with_nats.make_stream)
        written = count / play(replace(job, pipe=None), partial(timed, with_nats.produce_to_stream))[0]
        return count / play(replace(job, pipe=None), with_nats.replay)[0], written


def replaying(scale: float, rounds: int) -> Rows:
    count = int(2_000_000 * scale) // 64 * 64
    runs: dict[str, Callable[[], object]] = {
        "The async client": partial(replay_rate, replay, count),
        "The blocking client": partial(replay_rate, replay_blocking, count),
        "JavaScript": partial(replay_rate, replay_in_node, count // 2),
        "`hanmq read`": partial(replay_rate, replay_by_command, count // 2),
        "Every second message, by 32 `keys`": partial(replay_rate, replay, count, 1 / 2, fields={"keys": KEYS[::2]}),
        "Through a queue with a `source`, acked": partial(
            replay_rate, replay, count, queue="own", fields={"source": "events"}
        ),
    }
    got = medians(runs | {"JetStream": partial(jetstream_rates, count // 8)}, rounds)
    theirs, written = got.pop("JetStream")
    yield "JetStream, with an ordered consumer", f"{figure(theirs)} a second; it was written at {figure(written)}"
    for name, ours in got.items():
        yield name, f"{figure(ours)} a second, {ours / theirs:.1f}x JetStream"


# A rare key.


def fill_with_a_rare_key(job: Job) -> None:
    content, every = job.content(), job.count // 60
    with Producer(job.url) as producer:
        job.ready()
        for number, key in enumerate(job.routing_keys(), 1):
            producer.send(content, key if number % every else RARE, wait=False)


def milliseconds_for(read: Callable[[Consumer], list[object]], count: int, url: str) -> float:
    with Consumer(url) as consumer:
        started = time.monotonic()
        assert len(read(consumer)) == count
        return 1000 * (time.monotonic() - started)


def the_last_50(key: str, consumer: Consumer) -> list[object]:
    consumer.register("events", keys=key, last=50)
    return list(islice(consumer, 50))


def finding(scale: float, rounds: int) -> Rows:
    reads = {
        "The last 50 of a rare key": (partial(the_last_50, RARE), 50),
        "The same by `history`": (lambda consumer: consumer.history("events", RARE, limit=50), 50),
        "The last 50 of a common key": (partial(the_last_50, KEYS[0]), 50),
        "A key that is not there": (lambda consumer: consumer.history("events", "bench.none.#"), 0),
    }
    for key_count in (64, 5000):
        with servers.scratch() as folder:
            with servers.hanmq(STREAM, folder) as server:
                play(Job(server.url, int(10_000_000 * scale), options=keys(key_count)), fill_with_a_rare_key)
            for name, (read, count) in reads.items():
                times = []
                for _ in range(rounds):
                    with servers.hanmq(STREAM, folder) as server:
                        times.append(milliseconds_for(read, count, server.url))
                yield f"{name}, among {key_count:,} keys", f"{figure(statistics.median(times))} ms"


# Many listeners.


def listen_by_socket(job: Job, count: int) -> list[object]:
    socks = with_sockets.connect_many(job, count, subscribe=False)
    for number, sock in enumerate(socks):
        envelope = {
            "type": 0,
            "extend": "events",
            "keys": f"bench.key.{number}",
            "subscription": "~1",
            "progress": True,
        }
        with_sockets.request(job, sock, json.dumps(envelope | {"ref": 1}))
    return socks


def listener_costs(listeners: int, count: int) -> tuple[float, ...]:
    """The broker's microseconds for a lone publish that reaches one listener, and its KB for a listener."""
    with servers.hanmq(STREAM) as server, Producer(server.url) as producer:
        job = Job(server.url, count, options=keys(listeners))
        producer.send(b"", "bench.warm")
        resident, socks = server.resident, listen_by_socket(job, listeners)
        grown, before = server.resident - resident, processor_time(server.pid)
        for key in job.routing_keys():
            producer.send(bytes(128), key)
        spent = processor_time(server.pid) - before
        assert all(b'"type":1' in sock.recv(4096) for sock in socks[:count])
        return 1e6 * spent / count, grown / listeners / 1000


async def resume_all(listeners: int) -> tuple[float, float]:
    """Seconds from a launch until each Python client has had what it missed, and the broker's most memory."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    names, port = keys(listeners)["keys"], servers.free_port()
    with servers.scratch() as folder:
        with servers.hanmq(STREAM, folder, port=port) as server:
            consumers = [AsyncConsumer(server.url, timeout=120) for _ in names]
            for consumer, key in zip(consumers, names):
                await consumer.register("events", keys=key)
        with servers.hanmq(STREAM, folder) as elsewhere:
            async with AsyncProducer(elsewhere.url) as producer:
                for key in names * 10:
                    await producer.send(bytes(128), key, wait=False)
        started = time.monotonic()
        with servers.hanmq(STREAM, folder, port=port) as server:
            for consumer in consumers:
                for _ in range(10):
                    assert await consumer.receive(120)
            result = time.monotonic() - started, peak_resident(server)
            await asyncio.gather(*(consumer.close() for consumer in consumers))
            return result


def listening(scale: float, rounds: int) -> Rows:
    many = int(5000 * scale)
    got = medians({f"{count:,}": partial(listener_costs, count, max(many, 10_000)) for count in (50, many)}, rounds)
    for name, (spent, _) in got.items():
        yield f"The broker's time for a lone publish, with {name} listeners", f"{figure(spent)} µs"
    yield "Memory for a listener, with its connection", f"{figure(got[f'{many:,}'][1])} KB"
    seconds, peak = medians({"resuming": lambda: uvloop.run(resume_all(many))}, rounds)["resuming"]
    yield f"From a restart until {many:,} Python clients have resumed", f"{seconds:.1f} s, at up to {peak:.0f} MiB"


PARTS = {"writing": writing, "replaying": replaying, "finding": finding, "listening": listening}


def main() -> None:
    logging.getLogger("hanmq_client").setLevel(logging.ERROR)
    report_parts(__doc__, PARTS)


if __name__ == "__main__":
    main()
