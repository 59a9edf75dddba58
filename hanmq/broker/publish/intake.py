"""The way in. The publishes of one turn of the loop are joined, and then checked, routed and admitted once.

What cannot be taken in that way waits in its channel's line, and comes back to the same path a
part at a time.
"""

import asyncio
from enum import Enum
from functools import partial
from math import inf
from operator import attrgetter

from msgspec.structs import replace

from hanmq.broker.publish.receipts import Line, Receipt
from hanmq.broker.publish.shares import NOWHERE, Route, share_out, waiting_for_commit
from hanmq.broker.queues.inlet import Transfer
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.runtime import TAKE_IN
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.core.admission import Capacity
from hanmq.core.log.segment import Arrival, Origin
from hanmq.core.settings import DEAD_LETTER
from hanmq.protocol.batch import OVERHEAD, Batch, join
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import fault_in, find_invalid, too_large

ROOM_WAIT = 2.0
COMMIT_WEIGHT = 16 * 2**20
_STEP_COUNT = 8192
_CAREFUL_COUNT = 256
"""The most that are looked at one by one in a step. A publish with more is not joined to others."""
_SCATTERED_COUNT, _SCATTERED_BYTES = 32768, 8 * 2**20
"""How much is joined while publishes scatter over many queues, each of which costs as much as 30 messages."""
_SMALL_WEIGHT = 65536
_STALLED_WEIGHT = 2**20
_IS_WAITING, _LEFT, _BATCH = attrgetter("line.blocked"), attrgetter("left"), attrgetter("publish.batch")
_IS_ADMIN = attrgetter("grant.admin")


class _Obstacle(Enum):
    TOO_MUCH = "fewer messages at a time may pass"
    BUSY = "the next commit is full"


