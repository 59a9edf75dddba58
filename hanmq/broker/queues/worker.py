"""A queue's one worker task, and the `asyncio.Queue` that wakes it and brings it jobs."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from hanmq.broker.runtime import Runtime
from hanmq.protocol.errors import Refused

Job = tuple[Callable[[], Awaitable[Any]], asyncio.Future[Any]]


class Work(Protocol):
    name: str

    @property
    def deleted(self) -> bool: ...

    async def step(self) -> None:
        """Do a bounded part of what there is to do."""

    async def wind_up(self) -> None:
        """The last work, once it is deleted."""


class Worker:
    __slots__ = ("_inbox", "_runtime", "_work")

    def __init__(self, runtime: Runtime, work: Work) -> None:
        self._runtime, self._work = runtime, work
        self._inbox: asyncio.Queue[Job | None] = asyncio.Queue()
        runtime.spawn(self._serve())

    def wake(self) -> None:
        if self._inbox.empty():
            self._inbox.put_nowait(None)

    def run[Result](self, job: Callable[[], Awaitable[Result]]) -> Awaitable[Result]:
        """Have a bounded job done between two steps. Only there may the pager be used, or messages moved."""
        self._check_alive()
        self._inbox.put_nowait((job, future := self._runtime.loop.create_future()))
        return future

    async def _serve(self) -> None:
        work, inbox = self._work, self._inbox
        while not (work.deleted and inbox.empty()):
            if job := await inbox.get():
                await self._do(*job)
            if not work.deleted:
                await work.step()
            if not inbox.empty():
                await asyncio.sleep(0)  # taking from it would not yield
        await work.wind_up()

    async def _do(self, job: Callable[[], Awaitable[Any]], future: asyncio.Future[Any]) -> None:
        try:
            self._check_alive()
            outcome = future.set_result, await job()
        except Refused as error:
            outcome = future.set_exception, error
        if not future.done():
            outcome[0](outcome[1])

    def _check_alive(self) -> None:
        if self._work.deleted:
            raise Refused("not_found", f"The queue {self._work.name!r} was deleted meanwhile.")
