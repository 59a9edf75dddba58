"""Runs producers and consumers, each in a process of its own, and times them on one clock."""

import asyncio
import inspect
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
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
    server_pid: int | None = None
    seconds_used: list[float] = field(default_factory=list)
    """Processor time: the server's, and then each role's. In a role, its own at the start and at the end."""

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
        self.seconds_used = [processor_time(os.getpid())]
        return time.monotonic()

    def stop_counting(self) -> None:
        """A role that kills its own children calls this first."""
        self.seconds_used.append(processor_time(os.getpid()))

    def costs(self) -> tuple[float, ...]:
        """Processor time for each message, in microseconds: the server's, the producer's and the consumer's."""
        server, consumer, producer = self.seconds_used
        return tuple(1e6 * seconds / self.count for seconds in (server, producer, consumer))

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


async def each_waiting(job: Job, sends: list[Callable[[str], Any]]) -> float:
    """Share the messages among callers that each await one confirm before they send again."""
    started, keys = await job.all_ready(), job.routing_keys()

    async def send_all(send: Callable[[str], Any]) -> None:
        for key in keys:
            await send(key)

    await asyncio.gather(*map(send_all, sends))
    return started


Role = Callable[[Job], Any]


def processor_time(pid: int | None) -> float:
    """Of a process and all that it has started."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)] if pid else []
    return sum(sum(member.cpu_times()[:4]) for member in family)


def _play(role: Role, job: Job) -> None:
    assert job.pipe
    result = uvloop.run(role(job)) if inspect.iscoroutinefunction(role) else role(job)
    job.stop_counting()
    job.pipe.send((result, job.seconds_used[1] - job.seconds_used[0]))


def play(job: Job, *roles: Role) -> list[Any]:
    """Set the roles up in order, start them together, and return what each returns."""
    context, children, pipes, path = multiprocessing.get_context("spawn"), [], [], sys.path
    try:
        if source := job.options.get("source"):
            sys.path = [str(source), *path]  # a child inherits it
        for role in roles:
            pipe, job.pipe = context.Pipe()
            children.append(context.Process(target=_play, args=(role, job)))
            children[-1].start()
            job.pipe.close()
            pipes.append(pipe)
            _answer(pipe)
        before = processor_time(job.server_pid)
        for pipe in pipes:
            pipe.send(None)
        results = {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            for pipe in wait(waiting, PATIENCE) or waiting:
                results[pipe] = _answer(pipe, 0)
        job.seconds_used = [processor_time(job.server_pid) - before, *(results[pipe][1] for pipe in pipes)]
        return [results[pipe][0] for pipe in pipes]
    finally:
        sys.path = path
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
