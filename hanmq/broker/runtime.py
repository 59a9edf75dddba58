"""What every part of a broker runs on: a clock, the loop's turn, alarms and tasks.

An exception from any of them fails the whole broker, since its state may be half changed and only
the store can be trusted.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from itertools import batched, islice
from math import inf
from typing import Any

Callback = Callable[[], None]

# The phases of a turn. What one asks of a later one is done in the same turn.
TAKE_IN, REVIEW, SEND, ANSWER, COMMIT = range(5)
CALLS_IN_PHASE = 1024
_ITEMS_IN_STEP = 256


async def in_steps[Item](items: Iterable[Item]) -> AsyncIterator[list[Item]]:
    """For a loop over what a client sent: a few items at a time, with a turn for others in between."""
    for number, step in enumerate(batched(items, _ITEMS_IN_STEP)):
        if number:
            await asyncio.sleep(0)
        yield list(step)


class Clock:
    def now(self) -> float:
        """The wall clock, for messages' times and tokens."""
        return time.time()

    tick: Callable[[], float] = time.monotonic
    """For timeouts. It never jumps, and keeps pace with the loop's timers."""


class Runtime:
    def __init__(self, clock: Clock) -> None:
        self.now, self.tick = clock.now, clock.tick
        self.loop = asyncio.get_running_loop()
        self.failure: asyncio.Future[Exception] = self.loop.create_future()
        self.halted = False
        self._on_failure: list[Callback] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._phases: list[dict[Callback, None]] = [{} for _ in range(COMMIT + 1)]
        self._scheduled = False

    def soon(self, phase: int, callback: Callback) -> None:
        """Call back once in the next turn, however often this is asked for."""
        self._phases[phase][callback] = None
        if not self._scheduled:
            self._scheduled = True
            self.loop.call_soon(self._turn)

    def open_turn(self, callback: Callable[..., None], *arguments: object) -> None:
        """For the loop to call. What the callback asks for is done straight after it, unless a turn is due anyway."""
        due, self._scheduled = self._scheduled, True
        self.guarded(callback, *arguments)
        if not due:
            self._turn()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        if self.halted:
            task.cancel()
        return task

    def guarded(self, callback: Callable[..., None], *arguments: object) -> None:
        try:
            callback(*arguments)
        except Exception as error:
            self.fail(error)

    def on_failure(self, callback: Callback) -> None:
        self._on_failure.append(callback)

    def fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
            self.halt()
            for callback in self._on_failure:
                callback()

    def halt(self) -> None:
        self.halted = True
        for task in self._tasks:
            task.cancel()

    async def watch_wall_clock(self, on_jump: Callback) -> None:
        """The loop's timers miss a sleep of the machine, and a clock that is set."""
        offset = self.now() - self.tick()
        while True:
            await asyncio.sleep(0.5)
            if abs((present := self.now() - self.tick()) - offset) > 0.25:
                offset = present
                on_jump()

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.fail(error)

    def _turn(self) -> None:
        try:
            for waiting in filter(None, self._phases):
                if self.halted:
                    break
                callbacks = [*islice(waiting, CALLS_IN_PHASE)]
                if len(callbacks) < CALLS_IN_PHASE:
                    waiting.clear()
                else:
                    for callback in callbacks:
                        del waiting[callback]
                for callback in callbacks:
                    callback()
        except Exception as error:
            self.fail(error)
        self._scheduled = any(self._phases) and not self.halted
        if self._scheduled:
            self.loop.call_soon(self._turn)


class Alarm:
    """Rings at the earliest tick it was set for. Its owner then sees what is due, and sets it again."""

    __slots__ = ("_callback", "_handle", "_runtime", "_when")

    def __init__(self, runtime: Runtime, callback: Callback) -> None:
        self._runtime, self._callback = runtime, callback
        self._handle: asyncio.TimerHandle | None = None
        self._when = inf

    def set(self, when: float) -> None:
        if when < self._when:
            self.cancel()
            self._when = when
            # The loop's timers count whole milliseconds, and one that rang early would spin.
            self._handle = self._runtime.loop.call_later(max(0, when - self._runtime.tick()) + 0.001, self._ring)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()
        self._handle, self._when = None, inf

    def _ring(self) -> None:
        self._handle, self._when = None, inf
        self._runtime.soon(REVIEW, self._callback)
