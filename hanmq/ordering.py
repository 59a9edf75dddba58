"""The broker's rounds and prepare pool as a thread-safe library, with no server or event loop.

    channel ──▶ prepare(), in a shared pool, order kept ──▶ rounds by transfer size ──▶ out queue

One lock guards everything, and it is never held while your code runs.
"""

import logging
import queue
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from time import monotonic
from typing import Any, Self

from hanmq.core.rounds import DEFAULT_TRANSFER_SIZE, LARGEST_TRANSFER_SIZE, Rounds
from hanmq.pool.locks import YieldingLock
from hanmq.pool.pool import Failed, Lane, Pool

__all__ = ["OrderingSystem", "OutQueue"]

_logger = logging.getLogger(__name__)


def _log_error(item: object, error: BaseException) -> None:
    _logger.error("prepare failed for %.200r", item, exc_info=error)


class _Channel:
    __slots__ = ("lane", "name", "open", "preparing", "ready", "received", "results", "submitted", "transfer_size")

    def __init__(self, name: Hashable, transfer_size: int) -> None:
        self.name, self.transfer_size = name, transfer_size
        self.open = False
        self.ready: deque[Any] = deque()
        # With a hook, items pass from `received` through `preparing` to `ready`.
        self.lane: Lane | None = None
        self.received: deque[Any] = deque()
        self.preparing: deque[Any] = deque()
        self.submitted = 0
        self.results: dict[int, list[Any]] = {}


class OutQueue:
    """The taking half of a `queue.Queue`."""

    def __init__(self, maxsize: int, lock: YieldingLock, refill: Callable[[], None]) -> None:
        self.maxsize = maxsize
        self.items: deque[Any] = deque()
        self.waiters = 0
        self.closed = False
        self.has_items = lock.condition()
        self._lock, self._refill = lock, refill

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        """Raises `queue.Empty` if nothing comes in time, and at once after the system has closed."""
        with self._lock:
            items = self.items
            if not items:
                self._wait(timeout if block else 0)
            item = items.popleft()
            # Refilling by halves, not after each item, lets a turn be taken in one step.
            if len(items) * 2 <= self.maxsize:
                self._refill()
            return item

    def get_nowait(self) -> Any:
        return self.get(block=False)

    def qsize(self) -> int:
        with self._lock:
            self._refill()
            return len(self.items)

    def empty(self) -> bool:
        return not self.qsize()

    def full(self) -> bool:
        return self.qsize() == self.maxsize

    def _wait(self, timeout: float | None) -> None:
        deadline = None if timeout is None else monotonic() + timeout
        while not self.items:
            left = None if deadline is None else deadline - monotonic()
            if self.closed or (left is not None and left <= 0):
                raise queue.Empty
            self.waiters += 1
            try:
                self.has_items.wait(left)
            finally:
                self.waiters -= 1


