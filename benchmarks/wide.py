"""HanMQ on other loads than the race's, each beside the plain case: durable, acked, 128 bytes."""

import random
import sys
import time
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

from benchmarks import servers
from benchmarks.report import arguments, figure, machine, medians, table
from benchmarks.roles import Job, Role, rate
from benchmarks.with_hanmq import (
    QUEUE,
    consume,
    consume_blocking,
    consume_with_handlers,
    in_subprocess,
    produce,
    produce_blocking,
    queues,
)
from hanmq_client import AsyncConsumer, AsyncProducer, Consumer


def text_of_mixed_sizes() -> list[str]:
    chance = random.Random(1)
    return ["é" * (n % 3) + "x" * int(chance.expovariate(1 / 128)) for n in range(1009)]


def json_of_mixed_sizes() -> list[object]:
    texts = text_of_mixed_sizes()
    return [
        {"id": n, "price": n / 7, "tags": ["a", "b"], "note": text[::2], "gift": None} for n, text in enumerate(texts)
    ]


async def produce_variously(job: Job) -> float:
    contents = job.options["contents"]() if "contents" in job.options else [job.content()]
    fields = job.options.get("fields", {})
    async with AsyncProducer(job.url) as producer:
        started = await job.all_ready()
        for key, content in zip(job.routing_keys(), cycle(contents)):
            await producer.send(content, key, wait=False, **fields)
    return started


def consume_with_blocking_handler(job: Job) -> float:
    left, ended = job.count, []

    def handle(_: object) -> None:
        nonlocal left
        left -= 1
        if not left:
            ended.append(time.monotonic())
            consumer.close()

    consumer = Consumer(job.url)
    consumer.register(QUEUE)
    consumer.on_message(handle)
    job.ready()
    consumer.run()
    return ended[0]


async def consume_out_of_order(job: Job) -> float:
    """Holds 1,000 messages, and for each new one acks one of them at random."""
    left, held, slots = job.count, [None] * 1000, cycle(random.Random(1).choices(range(1000), k=10007))
    async with AsyncConsumer(job.url, prefetch=20_000) as consumer:
        await consumer.register(QUEUE)
        await job.all_ready()
        async for message in consumer:
            slot = next(slots)
            if held[slot]:
                held[slot].ack()
            held[slot] = message
            left -= 1
            if not left:
                break
        return time.monotonic()


def produce_by_command(job: Job) -> float:
    command = [sys.executable, "-m", "hanmq", "publish", "bench.key", "--url", job.url]
    return in_subprocess(job, command, lambda _: None, (b"x" * job.size + b"\n") * job.count)[0]


def consume_by_command(job: Job) -> float:
    command = [sys.executable, "-m", "hanmq", "consume", QUEUE, "--count", job.count, "--url", job.url]
    assert in_subprocess(job, command, lambda _: None, b"")[1].count(b"\n") == job.count
    return time.monotonic()


class Case(NamedTuple):
    count: int = 1_000_000
    consume: Role = consume
    produce: Role = produce_variously
    options: dict[str, Any] = {}  # noqa: RUF012
    config: str = ""
    size: int = 128


def exchange(kind: str, binding: str, **fields: object) -> Case:
    config = f'[exchanges.x]\nkind = "{kind}"\n[queues."{QUEUE}"]\nbindings = [{{exchange = "x"{binding}}}]'
    return Case(options={"fields": {"exchange": "x", **fields}, "keys": ["bench.key"]}, config=config)


CASES = {
    "plain": Case(produce=produce),
    "blocking": Case(consume=consume_blocking, produce=produce_blocking),
    "handler-async": Case(consume=consume_with_handlers, produce=produce),
    "handler-blocking": Case(consume=consume_with_blocking_handler, produce=produce_blocking),
    "text": Case(options={"contents": text_of_mixed_sizes}),
    "json": Case(options={"contents": json_of_mixed_sizes}),
    "headers-ttl": Case(options={"fields": {"headers": {"tenant": "acme", "try": 1}, "ttl": 600}}),
    "150-queues": Case(options=queues(150)),
    "to-10-queues": Case(
        200_000,
        options={"queues": [f"q{n}" for n in range(10)], "copies": 10},
        config="".join(f'[queues.q{n}]\nbindings = ["{QUEUE}"]\n' for n in range(10)),
    ),
    "50-consumers": Case(consume=consume_with_handlers, options={"consumers": 50}),
    "acks-out-of-order": Case(consume=consume_out_of_order),
    "cheap-hook": Case(500_000, config=f'[queues."{QUEUE}"]\nprepare = "benchmarks.hook:shout"'),
    "topic": exchange("topic", ', key = "bench.*"'),
    "direct": exchange("direct", ', key = "bench.key"'),
    "fanout": exchange("fanout", ""),
    "headers": exchange("headers", ', headers = {lang = "en"}', headers={"lang": "en"}),
    "limited-user": Case(
        produce=produce,
        options={"client": {"token": "t"}},
        config='[users.limited]\ntoken = "t"\npublish = ["bench.#"]\nsubscribe = ["bench.#"]',
    ),
    "tls": Case(produce=produce, config=servers.TLS),
    "command-line": Case(consume=consume_by_command, produce=produce_by_command, config=f'[queues."{QUEUE}"]'),
    "1-mib": Case(500, size=2**20),
    "16-mib": Case(30, size=16 * 2**20),
}


def run(case: Case, scale: float) -> float:
    with servers.trusted_certificate() as folder, servers.hanmq(case.config, folder) as server:
        return rate(Job(server.url, int(case.count * scale), case.size, case.options), case.consume, case.produce)


def main() -> None:
    options = arguments(__doc__, list(CASES))
    results = medians(
        {name: partial(run, CASES[name], options.scale) for name in ["plain", *options.only]}, options.rounds
    )
    rows = [
        [
            name,
            figure(speed),
            figure(speed * CASES[name].size / 1e6),
            f"{speed / results['plain']:.0%}" * (CASES[name].size == 128),
        ]
        for name, speed in results.items()
    ]
    table(["Case", "Deliveries a second", "MB a second", "Of the plain case"], rows)
    print(machine())


if __name__ == "__main__":
    main()
