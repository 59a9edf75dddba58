"""Two ways to be called later that cost next to nothing to ask for again."""

import asyncio
import time
from collections.abc import Callable
from math import inf


class Turn:
    """Calls each callback once in the next turn of the event loop, however often it was asked for."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_error = on_error
        self._callbacks: dict[Callable[[], None], None] = {}
        self._last: dict[Callable[[], None], None] = {}

    def soon(self, callback: Callable[[], None], *, last: bool = False) -> None:
        if not (self._callbacks or self._last):
            self._loop.call_soon(self._run)
        (self._last if last else self._callbacks)[callback] = None

    def _run(self) -> None:
        callbacks, self._callbacks, self._last = self._callbacks | self._last, {}, {}
        try:
            for callback in callbacks:
                callback()
        except Exception as error:
            self._on_error(error)


class Alarm:
    """Rings at the earliest monotonic time it was set for. Its owner then sees what is due, and sets it again."""

    __slots__ = ("_callback", "_handle", "_when")

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._handle: asyncio.TimerHandle | None = None
        self._when = inf

    def set(self, when: float) -> None:
        if when < self._when:
            self.cancel()
            self._when = when
            # The loop's timers count whole milliseconds, and one that rang early would spin.
            delay = max(0, when - time.monotonic()) + 0.001
            self._handle = asyncio.get_running_loop().call_later(delay, self._ring)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle, self._when = None, inf

    def _ring(self) -> None:
        self._handle, self._when = None, inf
        self._callback()


async def watch_wall_clock(on_jump: Callable[[], None]) -> None:
    """The loop's timers miss a sleep of the machine, and a clock that is set."""
    offset = time.time() - time.monotonic()
    while True:
        await asyncio.sleep(0.5)
        if abs((present := time.time() - time.monotonic()) - offset) > 0.25:
            offset = present
            on_jump()
