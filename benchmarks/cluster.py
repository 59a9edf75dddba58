"""The durable, acked load at 128 bytes on PostgreSQL, beside SQLite and a three-node JetStream."""

import time
from contextlib import ExitStack
from functools import partial

from benchmarks import servers, with_hanmq, with_nats
from benchmarks.report import arguments, figure, machine, medians, table
from benchmarks.roles import Job, rate
from tests.cluster.databases import Postgres, query


def through(url: str, count: int) -> float:
    return rate(Job(url, count), with_hanmq.consume, with_hanmq.produce)


def on_sqlite(count: int) -> float:
    with servers.hanmq() as server:
        return through(server.url, count)


def on_postgres(count: int, *, relayed: bool = False, replicated: bool = False) -> float:
    with Postgres() as postgres, ExitStack() as stack:
        postgres.start()
        if replicated:
            postgres.add_standby()
            postgres.make_synchronous()
        brokers = [stack.enter_context(servers.hanmq(f'storage = "{postgres.url}"')) for _ in range(1 + relayed)]
        return through(brokers[-1].url, count)


def on_jetstream(count: int) -> float:
    ports = [servers.free_port() for _ in range(3)]
    routes = ", ".join(f"nats://127.0.0.1:{port}" for port in ports)
    with ExitStack() as stack:
        members = [
            stack.enter_context(
                servers.nats(
                    extra=f"server_name: n{port}\ncluster {{name: c, listen: 127.0.0.1:{port}, routes: [{routes}]}}"
                )
            )
            for port in ports
        ]
        time.sleep(8)  # for the members to elect a leader
        job = Job(members[0].url, count, options={"replicas": 3})
        return rate(job, with_nats.consume_from_stream, with_nats.produce_to_stream)


def steady_load(minutes: float) -> None:
    """Prints the database's size each minute, at full load."""
    with Postgres() as postgres, servers.hanmq(f'storage = "{postgres.start().url}"') as server:
        rows, started = [], time.monotonic()
        for minute in range(1, int(minutes) + 1):
            speeds = []
            while time.monotonic() < started + 60 * minute:
                speeds.append(through(server.url, 2_000_000))
            [(size,)] = query(postgres.url, "SELECT pg_database_size('postgres')")
            rows.append([str(minute), f"{2 * len(speeds)} million", f"{size / 2**20:.0f} MiB"])
    table(["Minute", "Messages", "Database"], rows)


def main() -> None:
    options = arguments(__doc__, ["speed", "size"])
    count = int(2_000_000 * options.scale)
    if "speed" in options.only:
        contenders = {
            "SQLite": partial(on_sqlite, count),
            "One PostgreSQL": partial(on_postgres, count),
            "One PostgreSQL, through a standby broker": partial(on_postgres, count, relayed=True),
            "PostgreSQL with a synchronous standby": partial(on_postgres, count, replicated=True),
            "JetStream, three replicas": partial(on_jetstream, count // 30),
        }
        table(["Store", "Messages a second"], [[n, figure(s)] for n, s in medians(contenders, options.rounds).items()])
    if "size" in options.only:
        steady_load(10 * options.scale)
    print(machine())


if __name__ == "__main__":
    main()
