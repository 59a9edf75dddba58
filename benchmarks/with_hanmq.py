"""HanMQ's clients, as the docs show them."""

import time
from itertools import islice

from benchmarks.roles import Job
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
