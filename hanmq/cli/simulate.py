"""`hanmq simulate`: the ordering library under a seeded load, with no broker."""

from typing import Annotated

import typer

from hanmq.cli.connecting import Json
from hanmq.cli.output import as_json, print_table, progress, say


def simulate(
    channels: Annotated[int, typer.Option(min=1, help="Open at any one time.")] = 160,
    producers: Annotated[int, typer.Option(min=1, help="Threads that receive messages.")] = 4,
    consumers: Annotated[int, typer.Option(min=1, help="Threads that take from the out queue.")] = 4,
    threads: Annotated[int, typer.Option(min=1, help="Threads that prepare.")] = 256,
    prepare: Annotated[float, typer.Option(min=0, help="Each prepare takes from 0 to this many seconds.")] = 0.5,
    process: Annotated[float, typer.Option(min=0, help="Seconds that a consumer spends on a message.")] = 0.0,
    churn: Annotated[float, typer.Option(min=0, help="Channels replaced each second.")] = 1.0,
    out_size: Annotated[int, typer.Option(min=1, help="The bound of the out queue.")] = 100,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to keep every channel backlogged.")] = 10.0,
    seed: int = 1,
    verbose: Annotated[bool, typer.Option("--verbose", help="Print every event.")] = False,
    json: Json = False,
) -> None:
    """Simulate many channels through the ordering library.

    Exits with 1 if any message is lost or reordered.

    \b
    Examples:
      hanmq simulate
      hanmq simulate --channels 1600 --seconds 60
      hanmq simulate --prepare 0 --process 0.002    # consumers as the bottleneck
    """
    from hanmq.simulation import Plan, Simulation

    plan = Plan(channels, producers, consumers, threads, prepare, process, churn, out_size, seconds, seed)
    with progress("Simulating", shown=not verbose) as update:
        result = Simulation(plan, trace=say if verbose else None).run(update)
    if json:
        print(as_json(result))
    else:
        rows = [[s.transfer_size, s.messages, round(s.expected, 2), round(s.actual, 2)] for s in result.shares]
        print_table(["transfer size", "messages", "expected %", "actual %"], rows)
        limit = f" ({result.throughput / result.limit:.1%} of the limit, {result.limit:,.0f})" if result.limit else ""
        print(f"\nthroughput  {result.throughput:,.0f} messages a second{limit}")
        print(f"latency     {result.p50:.3f} s (p50), {result.p99:.3f} s (p99), the wait in the backlog included")
        print(f"lost        {result.lost}\nreordered   {result.reordered}")
    if result.lost or result.reordered:
        raise typer.Exit(1)
