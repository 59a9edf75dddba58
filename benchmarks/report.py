"""Alternating rounds, medians, and tables in Markdown."""

import argparse
import os
import platform
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

COSTS = "Processor µs a message: broker / producer / consumer"
Rows = Iterator[tuple[str, str]]


def arguments(description: str | None, choices: Sequence[str], rounds: int = 3) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("only", nargs="*", metavar="NAME", help=f"run only these, of: {', '.join(choices)}")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of messages")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    parsed = parser.parse_args()
    if unknown := set(parsed.only) - set(choices):
        parser.error(f"unknown: {', '.join(unknown)}")
    parsed.only = parsed.only or list(choices)
    return parsed


def medians(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, Any]:
    """Run each contender once a round, in turn. A result is a number or a tuple of them."""
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            results[name].append(run())
            print(f"  {name}: {figure(results[name][-1])}", file=sys.stderr)
    return {
        name: tuple(map(statistics.median, zip(*runs))) if isinstance(runs[0], tuple) else statistics.median(runs)
        for name, runs in results.items()
    }


def figure(value: Any) -> str:
    if isinstance(value, tuple):
        return " / ".join(map(figure, value))
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(
        "\n".join(f"| {' | '.join(row)} |" for row in [columns, ["---"] * len(columns), *rows]), end="\n\n", flush=True
    )


def machine() -> str:
    info = Path("/proc/cpuinfo")
    names = [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
    return f"{os.cpu_count()} cores of {(names or [platform.machine()])[0]}, Linux, Python {platform.python_version()}"


def report_parts(description: str | None, parts: Mapping[str, Callable[[float, int], Rows]]) -> None:
    """Run the parts that the command line names. Each takes the scale and the rounds, and yields loads with results."""
    options = arguments(description, list(parts))
    rows = [
        [part.capitalize() * (not index), *row]
        for part in options.only
        for index, row in enumerate(parts[part](options.scale, options.rounds))
    ]
    table(["", "Load", "Result"], rows)
    print(machine())
