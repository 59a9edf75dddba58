"""The one thread that calls the store."""

import asyncio
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import Any

from hanmq.storage import Store

Outcome = Callable[[Any, Exception | None], None]


class StoreThread:
    """A daemon, so that a store that hangs cannot keep the process from exiting."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[Outcome, Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        threading.Thread(target=self._work, name="hanmq-store", daemon=True).start()

    def call[Result](self, function: Callable[..., Result], *arguments: object) -> asyncio.Future[Result]:
        future = self._loop.create_future()
        self.submit(partial(_resolve, future), function, *arguments)
        return future

    def submit(self, outcome: Outcome, function: Callable[..., object], *arguments: object) -> None:
        """The loop calls `outcome` with the result, and with None or what was raised."""
        self._calls.put((outcome, function, arguments))

    async def close(self, timeout: float) -> None:
        """Close the store after the calls already made, and end the thread."""
        await asyncio.wait([self.call(self.store.close)], timeout=timeout)

    def _work(self) -> None:
        while self._run(*self._calls.get()) != self.store.close:
            pass

    def _run(self, outcome: Outcome, function: Callable[..., Any], arguments: tuple[Any, ...]) -> object:
        result = error = None
        try:
            result = function(*arguments)
        except Exception as raised:
            error = raised
        try:  # noqa: SIM105
            self._loop.call_soon_threadsafe(outcome, result, error)
        except RuntimeError:  # the loop has closed
            pass
        return function


def _resolve(future: asyncio.Future[Any], result: object, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)
