"""Jobs: ids, groups, and requests. Messages have 128 bytes."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import partial

import nats
from nats.aio.msg import Msg

from benchmarks import servers, with_nats
from benchmarks.report import Rows, figure, medians, report_parts
from benchmarks.roles import Job, Role, each_waiting, play
from benchmarks.scale import peak_resident
from hanmq_client import AsyncConsumer, AsyncProducer, Producer

QUEUE = '[queues.jobs]\nbindings = ["bench.#"]\n'


def new_ids(job: Job) -> Iterator[tuple[str, str]]:
    prefix = os.urandom(8).hex()
    return ((key, f"{prefix}-{number}") for number, key in enumerate(job.routing_keys()))


# Ids.


async def publish_with_ids(job: Job) -> float:
    content = job.content()
    async with AsyncProducer(job.url) as producer:
        started = await job.all_ready()
        for key, dedup_id in new_ids(job):
            await producer.send(content, key, dedup_id=dedup_id, wait=False)
    return time.monotonic() - started


async def publish_to_jetstream(job: Job) -> float:
    content, stream = job.content(), (await nats.connect(job.url)).jetstream()
    started = await job.all_ready()
    confirms = [await stream.publish_async(key, content, headers={"Nats-Msg-Id": id_}) for key, id_ in new_ids(job)]
    await stream.publish_async_completed()
    assert not any(confirm.result().duplicate for confirm in confirms)
    return time.monotonic() - started


def id_costs(count: int) -> tuple[float, float]:
    """Messages a second, and the broker's most memory."""
    with servers.hanmq(QUEUE) as server:
        return count / play(Job(server.url, count), publish_with_ids)[0], peak_resident(server)


def jetstream_rate(count: int) -> float:
    with servers.nats() as server:
        play(Job(server.url, count), with_nats.make_stream)
        return count / play(Job(server.url, count), publish_to_jetstream)[0]


def ids(scale: float, rounds: int) -> Rows:
    runs = {
        "HanMQ": lambda: id_costs(int(500_000 * scale))[0],
        "JetStream": partial(jetstream_rate, int(100_000 * scale)),
    }
    ours, theirs = medians(runs, rounds).values()
    yield "Pipelined, each with an id", f"{figure(ours)} a second, {ours / theirs:.1f}x JetStream ({figure(theirs)})"


def window(scale: float, _: int) -> Rows:
    rate, peak = id_costs(count := int(10_000_000 * scale))
    yield f"{count:,} ids, with their messages queued", f"{figure(rate)} a second, at up to {peak:.0f} MiB"


# Groups.


async def publish_in_groups(job: Job) -> float:
    content, count = job.content(), job.options["groups"]
    async with AsyncProducer(job.url) as producer:
        started = await job.all_ready()
        for number, key in enumerate(job.routing_keys()):
            await producer.send(content, key, group=f"customer-{number % count}", wait=False)
    return started


async def consume_together(job: Job) -> float:
    left, done = job.count, asyncio.Event()

    async def work(consumer: AsyncConsumer) -> None:
        nonlocal left
        async for message in consumer:
            message.ack()
            left -= 1
            if not left:
                done.set()

    consumers = [AsyncConsumer(job.url) for _ in range(4)]
    await asyncio.gather(*(consumer.register("jobs") for consumer in consumers))
    workers = [asyncio.create_task(work(consumer)) for consumer in consumers]
    await job.all_ready()
    await done.wait()
    ended = time.monotonic()
    await asyncio.gather(*(consumer.close() for consumer in consumers), *workers)
    return ended


def group_rate(count: int, group_count: int) -> float:
    with servers.hanmq(QUEUE) as server:
        ended, started = play(
            Job(server.url, count, options={"groups": group_count}), consume_together, publish_in_groups
        )
        return count / (ended - started)


def groups(scale: float, rounds: int) -> Rows:
    runs = {
        f"{group_count:,}": partial(group_rate, int(count * scale), group_count)
        for group_count, count in ((10_000, 500_000), (100, 100_000), (1, 5000))
    }
    for name, rate in medians(runs, rounds).items():
        yield f"In {name}, over 4 consumers", f"{figure(rate)} a second"


# Requests.


async def answer(job: Job) -> None:
    left, done = job.count, asyncio.Event()

    async def echo(message):
        nonlocal left
        left -= 1
        if not left:
            done.set()
        return message.content

    async with AsyncConsumer(job.url) as consumer:
        await consumer.register("jobs")
        consumer.on_request(echo)
        await job.all_ready()
        await done.wait()


async def ask(job: Job) -> float:
    async with AsyncProducer(job.url) as producer:
        started = await each_waiting(job, [partial(producer.request, job.content())] * job.options["callers"])
        return time.monotonic() - started


def ask_blocking(job: Job) -> float:
    content = job.content()
    with Producer(job.url) as producer:
        started = job.ready()
        for key in job.routing_keys():
            producer.request(content, key)
        return time.monotonic() - started


async def answer_by_nats(job: Job) -> None:
    client, done, left = await nats.connect(job.url), asyncio.Event(), job.count

    async def echo(message: Msg) -> None:
        nonlocal left
        await message.respond(message.data)
        left -= 1
        if not left:
            done.set()

    await client.subscribe(with_nats.SUBJECTS, queue="workers", cb=echo)
    await client.flush()
    await job.all_ready()
    await done.wait()
    await client.flush()


async def ask_by_nats(job: Job) -> float:
    request = partial((await nats.connect(job.url)).request, payload=job.content(), timeout=30)
    started = await each_waiting(job, [request] * job.options["callers"])
    return time.monotonic() - started


def request_rate(launch: AbstractContextManager[servers.Running], roles: list[Role], count: int, callers: int) -> float:
    with launch as server:
        return count / play(Job(server.url, count, options={"callers": callers}), *roles)[1]


def requests(scale: float, rounds: int) -> Rows:
    few, many = int(5000 * scale), int(60_000 * scale)
    one, blocking, their_one, hundred, their_hundred = medians(
        {
            "1": lambda: request_rate(servers.hanmq(QUEUE), [answer, ask], few, 1),
            "1, blocking": lambda: request_rate(servers.hanmq(QUEUE), [answer, ask_blocking], few, 1),
            "1, NATS": lambda: request_rate(servers.nats(), [answer_by_nats, ask_by_nats], few, 1),
            "100": lambda: request_rate(servers.hanmq(QUEUE), [answer, ask], many, 100),
            "100, NATS": lambda: request_rate(servers.nats(), [answer_by_nats, ask_by_nats], many, 100),
        },
        rounds,
    ).values()
    for name, rate in (("One at a time", one), ("The same from the blocking client", blocking)):
        yield name, f"{figure(1e6 / rate)} µs, {their_one / rate:.1f}x core NATS ({figure(1e6 / their_one)} µs)"
    yield (
        "100 at a time",
        f"{figure(hundred)} a second, {hundred / their_hundred:.1f}x core NATS ({figure(their_hundred)})",
    )


PARTS = {"ids": ids, "window": window, "groups": groups, "requests": requests}


def main() -> None:
    report_parts(__doc__, PARTS)


if __name__ == "__main__":
    main()
