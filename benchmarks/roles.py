"""Runs producers and consumers, each in a process of its own, and times them on one clock."""

import asyncio
import inspect
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from multiprocessing.connection import Connection, wait
from typing import Any

import uvloop

KEYS = [f"bench.key.{number}" for number in range(64)]
PATIENCE = 300


@dataclass
class Job:
    url: str
    count: int
    size: int = 128
    options: dict[str, Any] = field(default_factory=dict)
    pipe: Connection | None = None
    receipts: tuple[socket.socket, socket.socket] = field(default_factory=socket.socketpair)

    def routing_keys(self) -> Iterator[str]:
        """One for each message to send."""
        return islice(cycle(self.options.get("keys", KEYS)), self.count)

    def content(self) -> bytes:
        return os.urandom(self.size)

    def ready(self) -> float:
        """Say that this role is set up, wait for the others, and return the time."""
        assert self.pipe
        self.pipe.send(None)
        self.pipe.recv()
        return time.monotonic()

    def note_receipt(self, times: list[float]) -> None:
        times.append(time.monotonic())
        self.receipts[0].send(b".")

    def wait_for_receipt(self) -> None:
        """So that each message travels alone."""
        self.receipts[1].recv(1)
        if pause := self.options.get("pause"):
            time.sleep(pause)

    async def receipt(self) -> None:
        self.receipts[1].setblocking(False)
        await asyncio.get_running_loop().sock_recv(self.receipts[1], 1)
        if pause := self.options.get("pause"):
            await asyncio.sleep(pause)

    async def all_ready(self) -> float:
        return await asyncio.to_thread(self.ready)


Role = Callable[[Job], Any]


def _play(role: Role, job: Job) -> None:
    assert job.pipe
    job.pipe.send(uvloop.run(role(job)) if inspect.iscoroutinefunction(role) else role(job))


def play(job: Job, *roles: Role) -> list[Any]:
    """Set the roles up in order, start them together, and return what each returns."""
    context, children, pipes = multiprocessing.get_context("spawn"), [], []
    try:
        for role in roles:
            pipe, job.pipe = context.Pipe()
            children.append(context.Process(target=_play, args=(role, job)))
            children[-1].start()
            job.pipe.close()
            pipes.append(pipe)
            _answer(pipe)
        for pipe in pipes:
            pipe.send(None)
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            for pipe in wait(waiting, PATIENCE) or waiting:
                results[pipe] = _answer(pipe, 0)
        return [results[pipe] for pipe in pipes]
    finally:
        for child in children:
            child.kill()
            child.join()


def _answer(pipe: Any, timeout: float = PATIENCE) -> Any:
    if not pipe.poll(timeout):
        raise TimeoutError("A role did not finish: messages are missing.")
    return pipe.recv()


def rate(job: Job, consume: Role, produce: Role) -> float:
    """Deliveries a second, from the first send to the last receipt. A consumer returns only once it has all."""
    ended, started = play(job, consume, produce)
    return job.count * job.options.get("copies", 1) / (ended - started)


def latency(job: Job, consume: Role, produce: Role) -> tuple[float, float]:
    """The p50 and p99 from send to receipt, in microseconds. Each role returns a time for each message."""
    received, sent = play(job, consume, produce)
    assert len(received) == len(sent) == job.count
    times = sorted((end - start) * 1e6 for start, end in list(zip(sent, received))[job.count // 10 :])
    return times[len(times) // 2], times[len(times) * 99 // 100]
