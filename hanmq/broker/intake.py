"""The way in: route a publish, wait for room if need be, and confirm once it is stored."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from msgspec.structs import replace

from hanmq.broker.capacity import Capacity, no_room
from hanmq.broker.journal import GROUP_WEIGHT
from hanmq.core.segment import Arrival, Origin, Terms, stamp
from hanmq.protocol.batch import OVERHEAD, Batch
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import too_large
from hanmq.protocol.messages import Confirm, Publish

if TYPE_CHECKING:
    from hanmq.broker.broker import Broker
    from hanmq.broker.queue import Queue

ROOM_WAIT = 2.0
_RETRY_COUNT = 256
_STALLED_WEIGHT = 2**20

Route = frozenset["Queue"]
NOWHERE: Route = frozenset()
Shares = dict["Queue", Arrival]


def share_out(batch: Batch, routes: list[Route], terms: Terms) -> tuple[Shares, list[Route]]:
    """Each queue's part of a batch, and the distinct routes."""
    if routes.count(routes[0]) == len(routes):
        return dict.fromkeys(routes[0], Arrival(batch, *batch.measure(), terms)), routes[:1]
    by_route: defaultdict[Route, list[int]] = defaultdict(list)
    for index, route in enumerate(routes):
        by_route[route].append(index)
    by_queue: dict[Queue, list[list[int]]] = {}
    for route, indices in by_route.items():
        for queue in route:
            by_queue.setdefault(queue, []).append(indices)
    shares = {}
    for queue, lists in by_queue.items():
        part = batch.pick(lists[0] if len(lists) == 1 else sorted(i for indices in lists for i in indices))
        shares[queue] = Arrival(part, *part.measure(), terms)
    return shares, list(by_route)


class Receipt:
    """A publish on its way in. It is answered when nothing more is awaited for it."""

    def __init__(
        self, publish: Publish, refusals: dict[int, Refused], answer: Callable[[Publish, Confirm], None]
    ) -> None:
        self.publish, self._answer = publish, answer
        self.confirm = Confirm([], refusals, publish.ref, publish.refs)
        self.awaited = 1

    def committed(self, start: int, routes: list[Route], stored: set["Queue"], error: Refused | None) -> None:
        if error:
            for index, route in enumerate(routes, start):
                if not stored.isdisjoint(route):
                    self.confirm.routed[index], self.confirm.refusals[index] = 0, error
        self.step_done()

    def step_done(self) -> None:
        self.awaited -= 1
        if not self.awaited:
            self._answer(self.publish, self.confirm)