class OrderingSystem:
    """Merges channels into one bounded queue, each in order and with a share by its transfer size."""

    def __init__(
        self,
        transfer_sizes: Mapping[Any, int] | None = None,
        prepare: Callable[[Any], Any] | None = None,
        out_size: int = 100,
        threads: int = 256,
        on_error: Callable[[Any, BaseException], object] = _log_error,
    ) -> None:
        self._sizes = dict(transfer_sizes or {})
        for name, size in self._sizes.items():
            if type(size) is not int or not 1 <= size <= LARGEST_TRANSFER_SIZE:
                raise ValueError(f"The transfer size of {name!r} is {size!r}; it must be an integer from 1 to 10.")
        if out_size < 1 or threads < 1:
            raise ValueError("`out_size` and `threads` must be at least 1.")
        self._prepare, self._on_error = prepare, on_error
        self._lock = YieldingLock()
        self._channels: dict[Hashable, _Channel] = {}
        self._rounds: Rounds[_Channel] = Rounds()
        self._pool = Pool(threads)
        self._out = OutQueue(out_size, self._lock, self._refill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if left := self.close():
            _logger.warning("The ordering system closed with %d items not taken.", len(left))

    def get_queue(self) -> OutQueue:
        return self._out

    @property
    def channel_count(self) -> int:
        """The channels that are open, or still have items to give."""
        return len(self._channels)

    def channel_created(self, channel: Hashable) -> None:
        with self._lock:
            if not self._out.closed:
                (self._channels.get(channel) or self._add(channel)).open = True

    def message_received(self, channel: Hashable, item: object) -> None:
        with self._lock:
            if not self._out.closed:
                state = self._channels.get(channel) or self._add(channel)
                if state.lane:
                    state.received.append(item)
                    self._submit(state)
                else:
                    state.ready.append(item)
                    if len(state.ready) == 1:
                        self._offer(state)
                return
        _logger.warning("An item for the channel %r came after the ordering system closed.", channel)

    def channel_destroyed(self, channel: Hashable) -> None:
        with self._lock:
            if state := self._channels.get(channel):
                state.open = False
                self._drop_if_spent(state)

    def close(self, timeout: float = 30) -> list[Any]:
        """Wait up to `timeout` for the calls that are running, end the threads, and return the items not taken.

        Each channel's are in order: first those that were prepared, as they would have come out,
        and then the rest as they were received.
        """
        self._pool.close(timeout)
        with self._lock:
            left = list(self._out.items)
            for state in self._channels.values():
                left += [*state.ready, *state.preparing, *state.received]
            self._out.items.clear()
            self._channels, self._rounds = {}, Rounds()
            self._out.closed = True
            self._out.has_items.notify_all()
        return left

    def _add(self, name: Hashable) -> _Channel:
        self._channels[name] = state = _Channel(name, self._sizes.get(name, DEFAULT_TRANSFER_SIZE))
        if self._prepare:
            state.lane = Lane(state.transfer_size, self._call, partial(self._prepared, state))
        return state

    def _drop_if_spent(self, state: _Channel) -> None:
        if not (state.open or state.ready or state.preparing or state.received):
            self._rounds.leave(state)
            self._channels.pop(state.name, None)
            state.lane = None

    def _submit(self, state: _Channel) -> None:
        assert state.lane
        room = self._pool.lookahead(state.lane) - len(state.ready) - len(state.preparing)
        if room > 0:
            items = [state.received.popleft() for _ in range(min(room, len(state.received)))]
            state.preparing += items
            first, state.submitted = state.submitted, state.submitted + len(items)
            self._pool.submit(state.lane, first, items)

    def _call(self, item: Any) -> Any:
        assert self._prepare
        try:
            return self._prepare(item)
        except BaseException as error:
            try:
                self._on_error(item, error)
            except Exception:
                _logger.exception("on_error failed")
            raise

    def _prepared(self, state: _Channel, first: int, results: list[Any]) -> None:
        with self._lock:
            if self._out.closed:
                return
            state.results[first] = results
            while results := state.results.pop(state.submitted - len(state.preparing), []):
                for result in results:
                    item = state.preparing.popleft()
                    if type(result) is not Failed:
                        state.ready.append(item if result is None else result)
            if state.received:
                self._submit(state)
            if state.ready:
                self._offer(state)
            elif state.lane:
                self._drop_if_spent(state)

    def _offer(self, state: _Channel) -> None:
        self._rounds.join(state, state.transfer_size)
        self._refill()

    def _refill(self) -> None:
        if self._rounds.round_size:
            out = self._out
            before = len(out.items)
            self._rounds.deal(out.maxsize - before, self._transfer)
            if out.waiters:
                out.has_items.notify(len(out.items) - before)

    def _transfer(self, state: _Channel, most: int) -> int:
        ready, put = state.ready, self._out.items.append
        count = min(most, len(ready))
        for _ in range(count):
            put(ready.popleft())
        if state.received:
            self._submit(state)
        elif not ready and not state.open:
            self._drop_if_spent(state)
        return count
