"""What web apps and pages do: callers that send one message at a time. Durable and acked at 128 bytes, unless named."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks import servers, with_sockets
from benchmarks.report import COSTS, arguments, figure, machine, medians, table
from benchmarks.roles import Job, each_waiting, latency, rate
from benchmarks.wide import Case
from benchmarks.with_hanmq import (
    consume,
    consume_with_handlers,
    produce,
    produce_and_wait,
    produce_and_wait_blocking,
)
from hanmq_client import Producer
from tests.cluster.databases import Postgres

ORDER = {"id": 1234567, "customer": "c-8842", "lines": [{"sku": "A-17", "count": 2, "price": 19.9}], "gift": None}
POSTGRES = "storage = '{postgres}'"


def produce_by_connecting(job: Job) -> float:
    content, started = job.content(), job.ready()
    for key in job.routing_keys():
        with Producer(job.url) as producer:
            producer.send(content, key)
    return started


@contextmanager
def gunicorn(job: Job) -> Iterator[int]:
    port, env = servers.free_port(), {"HANMQ_URL": job.url, "PYTHONPATH": str(servers.ROOT)}
    command = [sys.executable, "-m", "gunicorn", "-w8", f"-b127.0.0.1:{port}", "benchmarks.web_app:app"]
    with servers.scratch() as folder, servers.process(command, port, folder, env):
        yield port


async def produce_through_gunicorn(job: Job) -> float:
    """Each request makes one `send`. The producer's time is that of the workers and of the requests."""

    async def request(path: str) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET /{path} HTTP/1.0\r\n\r\n".encode())
        assert b" 200 " in await reader.read()
        writer.close()

    with gunicorn(job) as port:
        await asyncio.sleep(2)  # for the workers to start
        started = await each_waiting(job, [request] * 16)
        job.stop_counting()
    return started


def waiting(count: int, config: str = "", **options: object) -> Case:
    return Case(count, consume, produce_and_wait, {"callers": 100} | options, config)


CASES = {
    "100-connections": waiting(60_000),
    "json-headers": waiting(60_000, content=ORDER, fields={"headers": {"tenant": "acme", "try": 1}}),
    "tls": waiting(60_000, servers.TLS),
    "postgres": waiting(40_000, POSTGRES),
    "postgres-1-connection": waiting(3000, POSTGRES, callers=1),
    "16-threads": Case(30_000, consume, produce_and_wait_blocking, {"callers": 16}),
    "8-gunicorn-workers": Case(10_000, consume, produce_through_gunicorn),
    "connection-each": Case(1500, consume, produce_by_connecting),
    "50-consumers-prefetch-1": Case(40_000, consume_with_handlers, produce, {"consumers": 50, "prefetch": 1}),
    "to-1000-temporary-queues": Case(
        200, with_sockets.consume, with_sockets.produce_and_wait, {"copies": 1000, "own_queues": True}
    ),
}
BROWSERS, IMPORTING = "5000-browsers", "importing"
IMPORTS = [
    "from hanmq_client import Producer",
    "from hanmq_client import AsyncProducer",
    "import redis",
    "import nats",
    "import pika",
]


def run(case: Case, scale: float) -> tuple[float, ...]:
    with ExitStack() as stack:
        config = case.config
        if config == POSTGRES:
            config = config.format(postgres=stack.enter_context(Postgres()).start().url)
        server = stack.enter_context(servers.hanmq(config, stack.enter_context(servers.trusted_certificate())))
        job = Job(server.url, int(case.count * scale), case.size, case.options, server_pid=server.pid)
        return rate(job, case.consume, case.produce), *job.costs()


def browsers(scale: float) -> tuple[float, ...]:
    with servers.hanmq() as server:
        job = Job(server.url, int(40_000 * scale), options={"browsers": 5000}, server_pid=server.pid)
        return *latency(job, with_sockets.consume_each, with_sockets.produce_each_second), *job.costs()


def importing(statement: str) -> float:
    """Milliseconds, in a fresh interpreter."""
    program = f"import time; at = time.perf_counter(); {statement}; print(time.perf_counter() - at)"
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # an installed package is compiled already
    return 1000 * float(subprocess.check_output([sys.executable, "-c", program], env=env))


def main() -> None:
    options = arguments(__doc__, [*CASES, BROWSERS, IMPORTING])
    runs = {name: partial(run, CASES[name], options.scale) for name in options.only if name in CASES}
    rows = [[name, figure(got[0]), figure(got[1:])] for name, got in medians(runs, options.rounds).items()]
    if BROWSERS in options.only:
        got = medians({BROWSERS: partial(browsers, options.scale)}, options.rounds)[BROWSERS]
        rows.append([BROWSERS, f"5,000, each received after {figure(got[:2])} µs (p50 / p99)", figure(got[2:])])
    table(["Case", "Deliveries a second", COSTS], rows)
    if IMPORTING in options.only:
        runs = {name: partial(importing, name) for name in IMPORTS}
        table(["Import", "ms"], [[name, figure(ms)] for name, ms in medians(runs, 5 * options.rounds).items()])
    print(machine())


if __name__ == "__main__":
    main()
