"""Runs one queue's prepare hook, a bounded window ahead of its subscribers.

Results come back in any order. Delivery stays in order because a subscriber can take only from the
front of its cursor, and only what is done. Results are never stored: the original content is.
"""

import asyncio
import time
from collections import deque
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

import msgspec

from hanmq.broker.hooks import Hook, HookMessage
from hanmq.broker.pool import Failed, Lane
from hanmq.core.ranges import Ranges
from hanmq.core.segment import SEGMENT_WEIGHT
from hanmq.log import log
from hanmq.protocol.batch import OVERHEAD, Batch, Span
from hanmq.protocol.content import DECODERS, encode_content
from hanmq.protocol.errors import HanMQError, describe
from hanmq.protocol.limits import too_large

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue


Content = tuple[bytes, int]
Item = tuple[str, bytes, int, bytes, bytes]


class Preparer:
    def __init__(self, queue: "Queue", hook: Hook) -> None:
        self._queue, self._hook, self._pool = queue, hook, queue.broker.pool
        self._loop = asyncio.get_running_loop()
        self.lane = Lane(queue.settings.transfer_size, self._call, self._report)
        self.running, self._done, self._started = Ranges(), Ranges(), Ranges()
        self._contents: dict[int, Content] = {}
        self._size = 0
        self._mean_size = 0
        self._reports: deque[tuple[int, list[Any]]] = deque()
        self._poking = False
        self.next_check = inf
        self._logged_at = 0.0

    def done_until(self, start: int, end: int) -> int:
        """The end of the run of prepared messages at `start`."""
        low, high = self._done.span_from(start)
        return min(high, end) if low == start else start

    def apply(self, first: int, batch: Batch) -> Batch:
        """The batch with its prepared contents; only its first part, if they are much larger."""
        bodies, kinds, size = [], bytearray(), 0
        for body, kind in map(self._contents.__getitem__, range(first, first + len(batch))):
            bodies.append(body)
            kinds.append(kind)
            size += len(body)
            if size > SEGMENT_WEIGHT:
                break
        return msgspec.structs.replace(batch.slice(0, len(bodies)), bodies=bodies, kinds=bytes(kinds))

    def forget(self, start: int, end: int) -> None:
        for span in self._done.remove(start, end):
            self._started.remove(*span)
            self._size -= sum([len(self._contents.pop(id_)[0]) + OVERHEAD for id_ in range(*span)])

    def advance(self, now: float) -> None:
        """Take in results, and hand the pool what has come into a subscriber's window."""
        queue = self._queue
        tick = time.monotonic()
        if tick >= self.next_check:
            self.next_check = tick + self._pool.give_up_on_overruns(self.lane, queue.settings.prepare_timeout)
        self._poking = False
        while self._reports:
            self._take_in(*self._reports.popleft(), now)
        budget = max(2**20, queue.broker.memory.limit // (4 * len(queue.broker.preparing) + 4))
        weight = max(queue.state.backlog.mean_weight, self._mean_size)
        count = min(self._pool.lookahead(self.lane), max(2, budget // weight))
        cursors = {cursor.first: cursor for cursor in (*queue.state.listeners, queue.state.ready)}
        windows = Ranges(span for cursor in cursors.values() for span in cursor.lowest(count))
        for span in windows:
            self._submit(self._started.outside(*span))
        if self._size > 2 * budget:
            for span in self._done:
                for gap in windows.outside(*span):
                    self.forget(*gap)
        self.next_check = min(self.next_check, tick + queue.settings.prepare_timeout) if self.running else inf
        (queue.broker.preparing.add if self._started else queue.broker.preparing.discard)(queue)

    def _submit(self, spans: list[Span]) -> None:
        for span in spans:
            for segment, start, end in self._queue.state.backlog.pieces(*span):
                if segment.batch is None:
                    self._queue.pager.want(start)
                    return
                batch = segment.messages(start, end)
                self._started.add(start, end)
                self.running.add(start, end)
                items = zip(batch.keys, batch.bodies, batch.kinds, batch.all_dates(), batch.all_headers())
                self._pool.submit(self.lane, start, list(items))

    def _take_in(self, first: int, results: list[Any], now: float) -> None:
        state, end = self._queue.state, first + len(results)
        self.running.remove(first, end)
        self._contents.update(zip(range(first, end), results))
        self._done.add(first, end)
        if Failed in set(map(type, results)):
            for id_, result in enumerate(results, first):
                if type(result) is Failed:
                    self._contents[id_] = results[id_ - first] = (b"", 0)
                    self._fail(id_, result.error, now)
        size = sum([len(body) for body, _ in results]) + OVERHEAD * len(results)
        self._size += size
        self._mean_size = (3 * self._mean_size + size // len(results)) // 4
        for gone in state.backlog.ids.outside(first, end):
            self.forget(*gone)

    def _fail(self, id_: int, error: BaseException, now: float) -> None:
        queue = self._queue
        self.forget(id_, id_ + 1)
        queue.totals.failed += 1
        queue.last_error = str(error) if type(error) is HanMQError else describe(error)
        queue.state.fail_to_prepare(id_, now, queue.last_error)
        if time.monotonic() - self._logged_at >= 1:
            self._logged_at = time.monotonic()
            log.warning("prepare_failed", queue=queue.name, id=id_, error=queue.last_error)

    # The rest runs in the pool's threads.

    def _call(self, item: Item) -> Content:
        try:
            return self._prepare(item)
        except BaseException as error:
            # Describing it runs the hook's own code, which may fail or hang as well.
            raise HanMQError(describe(error)) from None

    def _prepare(self, item: Item) -> Content:
        key, body, kind, date, headers = item
        content = self._hook(HookMessage(DECODERS[kind](body), key, self._queue.name, date, headers))
        if content is None:
            return body, kind
        body, kind = encode_content(content)
        if len(body) > (limit := self._queue.broker.config.max_content):
            raise too_large("The size of the prepared content", len(body), "max_content", limit)
        return body, kind

    def _report(self, first: int, results: list[Any]) -> None:
        self._reports.append((first, results))
        if not self._poking:
            self._poking = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._queue.poke)
