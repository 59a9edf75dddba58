"""RabbitMQ: a quorum queue through `pika`, and a stream through `rstream`."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import pika
import rstream
from pika.adapters.select_connection import IOLoop

from benchmarks.roles import Job

WINDOW = 5000
PERSISTENT = pika.BasicProperties(delivery_mode=2)


def produce(job: Job) -> float:
    """With confirms, pipelined: only pika's callback interface can do that."""
    content, keys, unconfirmed = job.content(), job.routing_keys(), set()
    state: dict[str, Any] = {"sent": 0}

    def send_more() -> None:
        while len(unconfirmed) < WINDOW and (key := next(keys, None)):
            state["channel"].basic_publish("amq.topic", key, content, PERSISTENT)
            state["sent"] += 1
            unconfirmed.add(state["sent"])
        if not unconfirmed:
            connection.ioloop.stop()

    def confirmed(frame: Any) -> None:
        assert isinstance(frame.method, pika.spec.Basic.Ack)
        tag = frame.method.delivery_tag
        unconfirmed.difference_update(range(state.get("floor", 0), tag + 1) if frame.method.multiple else [tag])
        state["floor"] = tag if frame.method.multiple else state.get("floor", 0)
        send_more()

    def begin(_: object) -> None:
        state["started"] = job.ready()
        send_more()

    def opened(channel: Any) -> None:
        state["channel"] = channel
        channel.confirm_delivery(confirmed, begin)

    connection = pika.SelectConnection(pika.URLParameters(job.url), lambda c: c.channel(on_open_callback=opened))
    connection.ioloop.start()
    return float(state["started"])


def produce_and_wait(job: Job) -> float:
    """Each connection has one message unconfirmed. They share one of pika's loops, its quickest interface."""
    content, keys, loop = job.content(), job.routing_keys(), IOLoop()
    channels, started, left = [], 0.0, job.count

    def send(channel: Any) -> None:
        if key := next(keys, None):
            channel.basic_publish("amq.topic", key, content, PERSISTENT)

    def confirmed(channel: Any, frame: Any) -> None:
        nonlocal left
        assert isinstance(frame.method, pika.spec.Basic.Ack)
        left -= 1
        send(channel) if left else loop.stop()

    def begin(channel: Any, _: object) -> None:
        nonlocal started
        channels.append(channel)
        if len(channels) == job.options["callers"]:
            started = job.ready()
            for each in channels:
                send(each)

    def opened(channel: Any) -> None:
        channel.confirm_delivery(partial(confirmed, channel), partial(begin, channel))

    for _ in range(job.options["callers"]):
        pika.SelectConnection(
            pika.URLParameters(job.url), lambda c: c.channel(on_open_callback=opened), custom_ioloop=loop
        )
    loop.start()
    return started


def _consume(job: Job, received: Callable[[], None]) -> None:
    channel = pika.BlockingConnection(pika.URLParameters(job.url)).channel()
    channel.queue_declare("bench", durable=True, arguments={"x-queue-type": job.options.get("queue_type", "quorum")})
    channel.queue_bind("bench", "amq.topic", "bench.#")
    channel.basic_qos(prefetch_count=2000)

    def handle(_: object, method: Any, __: object, ___: object) -> None:
        received()
        if method.delivery_tag % 200 == 0 or method.delivery_tag == job.count:
            channel.basic_ack(method.delivery_tag, multiple=True)
        if method.delivery_tag == job.count:
            channel.stop_consuming()

    channel.basic_consume("bench", handle)
    job.ready()
    channel.start_consuming()


def consume(job: Job) -> float:
    _consume(job, lambda: None)
    return time.monotonic()


def produce_singly(job: Job) -> list[float]:
    content, times = job.content(), []
    channel = pika.BlockingConnection(pika.URLParameters(job.url)).channel()
    channel.confirm_delivery()
    job.ready()
    for key in job.routing_keys():
        times.append(time.monotonic())
        channel.basic_publish("amq.topic", key, content, PERSISTENT)
        job.wait_for_receipt()
    return times


def consume_singly(job: Job) -> list[float]:
    times: list[float] = []
    _consume(job, lambda: job.note_receipt(times))
    return times


def _login(job: Job) -> dict[str, Any]:
    return {"host": "127.0.0.1", "port": urlsplit(job.url).port, "username": "guest", "password": "guest"}


async def produce_to_stream(job: Job) -> float:
    content, done, left = job.content(), asyncio.Event(), job.count

    def confirmed(status: rstream.ConfirmationStatus) -> None:
        nonlocal left
        assert status.is_confirmed
        left -= 1
        if not left:
            done.set()

    producer = rstream.Producer(**_login(job))
    await producer.start()
    started = await job.all_ready()
    if job.options.get("batches"):
        for _ in range(job.count // 500):
            await producer.send_batch("bench", [content] * 500, on_publish_confirm=confirmed)
    else:
        for _ in range(job.count):
            await producer.send("bench", content, on_publish_confirm=confirmed)
    await done.wait()
    return started


async def consume_from_stream(job: Job) -> float:
    done, left = asyncio.Event(), job.count

    def handle(_: object, __: object) -> None:
        nonlocal left
        left -= 1
        if not left:
            done.set()

    consumer = rstream.Consumer(**_login(job))
    await consumer.start()
    await consumer.create_stream("bench")
    await consumer.subscribe("bench", handle)
    await job.all_ready()
    await done.wait()
    return time.monotonic()
