"""`hanmq bench`: how fast a running broker is from this machine."""

import secrets
import time
from typing import Annotated

import typer

from hanmq.cli.connecting import Json, Token, Url, admin_at, connected
from hanmq.cli.output import progress, report
from hanmq.protocol.errors import HanMQError

_ROUND_TRIPS = 200
_PATIENCE = 30


def bench(
    count: Annotated[int, typer.Option(min=1, help="Messages to send.")] = 200_000,
    size: Annotated[int, typer.Option(min=0, help="Bytes in each.")] = 128,
    durable: Annotated[bool, typer.Option("--durable/--memory", help="The kind of queue.")] = True,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Measure a running broker, on a queue of its own.

    \b
    Examples:
      hanmq bench
      hanmq bench --size 4096 --memory
    """
    from concurrent.futures import ThreadPoolExecutor

    from hanmq_client import Consumer, Producer

    queue, content = f"bench-{secrets.token_hex(4)}", secrets.token_bytes(size)
    with (
        admin_at(url, token) as admin,
        connected(Producer(url, "hanmq-bench", token=token)) as producer,
        connected(Consumer(url, "hanmq-bench", token=token)) as consumer,
        progress("Measuring") as update,
    ):

        def take(how_many: int) -> None:
            for taken in range(how_many):
                if (message := consumer.receive(_PATIENCE)) is None:
                    raise HanMQError(f"Only {taken} of {how_many} messages came.")
                message.ack()
                if taken & 0x3FFF == 0x3FFF:
                    update(f"{taken:,} of {how_many:,}")

        admin.declare(queue, durable=durable, expires=60, dead_letter=False)
        try:
            consumer.register(queue)
            with ThreadPoolExecutor(1) as pool:
                started = time.perf_counter()
                sending = pool.submit(producer.send_many, (content for _ in range(count)), queue)
                sending.add_done_callback(lambda done: consumer.close() if done.exception() else None)
                try:
                    take(count)
                finally:
                    sending.result()
                rate = count / (time.perf_counter() - started)
            times = []
            for _ in range(min(count, _ROUND_TRIPS)):
                started = time.perf_counter()
                producer.send(content, queue, wait=False)
                take(1)
                times.append(1000 * (time.perf_counter() - started))
        finally:
            admin.delete(queue)
    times.sort()
    p50, p99 = times[len(times) // 2], times[len(times) * 99 // 100]
    report(
        {"messages": count, "size": size, "durable": durable, "per_second": rate, "p50_ms": p50, "p99_ms": p99},
        f"{rate:,.0f} messages a second; one at a time, {p50:.2f} ms (p50) and {p99:.2f} ms (p99).",
        json=json,
    )
