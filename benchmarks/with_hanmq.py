"""HanMQ's clients, as the docs show them."""

import asyncio
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any

from benchmarks.roles import Job, each_waiting
from benchmarks.servers import ROOT
from hanmq_client import AsyncConsumer, AsyncProducer, Consumer, Producer

QUEUE = "bench.#"


async def produce(job: Job) -> float:
    content = job.content()
    async with AsyncProducer(job.url, **job.options.get("client", {})) as producer:
        started = await job.all_ready()
        for key in job.routing_keys():
            await producer.send(content, key, wait=False)
    return started


async def consume(job: Job) -> float:
    left = job.count * job.options.get("copies", 1)
    async with AsyncConsumer(job.url, **job.options.get("client", {})) as consumer:
        await consumer.register(job.options.get("queues", QUEUE), ack=job.options.get("ack", True))
        await job.all_ready()
        async for message in consumer:
            message.ack()
            left -= 1
            if not left:
                break
        return time.monotonic()


def produce_blocking(job: Job) -> float:
    content = job.content()
    with Producer(job.url) as producer:
        started = job.ready()
        for key in job.routing_keys():
            producer.send(content, key, wait=False)
    return started


async def produce_and_wait(job: Job) -> float:
    content, fields = job.options.get("content") or job.content(), job.options.get("fields", {})
    producers = [AsyncProducer(job.url) for _ in range(job.options["callers"])]
    await asyncio.gather(*(producer.connect() for producer in producers))
    return await each_waiting(job, [partial(producer.send, content, **fields) for producer in producers])


def produce_and_wait_blocking(job: Job) -> float:
    """The callers are threads that share one producer."""
    content, keys, callers = job.content(), job.routing_keys(), job.options["callers"]

    def send_all(_: int) -> None:
        for key in keys:
            producer.send(content, key)

    with Producer(job.url) as producer, ThreadPoolExecutor(callers) as threads:
        started = job.ready()
        list(threads.map(send_all, range(callers)))
    return started


def produce_many(job: Job) -> float:
    content = job.content()
    with Producer(job.url) as producer:
        started = job.ready()
        for key in islice(job.routing_keys(), job.count // 500):
            producer.send_many([content] * 500, key, wait=False)
    return started


def consume_blocking(job: Job) -> float:
    left = job.count
    with Consumer(job.url) as consumer:
        consumer.register(QUEUE, ack=job.options.get("ack", True))
        job.ready()
        for message in consumer:
            message.ack()
            left -= 1
            if not left:
                break
        return time.monotonic()


async def consume_with_handlers(job: Job) -> float:
    left, done = job.count, asyncio.Event()

    async def handle(_: object) -> None:
        nonlocal left
        left -= 1
        if not left:
            done.set()

    for _ in range(job.options.get("consumers", 1)):
        consumer = AsyncConsumer(job.url, prefetch=job.options.get("prefetch"))
        await consumer.register(QUEUE)
        consumer.on_message(handle)
    await job.all_ready()
    await done.wait()
    return time.monotonic()


async def produce_singly(job: Job) -> list[float]:
    content, times = job.content(), []
    async with AsyncProducer(job.url) as producer:
        await job.all_ready()
        for key in job.routing_keys():
            times.append(time.monotonic())
            await producer.send(content, key)
            await job.receipt()
    return times


async def consume_singly(job: Job) -> list[float]:
    times = []
    async with AsyncConsumer(job.url) as consumer:
        await consumer.register(QUEUE, ack=job.options.get("ack", True))
        await job.all_ready()
        async for message in consumer:
            job.note_receipt(times)
            message.ack()
            if len(times) == job.count:
                break
    return times


def in_subprocess(
    job: Job, command: list[Any], ready: Callable[[subprocess.Popen[bytes]], object], feed: bytes
) -> tuple[float, bytes]:
    with subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        ready(child)
        started = job.ready()
        printed, _ = child.communicate(feed)
    assert child.returncode == 0
    return started, printed


def in_node(role: str, job: Job) -> float:
    client = job.options.get("source", ROOT) / "hanmq/server/dashboard/hanmq.js"
    command = ["node", ROOT / "benchmarks/with_node.mjs", client, role, job.url, job.count, job.size]
    started, _ = in_subprocess(job, command, lambda child: child.stdout.readline(), b"go\n")
    return time.monotonic() if role == "consume" else started


def queues(count: int) -> dict[str, Any]:
    names = [f"q.{number}" for number in range(count)]
    return {"queues": names, "keys": names}
