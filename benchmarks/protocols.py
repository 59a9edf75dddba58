"""The same AMQP programs on HanMQ and on RabbitMQ's classic queues, and publishing over HTTP."""

import asyncio
import os
import subprocess
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from urllib.parse import urlsplit

import pika

from benchmarks import servers, with_hanmq, with_rabbitmq
from benchmarks.report import Rows, figure, medians, report_parts
from benchmarks.roles import Job, Role, each_waiting, rate
from benchmarks.servers import ROOT

PROGRAMS = ROOT / ".tools/amqp/bin"
Launch = Callable[[], AbstractContextManager[servers.Running]]


def with_amqplib(role: str, job: Job) -> float:
    command = ["node", ROOT / "benchmarks/with_amqplib.mjs", role, job.url, job.count, job.size]
    started, _ = with_hanmq.in_subprocess(job, command, lambda child: child.stdout.readline(), b"go\n")
    return time.monotonic() if role == "consume" else started


def celery_worker(job: Job) -> float:
    done, writing = os.pipe()
    env = os.environ | {"AMQP_URL": job.url, "DONE_FD": str(writing), "C_FORCE_ROOT": "1"}
    command = [PROGRAMS / "celery", "--quiet", "-A", "celery_app", "worker", "--pool=solo"]
    with subprocess.Popen(
        command, cwd=ROOT / "benchmarks", env=env, pass_fds=[writing], stderr=subprocess.DEVNULL
    ) as worker:
        channel = pika.BlockingConnection(pika.URLParameters(job.url)).channel()
        while not channel.queue_declare("celery", durable=True).method.consumer_count:
            time.sleep(0.05)
        job.ready()
        os.read(done, 1)
        ended = time.monotonic()
        job.stop_counting()
        worker.kill()
    return ended


def celery_sender(job: Job) -> float:
    os.environ["AMQP_URL"] = job.url
    command = [PROGRAMS / "python", "-P", ROOT / "benchmarks/celery_app.py", job.count]
    return with_hanmq.in_subprocess(job, command, lambda child: child.stdout.readline(), b"go\n")[0]


def run(launch: Launch, roles: tuple[Role, Role], count: int, **options: object) -> tuple[float, ...]:
    with launch() as server:
        url = server.url.replace("ws://", "amqp://")
        job = Job(url, count, options={"queue_type": "classic", **options}, server_pid=server.pid)
        return rate(job, *roles), *job.costs()


def race(load: str, roles: tuple[Role, Role], count: int, scale: float, rounds: int, **options: object) -> Rows:
    brokers: dict[str, Launch] = {"HanMQ": servers.hanmq, "RabbitMQ": servers.rabbitmq}
    runs = {name: partial(run, launch, roles, int(count * scale), **options) for name, launch in brokers.items()}
    ours, theirs = medians(runs, rounds).values()
    result = f"{figure(ours[0])} a second, {ours[0] / theirs[0]:.1f}x RabbitMQ ({figure(theirs[0])})"
    yield load, f"{result}; µs in the broker {figure(ours[1])} and {figure(theirs[1])}"


def amqplib(scale: float, rounds: int) -> Rows:
    roles = partial(with_amqplib, "consume"), partial(with_amqplib, "produce")
    yield from race("Pipelined", roles, 200_000, scale, rounds)


def with_pika(scale: float, rounds: int) -> Rows:
    yield from race("Pipelined", (with_rabbitmq.consume, with_rabbitmq.produce), 100_000, scale, rounds)
    waiting = with_rabbitmq.consume, with_rabbitmq.produce_and_wait
    yield from race("100 connections that each wait", waiting, 40_000, scale, rounds, callers=100)
    yield from race("One connection that waits", waiting, 4000, scale, rounds, callers=1)


def celery(scale: float, rounds: int) -> Rows:
    yield from race("Tasks", (celery_worker, celery_sender), 8000, scale, rounds)


async def post(job: Job) -> float:
    """Over plain sockets, as any library for HTTP would cost more than the broker does."""
    port, body = urlsplit(job.url).port, job.content()

    async def send(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, key: str) -> None:
        head = f"POST /publish/{key} HTTP/1.1\r\nHost: localhost\r\nAccept: */*\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        assert (await reader.readuntil(b"}")).endswith(b'{"routed":1}')

    links = [await asyncio.open_connection("127.0.0.1", port) for _ in range(job.options["callers"])]
    return await each_waiting(job, [partial(send, *link) for link in links])


def post_rate(count: int, callers: int) -> tuple[float, ...]:
    with servers.hanmq() as server:
        job = Job(server.url, count, options={"callers": callers}, server_pid=server.pid)
        return rate(job, with_hanmq.consume, post), *job.costs()


def http(scale: float, rounds: int) -> Rows:
    loads = {"50 kept-alive publishers": (80_000, 50), "One": (5000, 1)}
    runs = {name: partial(post_rate, int(count * scale), callers) for name, (count, callers) in loads.items()}
    for name, result in medians(runs, rounds).items():
        yield name, f"{figure(result[0])} a second; µs in the broker {figure(result[1])}"


PARTS = {"amqplib": amqplib, "pika": with_pika, "celery": celery, "http": http}

if __name__ == "__main__":
    report_parts(__doc__, PARTS)
