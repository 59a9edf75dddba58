"""Runs one queue's prepare hook, a bounded window ahead of its subscribers.

Results come back in any order. Delivery stays in order because a subscriber can take only from the
front of its cursor, and only what is done. Results are never stored: the original content is.
"""

from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import accumulate, count
from math import inf
from operator import itemgetter
from typing import Any

import msgspec

from hanmq.broker.hooks import Hook, HookMessage
from hanmq.broker.queues.services import Services
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.log.segment import FRONT, MAIN, SEGMENT_WEIGHT, Piece
from hanmq.core.ranges import Ranges
from hanmq.log import log
from hanmq.pool.pool import Failed, Lane
from hanmq.protocol.batch import OVERHEAD, Batch
from hanmq.protocol.content import DECODERS, encode_content
from hanmq.protocol.errors import HanMQError, describe
from hanmq.protocol.limits import too_large

Content = tuple[bytes, int]
Item = tuple[int, str, bytes, int, bytes, bytes]

_LISTENER_RETRY = 1.0
_NOTHING: Content = (b"", 0)


class _NoRoom(Exception):
    """The results that wait are over their budget, so the call is to be made later."""


class Preparer:
    def __init__(
        self, services: Services, name: str, backlog: Backlog, hook: Hook, want: Callable[[int], None],
        on_failure: Callable[[str], None], on_results: Callable[[], None],
    ) -> None:  # fmt: skip
        self._services, self._name, self._backlog, self.hook, self._pool = services, name, backlog, hook, services.pool
        self._want, self._on_failure, self._on_results = want, on_failure, on_results
        self._lane = Lane(backlog.settings.transfer_size, self._call, self._report)
        self.running, self._done, self._started = Ranges(), Ranges(), Ranges()
        backlog.log.pin(self._started)
        self._contents: dict[int, Content] = {}
        self._retried: dict[int, Content] = {}
        """The results for messages that wait for a retry, by id."""
        self._size = self._mean_size = self._budget = 0
        self._made = self._taken_in = self._may_make = 0  # threads add to the first unlocked, so it is only about right
        self._heads: set[int] = set()
        self._reports: deque[tuple[int, list[Any]]] = deque()
        self._reporting = False
        self._seen: object = None
        self._next_check = self._retry_at = inf
        self._to_retry: list[int] = []
        self._logged_at = -inf

    def stop(self) -> None:
        self._pool.cancel(self._lane)
        self._services.preparing.discard(self)

    def next_step(self) -> float:
        return 0 if self._state() != self._seen else min(self._next_check, self._retry_at)

    def done_until(self, start: int, end: int) -> int:
        """The end of the run of prepared messages at `start`."""
        low, high = self._done.span_from(start)
        return min(high, end) if low == start else start

    def fitting(self, start: int, end: int) -> int:
        """Shorten a run whose results are much larger than a segment."""
        if self._size <= SEGMENT_WEIGHT:
            return end
        sizes = list(accumulate(_sizes(map(self._contents.__getitem__, range(start, end)))))
        return min(end, start + bisect(sizes, SEGMENT_WEIGHT) + 1)

    def apply(self, first: int, batch: Batch) -> Batch:
        contents = list(map(self._contents.__getitem__, range(first, first + len(batch))))
        self._seen = None
        bodies, kinds = list(map(itemgetter(0), contents)), bytes(map(itemgetter(1), contents))
        return msgspec.structs.replace(batch, bodies=bodies, kinds=kinds)

    def advance(self) -> None:
        """Take in results, and hand the pool what has come into a subscriber's window."""
        services, backlog, tick = self._services, self._backlog, self._services.runtime.tick()
        self._lane.transfer_size, timeout = backlog.settings.transfer_size, backlog.settings.prepare_timeout
        if tick >= self._next_check:
            self._next_check = tick + self._pool.give_up_on_overruns(self._lane, timeout)
        if tick >= self._retry_at:
            self._started.remove_all([(position, position + 1) for position in sorted(self._to_retry)])
            self._retry_at, self._to_retry = inf, []
        self._reporting = False
        while self._reports:
            self._take_in(*self._reports.popleft(), tick)
        self._let_go()
        self._budget = max(2**20, services.memory.limit // (4 * len(services.preparing) + 4))
        self._may_make = self._taken_in + 2 * self._budget - self._size
        weight = max(backlog.log.mean_weight, self._mean_size)
        windows = self._fill_windows(min(self._pool.lookahead(self._lane), max(2, self._budget // weight)))
        if self._size > 2 * self._budget:
            self._size -= sum(_sizes(self._retried.values())) + OVERHEAD * len(self._retried)
            self._retried.clear()
            for gap in windows.outside_all(list(self._done)):
                self._forget(*gap)
        self._may_make = self._taken_in + 2 * self._budget - self._size
        self._next_check = min(self._next_check, tick + timeout) if self.running else inf
        (services.preparing.add if self._started else services.preparing.discard)(self)
        self._seen = self._state()

    def _state(self) -> object:
        """What, if it changes, may move a window."""
        backlog, tail = self._backlog, self._backlog.log.tail
        paused = len(backlog.groups.paused) if backlog.groups else 0
        return backlog.log.count, backlog.waiting, tail.next_id, tail.next_serial, len(backlog.listeners), paused

    def _fill_windows(self, length: int) -> Ranges:
        windows, heads = Ranges(), set()
        for lane in (FRONT, MAIN):
            cursors = {
                cursor.unsent.span_from(lane): cursor for cursor in (*self._backlog.listeners, self._backlog.ready)
            }
            for cursor in cursors.values():
                for index, found in enumerate(cursor.ahead(lane, length)):
                    if isinstance(found, int) or not self._submit(found):
                        self._want(found if isinstance(found, int) else found[1])
                        break
                    if found[0].grouped and cursor is self._backlog.ready and not self._scan_groups(found):
                        break
                    windows.add(*found[1:])
                    heads |= set() if index else {found[1]}
        self._heads = heads
        return windows

    def _scan_groups(self, piece: Piece) -> bool:
        """So that a message whose hook fails can wait in its group's order."""
        backlog, (segment, start, _) = self._backlog, piece
        if backlog.is_scanned(start) or not backlog.settings.require_ack:
            return True
        return segment.batch is not None and backlog.scan_groups(segment, self._services.runtime.now())

    def _submit(self, piece: Piece) -> bool:
        """False if it must be read first."""
        segment = piece[0]
        for start, end in self._started.outside(*piece[1:]):
            if segment.batch is None:
                return False
            self._started.add(start, end)
            for position, id_ in zip(count(start), segment.ids(start, end) if self._retried else ()):
                if id_ in self._retried:
                    self._contents[position] = self._retried.pop(id_)
                    self._done.add(position, position + 1)
            for low, high in self._done.outside(start, end):
                batch = segment.messages(low, high)
                self.running.add(low, high)
                columns = batch.keys, batch.bodies, batch.kinds, batch.all_dates(), batch.all_headers()
                self._pool.submit(self._lane, low, list(zip(count(low), *columns)))
        return True

    def _let_go(self) -> None:
        """Forget the results of messages that have left, but keep those that a retry will need."""
        for failure in self._backlog.failures if self._done and self._backlog.postponing else ():
            segment = failure.segment
            for start, end in self._done.within(failure.start, failure.end) if not failure.reason else ():
                if segment.batch or start < FRONT:
                    kept = zip(segment.ids(start, end), map(self._contents.__getitem__, range(start, end)))
                    for id_, content in kept:
                        self._size += (len(content[0]) + OVERHEAD) * (id_ not in self._retried)
                        self._retried[id_] = content
        for gone in self._backlog.log.present.outside_all(list(self._done)):
            self._forget(*gone)
        if self._retried and not self._backlog.log.count:
            self._retried, self._size = {}, 0

    def _forget(self, start: int, end: int) -> None:
        for low, high in self._done.remove(start, end):
            self._started.remove(low, high)
            self._size -= sum(_sizes(map(self._contents.pop, range(low, high)))) + OVERHEAD * (high - low)

    def _take_in(self, first: int, results: list[Any], tick: float) -> None:
        end = first + len(results)
        self.running.remove(first, end)
        failed = {at: result.error for at, result in enumerate(results, first) if type(result) is Failed}
        contents = [_NOTHING if type(result) is Failed else result for result in results] if failed else results
        self._contents.update(zip(range(first, end), contents))
        self._done.add(first, end)
        size = sum(_sizes(contents))
        self._size += size + OVERHEAD * len(results)
        self._taken_in = self._taken_in + size if self.running else self._made
        if len(failed) < len(results):
            self._mean_size = (3 * self._mean_size + size // (len(results) - len(failed))) // 4
        for position, error in failed.items():
            self._forget(position, position + 1)
            if not isinstance(error, _NoRoom):
                self._fail(position, str(error) if type(error) is HanMQError else describe(error), tick)

    def _fail(self, position: int, error: str, tick: float) -> None:
        self._on_failure(error)
        if not self._backlog.fail_to_prepare(position, error, self._services.runtime.now()):
            # Others have had it already: only a listener far behind them waits for another try.
            self._started.add(position, position + 1)
            self._to_retry.append(position)
            self._retry_at = min(self._retry_at, tick + max(_LISTENER_RETRY, self._backlog.settings.retry_delay))
        if tick - self._logged_at >= 1:
            self._logged_at = tick
            log.warning("prepare_failed", queue=self._name, id=position if position < FRONT else None, error=error)

    # The rest runs in the pool's threads.

    def _call(self, item: Item) -> Content:
        position, key, body, kind, date, headers = item
        if self._made > self._may_make and position not in self._heads:
            raise _NoRoom
        try:
            content = self.hook(HookMessage(DECODERS[kind](body), key, self._name, date, headers))
            if content is not None:
                body, kind = encode_content(content)
                if len(body) > (limit := self._services.config.max_content):
                    raise too_large("The size of the prepared content", len(body), "max_content", limit)
        except BaseException as error:
            # Describing it runs the hook's own code, which may fail or hang as well.
            raise HanMQError(describe(error)) from None
        if self._made > self._may_make and position not in self._heads:
            raise _NoRoom
        self._made += len(body)
        return body, kind

    def _report(self, first: int, results: list[Any]) -> None:
        for result in results:
            if type(result) is Failed:
                result.error.__traceback__ = result.error.__context__ = None  # their frames hold the content
        self._reports.append((first, results))
        if not self._reporting:
            self._reporting = True
            with suppress(RuntimeError):  # the loop has closed
                self._services.runtime.loop.call_soon_threadsafe(self._on_results)


def _sizes(contents: Iterable[Content]) -> Iterator[int]:
    return map(len, map(itemgetter(0), contents))
