"""NATS through `nats-py`: core publish and subscribe, and JetStream with file storage and acks."""

import asyncio
import time
from functools import partial

import nats
from nats.aio.msg import Msg
from nats.js.api import AckPolicy, ConsumerConfig, RetentionPolicy, StorageType

from benchmarks.roles import Job, each_waiting

SUBJECTS = "bench.>"
UNLIMITED = {"pending_msgs_limit": 2**30, "pending_bytes_limit": 2**40}


async def produce(job: Job) -> float:
    content, client = job.content(), await nats.connect(job.url)
    started = await job.all_ready()
    for key in job.routing_keys():
        await client.publish(key, content)
    await client.flush(60)
    return started


async def consume(job: Job) -> float:
    client, done, left = await nats.connect(job.url), asyncio.Event(), job.count

    async def handle(_: Msg) -> None:
        nonlocal left
        left -= 1
        if not left:
            done.set()

    await client.subscribe(SUBJECTS, cb=handle, **UNLIMITED)
    await client.flush()
    await job.all_ready()
    await done.wait()
    return time.monotonic()


async def produce_singly(job: Job) -> list[float]:
    content, client, times = job.content(), await nats.connect(job.url), []
    await job.all_ready()
    for key in job.routing_keys():
        times.append(time.monotonic())
        await client.publish(key, content)
        await job.receipt()
    await client.flush()
    return times


async def consume_singly(job: Job) -> list[float]:
    client, done, times = await nats.connect(job.url), asyncio.Event(), []

    async def handle(_: Msg) -> None:
        job.note_receipt(times)
        if len(times) == job.count:
            done.set()

    await client.subscribe(SUBJECTS, cb=handle)
    await client.flush()
    await job.all_ready()
    await done.wait()
    return times


async def produce_to_stream(job: Job) -> float:
    content, client = job.content(), await nats.connect(job.url)
    stream = client.jetstream()
    started = await job.all_ready()
    confirms = [await stream.publish_async(key, content) for key in job.routing_keys()]
    await stream.publish_async_completed()
    for confirm in confirms:
        confirm.result()
    return started


async def produce_to_stream_and_wait(job: Job) -> float:
    content, clients = job.content(), [await nats.connect(job.url) for _ in range(job.options["callers"])]
    return await each_waiting(job, [partial(client.jetstream().publish, payload=content) for client in clients])


async def make_stream(job: Job) -> None:
    stream = (await nats.connect(job.url)).jetstream(timeout=30)
    await stream.add_stream(name="bench", subjects=[SUBJECTS], storage=StorageType.FILE)
    await job.all_ready()


async def replay(job: Job) -> float:
    """With an ordered consumer."""
    client, done, left = await nats.connect(job.url), asyncio.Event(), job.count

    async def handle(_: Msg) -> None:
        nonlocal left
        left -= 1
        if not left:
            done.set()

    started = await job.all_ready()
    await client.jetstream(timeout=30).subscribe(SUBJECTS, cb=handle, ordered_consumer=True, **UNLIMITED)
    await done.wait()
    return time.monotonic() - started


async def consume_from_stream(job: Job) -> float:
    client, done, left = await nats.connect(job.url), asyncio.Event(), job.count
    stream = client.jetstream(timeout=30)
    await stream.add_stream(
        name="bench",
        subjects=[SUBJECTS],
        storage=StorageType.FILE,
        retention=RetentionPolicy.LIMITS,
        num_replicas=job.options.get("replicas", 1),
    )
    settings = ConsumerConfig(ack_policy=AckPolicy.EXPLICIT, max_ack_pending=20_000, ack_wait=600)

    async def handle(message: Msg) -> None:
        nonlocal left
        await message.ack()
        left -= 1
        if not left:
            done.set()

    if job.options.get("pull"):
        pulled = await stream.pull_subscribe(SUBJECTS, "bench", config=settings, **UNLIMITED)
        await job.all_ready()
        while left:
            for message in await pulled.fetch(min(left, 2000), timeout=60):
                await handle(message)
    else:
        await stream.subscribe(SUBJECTS, durable="bench", cb=handle, manual_ack=True, config=settings, **UNLIMITED)
        await job.all_ready()
        await done.wait()
    return time.monotonic()