class Intake:
    def __init__(self, services: Services, catalogue: Catalogue) -> None:
        self._services, self._config, self._catalogue = services, services.config, catalogue
        self.unroutable = 0
        self._arrived: list[Receipt] = []
        self._scattered, self._hurried = False, 0
        self._transfer = Transfer(services)
        self._transfer.stage()

    def publish(self, receipt: Receipt) -> None:
        if not self._arrived:
            self._services.runtime.soon(TAKE_IN, self.take_in)
        self._arrived.append(receipt)

    def hurry(self, size: int) -> None:
        self._hurried += size
        if not self._scattered or self._hurried > _SCATTERED_BYTES:
            self.take_in()

    def take_in(self) -> None:
        """Deal with all that has arrived. Call it early for a request that must come after those."""
        arrived, self._arrived, self._hurried = self._arrived, [], 0
        largest, most = (_STEP_COUNT, _SCATTERED_COUNT) if self._scattered else (_CAREFUL_COUNT, _STEP_COUNT)
        group: list[Receipt] = []
        count, exchange = 0, ""
        for receipt in arrived:
            alone = receipt.left > largest or receipt.line.blocked
            if group and (alone or count > most or receipt.publish.exchange != exchange):
                self._take(group)
                group, count = [], 0
            group.append(receipt)
            count, exchange = most + 1 if alone else count + receipt.left, receipt.publish.exchange
        if group:
            self._take(group)

    def _take(self, group: list[Receipt]) -> None:
        if not any(map(_IS_WAITING, group)):
            self._admit(group, list(map(_BATCH, group)) if len(group) > 1 else [group[0].next_part(_STEP_COUNT)])
        for receipt in filter(_LEFT, group):
            if not receipt.line.blocked:
                self._services.runtime.spawn(self._work_off(receipt.line))
            receipt.line.hold(receipt)

    async def _work_off(self, line: Line) -> None:
        room, most, unbroken = self._services.room, _STEP_COUNT, 0
        while line.waiting:
            receipt = line.waiting[0]
            tried = min(most, receipt.left)
            obstacle = self._admit([receipt], [receipt.next_part(most)])
            most = min(_STEP_COUNT, 2 * most)
            if obstacle is _Obstacle.TOO_MUCH:
                most = max(1, tried // 4)
            elif obstacle is _Obstacle.BUSY:
                most = tried
                await room.wait_until(partial(_has_begun, self._transfer), None)
            elif obstacle:
                most, size = _CAREFUL_COUNT, len(receipt.publish.batch.bodies[-receipt.left])
                if not await room.wait_until(partial(self._has_room, obstacle, size), ROOM_WAIT):
                    obstacle.inlet.set_refusing(not self._close_stalled_listeners(obstacle))
            if not receipt.left:
                line.waiting.popleft()
            unbroken += 16 + tried
            if unbroken > _CAREFUL_COUNT:
                unbroken = 0
                await asyncio.sleep(0)
        line.clear()

    def _admit(self, group: list[Receipt], parts: list[Batch]) -> Queue | _Obstacle | None:
        """Take in all of several receipts or none; or the next part of one, until a queue is full."""
        batch, exchange = join(parts), group[0].publish.exchange
        count = len(batch.keys)
        if (refusals := self._check(group, parts, batch)) is None:
            return _Obstacle.TOO_MUCH
        routes = self._route(batch, exchange, refusals)
        distinct = set(routes) if count > 1 and routes.count(routes[0]) < count else {routes[0]}
        if len(distinct) > 1 and count * max(map(len, distinct)) * OVERHEAD > COMMIT_WEIGHT:
            return _Obstacle.TOO_MUCH
        if count > _CAREFUL_COUNT:
            self._scattered = len(distinct) > _CAREFUL_COUNT
        shares, full = share_out(batch, routes, distinct, exchange), None
        # Each durable queue stores a copy, so a wide fan-out goes in steps.
        copied, limited = 0, False
        for queue, arrival in shares.items():
            copied += arrival.weight if queue.durable else 0
            limited = limited or queue.bounded or queue.takes_memory
        if copied > COMMIT_WEIGHT and count > 1 and len(shares) > 1:
            return _Obstacle.TOO_MUCH
        if len(shares) > 1 and copied > (limit := max(self._services.memory.limit, 2 * COMMIT_WEIGHT)):
            refusals[0] = too_large("The size of the message's copies in all its queues", copied, "max_memory", limit)
            routes, distinct, shares = [NOWHERE], {NOWHERE}, {}
        self._services.room.make()
        if limited and not self._fits(shares):
            if len(group) > 1 or count > _CAREFUL_COUNT:
                return _Obstacle.TOO_MUCH
            full = self._refuse_or_cut(batch, routes, refusals)
            if not routes:
                return full
            distinct = set(routes)
            shares = share_out(batch.slice(0, len(routes)), routes, distinct, exchange)
        waiting = waiting_for_commit(shares, distinct)
        if waiting and not self._commit_has_room(copied):
            return _Obstacle.BUSY
        self._hand_over(shares, waiting, exchange)
        self._record(group, routes, distinct, refusals, waiting if len(waiting) < len(shares) else None, bool(waiting))
        return full

    def _check(self, group: list[Receipt], parts: list[Batch], batch: Batch) -> dict[int, Refused] | None:
        """Why messages are refused, by position; None if there are too many to find that out in one step."""
        refusals: dict[int, Refused] = {}
        # Sizes first: matching a key against a grant takes time, and the key is kept.
        if fault_in(batch, self._config):
            if len(batch) > _CAREFUL_COUNT:
                return None
            refusals = find_invalid(batch, self._config)
        if all(map(_IS_ADMIN, group)):
            return refusals
        start = 0
        for receipt, part in zip(group, parts):
            if not receipt.grant.admin:
                own = {at - start for at in refusals}
                forbidden = receipt.grant.find_forbidden(receipt.publish.exchange, part.keys, own)
                refusals |= {start + at: error for at, error in forbidden.items()}
            start += len(part.keys)
        return refusals

    def _route(self, batch: Batch, name: str, refusals: dict[int, Refused]) -> list[Route]:
        """Refused messages go nowhere; those that match no queue go to the dead letters."""
        catalogue, count = self._catalogue, len(batch.keys)
        try:
            exchange = catalogue.router.exchange(name)
        except Refused as error:
            refusals |= {index: error for index in range(count) if index not in refusals}
            return [NOWHERE] * count
        valid = [index for index in range(count) if index not in refusals] if refusals else None
        routes = exchange.route(batch) if valid is None else exchange.route(batch.pick(valid)) if valid else []
        if (catalogue.watching or not all(routes)) and self._config.unroutable == DEAD_LETTER:
            caught = {route: route | {catalogue.dead_letters} for route in set(routes) if route <= catalogue.watching}
            routes = [caught.get(route, route) for route in routes]
        if valid is None:
            return routes
        by_index = dict(zip(valid, routes))
        return [by_index.get(index, NOWHERE) for index in range(count)]

    # Room.

    def _fits(self, shares: dict[Queue, Arrival]) -> bool:
        capacity: Capacity[Queue] = Capacity(self._services.memory.room)
        for queue, arrival in shares.items():
            if capacity.reserve((queue,), len(arrival.batch.keys), arrival.size, arrival.weight):
                return False
        return True

    def _refuse_or_cut(self, batch: Batch, routes: list[Route], refusals: dict[int, Refused]) -> Queue | None:
        """Refuse the messages that cannot wait, and cut `routes` short at the first that can."""
        capacity: Capacity[Queue] = Capacity(self._services.memory.room)
        errors: dict[Queue, Refused] = {}
        for index, (route, body, headers) in enumerate(zip(routes, batch.bodies, batch.all_headers())):
            full = capacity.reserve(route, 1, len(body), len(body) + len(headers) + OVERHEAD)
            if full is None:
                continue
            if not (full.inlet.refusing or len(body) > (full.settings.max_bytes or inf) or full.name == DEAD_LETTER):
                del routes[index:]
                return full
            refusals[index] = errors.get(full) or errors.setdefault(full, self._no_room(full))
            routes[index] = NOWHERE
        return None

    def _has_room(self, queue: Queue, size: int) -> bool:
        return queue.deleted or not Capacity[Queue](self._services.memory.room).reserve([queue], 1, size, 0)

    def _commit_has_room(self, weight: float) -> bool:
        """Small publishes may still join a commit that large ones have filled, or they would always wait."""
        limit = COMMIT_WEIGHT * (2 if weight < _SMALL_WEIGHT else 1)
        return not self._transfer.open or self._transfer.weight + weight <= limit

    def _close_stalled_listeners(self, full: Queue) -> bool:
        """Listeners are closed sooner than a publish is refused on their account."""
        short_of_memory = not full.durable and self._services.memory.room <= 0
        queues = (
            [queue for queue in self._catalogue.queues.values() if not queue.durable] if short_of_memory else [full]
        )
        weight = _STALLED_WEIGHT if short_of_memory else inf
        return sum(queue.subscribers.close_stalled_listeners(weight, temporary=queue.temporary) for queue in queues) > 0

    def _no_room(self, queue: Queue) -> Refused:
        if queue.name == DEAD_LETTER:
            return Refused(
                "unroutable",
                f"No queue is bound to this key, and `{DEAD_LETTER}` is at its limit of {queue.unroutable_limit}"
                " bytes of such messages (max_unroutable). Bind a queue, then replay or purge them.",
            )
        return Refused("queue_full", queue.why_full())

    # Handing over.

    def _hand_over(self, shares: dict[Queue, Arrival], waiting: set[Queue], exchange: str) -> None:
        if waiting and not self._transfer.open:
            self._transfer = Transfer(self._services)
            self._services.journal.add(self._transfer)
        if unroutable := shares.get(dead := self._catalogue.dead_letters):
            batch = unroutable.batch.with_extras(ttls=None, delays=None)
            shares[dead] = replace(unroutable, batch=batch, origin=Origin("unroutable", exchange=exchange))
        now = self._services.runtime.now()
        for queue, arrival in shares.items():
            if queue in waiting:
                self._transfer.add(queue.inlet, arrival)
            else:
                queue.inlet.put([arrival], now)

    def _record(
        self, group: list[Receipt], routes: list[Route], distinct: set[Route], refusals: dict[int, Refused],
        waiting: set[Queue] | None, commits: bool,
    ) -> None:  # fmt: skip
        """Tell each receipt what became of its messages. `waiting` is None unless only some queues wait."""
        dead = self._catalogue.dead_letters
        counts, unrouted = {}, False
        for route in distinct:
            counts[route] = len(route) - (dead in route)
            unrouted = unrouted or not route or dead in route
        routed = [counts[routes[0]]] * len(routes) if len(counts) == 1 else list(map(counts.__getitem__, routes))
        if unrouted:
            self.unroutable += sum(dead in route or not (route or i in refusals) for i, route in enumerate(routes))
        awaiting, start, count = [], 0, len(routes)
        for receipt in group:
            end, shift = min(count, start + receipt.left), len(receipt.confirm.routed) - start
            if refusals:
                receipt.confirm.refusals |= {shift + i: refusals[i] for i in range(start, end) if i in refusals}
            awaits = commits and (waiting is None or not all(map(waiting.isdisjoint, routes[start:end])))
            if awaits:
                awaiting.append((receipt, shift, start, end))
            receipt.taken(routed[start:end], awaits)
            start = end
        if awaiting:
            self._transfer.then(partial(_committed, awaiting, routes, waiting))


def _has_begun(transfer: Transfer) -> bool:
    return not transfer.open


def _committed(
    awaiting: list[tuple[Receipt, int, int, int]],
    routes: list[Route],
    waiting: set[Queue] | None,
    error: Refused | None,
) -> None:
    for receipt, shift, start, end in awaiting:
        if error:
            for index in range(start, end):
                if routes[index] and (waiting is None or not waiting.isdisjoint(routes[index])):
                    receipt.confirm.routed[index + shift], receipt.confirm.refusals[index + shift] = 0, error
        receipt.committed()