class Intake:
    def __init__(self, broker: "Broker") -> None:
        self._broker = broker
        self.unroutable = 0
        self._waiters: dict[asyncio.Future[None], Callable[[], bool]] = {}

    def publish(self, receipt: Receipt) -> Coroutine[None, None, None] | None:
        """Take in what there is room for now. If that is not all, await the result for the rest."""
        count = len(receipt.publish.batch.keys)
        if self._broker.journal.has_room or not self._touches_store(receipt):
            self._admit(receipt, count)
        if len(receipt.confirm.routed) < count:
            return self._publish_rest(receipt)
        receipt.step_done()
        return None

    def room_freed(self) -> None:
        if self._waiters:
            self._broker.turn.soon(self._wake_waiters)

    async def _publish_rest(self, receipt: Receipt) -> None:
        batch, routed, journal = receipt.publish.batch, receipt.confirm.routed, self._broker.journal
        step = len(batch)
        while len(routed) < len(batch):
            await self._wait_until(lambda: journal.has_room, None)
            done = len(routed)
            full = self._admit(receipt, min(len(batch), done + step))
            step = max(_RETRY_COUNT, 2 * (len(routed) - done))
            if full:
                size = len(batch.bodies[len(routed)])
                if not await self._wait_until(partial(self._has_room, full, size), ROOM_WAIT):
                    full.refusing = not self._close_stalled_listeners(full)
            await asyncio.sleep(0)
        receipt.step_done()

    def _close_stalled_listeners(self, full: "Queue") -> bool:
        """Listeners of temporary queues are closed sooner than a publish is refused on their account."""
        if not full.durable and self._broker.memory.room <= 0:
            temporary = [queue for queue in self._broker.registry.queues.values() if queue.temporary]
            return sum(queue.subscribers.close_stalled_listeners(_STALLED_WEIGHT) for queue in temporary) > 0
        return full.temporary and full.subscribers.close_stalled_listeners(inf)

    def _has_room(self, queue: "Queue", size: int) -> bool:
        return queue.deleted or not Capacity(self._broker).reserve([queue], 1, size, 0)

    async def _wait_until(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        if not condition():
            future = asyncio.get_running_loop().create_future()
            self._waiters[future] = condition
            try:
                await asyncio.wait([future], timeout=timeout)
            finally:
                del self._waiters[future]
            return future.done() or condition()
        return True

    def _wake_waiters(self) -> None:
        for future, condition in self._waiters.items():
            if not future.done() and condition():
                future.set_result(None)

    def _touches_store(self, receipt: Receipt) -> bool:
        routes = set(self._route(receipt, 0, receipt.publish.batch))
        return any(queue.durable or queue.expected for route in routes for queue in route)

    def _route(self, receipt: Receipt, start: int, batch: Batch) -> list[Route]:
        """Refused messages go nowhere; those that match no queue go to the dead letters."""
        registry, refusals = self._broker.registry, receipt.confirm.refusals
        exchange = registry.exchanges.get(receipt.publish.exchange)
        valid = [i for i in range(len(batch)) if start + i not in refusals] if refusals else range(len(batch))
        routes = exchange.route(batch.pick(valid)) if exchange and valid else [NOWHERE] * len(valid)
        if self._broker.config.unroutable == "dead-letter" and (registry.watching or not all(routes)):
            routes = [route | registry.unroutable_route if route <= registry.watching else route for route in routes]
        if refusals:
            by_index = dict(zip(valid, routes))
            return [by_index.get(index, NOWHERE) for index in range(len(batch))]
        return routes

    def _admit(self, receipt: Receipt, end: int) -> "Queue | None":
        """Take in messages up to `end`, or up to the first that must wait for the queue returned."""
        publish, start = receipt.publish, len(receipt.confirm.routed)
        batch, terms = publish.batch.slice(start, end), Terms(publish.ttl, publish.delay or None)
        routes = self._route(receipt, start, batch)
        shares, distinct = share_out(batch, routes, terms)
        if len(shares) > 1 and (nearer := self._limit_copies(receipt, shares, start, end)):
            return self._admit(receipt, nearer)
        capacity, full = Capacity(self._broker), None
        if any(capacity.reserve([q], len(a.batch.keys), a.size, a.weight) for q, a in shares.items()):
            full = self._ration(batch, routes, receipt, start)
            if not routes:
                return full
            shares, distinct = share_out(batch.slice(0, len(routes)), routes, terms)
        self._count_routed(receipt, routes, distinct)
        if unroutable := shares.get(self._broker.registry.dead_letters):
            terms = Terms(origin=Origin("unroutable", exchange=publish.exchange))
            shares[self._broker.registry.dead_letters] = replace(unroutable, terms=terms)
        if stored := self._hand_over(shares, distinct):
            receipt.awaited += 1
            self._broker.journal.then(partial(receipt.committed, start, routes, stored))
        return full

    def _limit_copies(self, receipt: Receipt, shares: Shares, start: int, end: int) -> int | None:
        """Each durable queue stores a copy, so a wide fan-out goes in steps. Returns an end to try instead."""
        copied = sum([arrival.weight for queue, arrival in shares.items() if queue.durable])
        if copied > GROUP_WEIGHT and end - start > 1:
            return start + max(1, (end - start) * GROUP_WEIGHT // (2 * copied))
        if copied > (limit := max(self._broker.memory.limit, 2 * GROUP_WEIGHT)):
            what = "The size of the message's copies in all its queues"
            receipt.confirm.refusals[start] = too_large(what, copied, "max_memory", limit)
            return end
        return None

    def _count_routed(self, receipt: Receipt, routes: list[Route], distinct: list[Route]) -> None:
        dead, confirm = self._broker.registry.dead_letters, receipt.confirm
        counts = {route: len(route) - (dead in route) for route in distinct}
        if not all(route and dead not in route for route in distinct):
            numbered = enumerate(routes, len(confirm.routed))
            self.unroutable += sum(dead in route or not (route or i in confirm.refusals) for i, route in numbered)
        confirm.routed += [*counts.values()] * len(routes) if len(counts) == 1 else map(counts.__getitem__, routes)

    def _ration(self, batch: Batch, routes: list[Route], receipt: Receipt, start: int) -> "Queue | None":
        """Refuse the messages that cannot wait, and cut `routes` short at the first that can."""
        capacity = Capacity(self._broker)
        errors: dict[Queue, Refused] = {}
        for index, (route, body, headers) in enumerate(zip(routes, batch.bodies, batch.all_headers())):
            full = capacity.reserve(route, 1, len(body), len(body) + len(headers) + OVERHEAD)
            if full is None:
                continue
            hopeless = len(body) > (full.settings.max_bytes or len(body))
            if not (full.refusing or hopeless or full is self._broker.registry.dead_letters):
                del routes[index:]
                return full
            receipt.confirm.refusals[start + index] = errors.get(full) or errors.setdefault(full, no_room(full))
            routes[index] = NOWHERE
        return None

    def _hand_over(self, shares: Shares, routes: list[Route]) -> set["Queue"]:
        """Give each queue its share, and return the queues that get theirs only after a commit.

        An in-memory queue waits too if it shares a message with a durable one, as nothing is
        delivered before it is stored, or if it still expects earlier messages, to keep their order.
        """
        stored = {queue for queue in shares if queue.durable or queue.expected}
        if stored and len(stored) < len(shares):
            stored.update(*(route for route in routes if any(queue.durable for queue in route)))
        now = time.time()
        date = stamp(now) if len(stored) < len(shares) else b""
        for queue, arrival in shares.items():
            if queue in stored:
                self._broker.journal.add(queue, arrival)
            else:
                queue.refusing = False
                for segment in queue.cut([arrival], now, date):
                    queue.accept(segment)
        return stored
