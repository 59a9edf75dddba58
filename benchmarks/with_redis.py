"""Redis Streams through `redis-py` with `hiredis`: pipelined adds, and a consumer group that acks."""

import time

import redis

from benchmarks.roles import Job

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


def consume(job: Job) -> float:
    client, left = redis.Redis.from_url(job.url, protocol=2), job.count
    client.xgroup_create("bench", "workers", mkstream=True)
    job.ready()
    while left:
        for _, messages in client.xreadgroup("workers", "one", {"bench": ">"}, count=BATCH, block=1000):
            left -= client.xack("bench", "workers", *(id_ for id_, _ in messages))
    return time.monotonic()
