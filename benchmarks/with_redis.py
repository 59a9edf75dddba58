"""Redis Streams through `redis-py` with `hiredis`: pipelined adds, and a consumer group that acks."""

import time

import redis
import redis.asyncio

from benchmarks.roles import Job, each_waiting

BATCH = 1000


def produce(job: Job) -> float:
    content, pipeline = job.content(), redis.Redis.from_url(job.url, protocol=2).pipeline(transaction=False)
    started = job.ready()
    for sent, key in enumerate(job.routing_keys(), 1):
        pipeline.xadd("bench", {key: content})
        if sent % BATCH == 0:
            pipeline.execute()
    pipeline.execute()
    return started


async def produce_and_wait(job: Job) -> float:
    content = job.content()
    clients = [
        await redis.asyncio.Redis.from_url(job.url, protocol=2, single_connection_client=True, socket_timeout=None)
        for _ in range(job.options["callers"])
    ]
    started = await each_waiting(job, [lambda key, add=client.xadd: add("bench", {key: content}) for client in clients])
    for client in clients:
        await client.aclose()
    return started


def produce_and_wait_blocking(job: Job) -> float:
    content, client = job.content(), redis.Redis.from_url(job.url, protocol=2, single_connection_client=True)
    started = job.ready()
    for key in job.routing_keys():
        client.xadd("bench", {key: content})
    return started


def consume(job: Job) -> float:
    client, left = redis.Redis.from_url(job.url, protocol=2), job.count
    client.xgroup_create("bench", "workers", mkstream=True)
    job.ready()
    while left:
        for _, messages in client.xreadgroup("workers", "one", {"bench": ">"}, count=BATCH, block=1000):
            left -= client.xack("bench", "workers", *(id_ for id_, _ in messages))
    return time.monotonic()
