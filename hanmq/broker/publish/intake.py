"""The way in. The publishes of one turn of the loop are joined, and then checked, routed and admitted once.

What cannot be taken in that way waits in its channel's line, and comes back to the same path a
part at a time.
"""

import asyncio
from contextlib import suppress
from enum import Enum
from functools import partial
from math import inf
from operator import attrgetter

from msgspec.structs import replace

from hanmq.broker.persist.producers import Producers
from hanmq.broker.publish.outcomes import Outcome
from hanmq.broker.publish.overflow import dispose_of, turn_away
from hanmq.broker.publish.receipts import Line, Receipt
from hanmq.broker.publish.repeats import Doubt, Repeat, take_out_duplicates, take_out_resends
from hanmq.broker.queues.dedup import ID_COST
from hanmq.broker.queues.inlet import Transfer
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.runtime import TAKE_IN
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.broker.topology.shares import NOWHERE, Route, share_out, waiting_for_commit
from hanmq.core.admission import Capacity
from hanmq.core.log.segment import Arrival, Origin
from hanmq.core.settings import DEAD_LETTER
from hanmq.protocol.batch import OVERHEAD, Batch, join
from hanmq.protocol.errors import NeverFits, Refused
from hanmq.protocol.limits import fault_in, find_invalid, too_large
from hanmq.protocol.messages import Publish

ROOM_WAIT = 2.0
COMMIT_WEIGHT = 16 * 2**20
_STEP_COUNT = 8192
_CAREFUL_COUNT = 256
"""The most that are looked at one by one in a step. A publish with more is not joined to others."""
_SCATTERED_COUNT, _SCATTERED_BYTES = 32768, 8 * 2**20
"""How much is joined while publishes scatter over many queues, each of which costs as much as 30 messages."""
_FEW_HOPS = 128
_SMALL_WEIGHT = 65536
_STALLED_WEIGHT = 2**20
_IS_WAITING, _LEFT, _BATCH = attrgetter("line.blocked"), attrgetter("left"), attrgetter("publish.batch")
_NO_REPEATS: dict[int, Repeat] = {}
_IS_ADMIN, _IS_BARRED = attrgetter("grant.admin"), attrgetter("line.bar")


class _Obstacle(Enum):
    TOO_MUCH = "fewer messages at a time may pass"
    BUSY = "the next commit is full"


class Intake:
    def __init__(self, services: Services, catalogue: Catalogue, producers: Producers) -> None:
        self.producers = producers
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
        count, last = 0, None
        for receipt in arrived:
            publish = receipt.publish
            alone = receipt.left > largest or receipt.line.blocked or receipt.resent or publish.copies
            manner = publish.exchange, publish.request, publish.via
            if group and (alone or count > most or manner != last):
                self._take(group)
                group, count = [], 0
            group.append(receipt)
            count, last = most + 1 if alone else count + receipt.left, manner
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
            elif isinstance(obstacle, Doubt):
                most = tried
                with suppress(Refused):  # the queue has been deleted
                    await obstacle.clear_up(receipt)
            elif obstacle:
                most, size = _CAREFUL_COUNT, len(receipt.publish.batch.bodies[-receipt.left])
                if not await room.wait_until(partial(self._has_room, obstacle, size), ROOM_WAIT):
                    obstacle.inlet.set_refusing(not self._close_stalled_listeners(obstacle))
            if not receipt.left:
                line.waiting.popleft()
            unbroken += 16 + tried + self._hops(receipt.publish)
            if unbroken > _CAREFUL_COUNT:
                unbroken = 0
                await asyncio.sleep(0)
        line.clear()

    def _admit(self, group: list[Receipt], parts: list[Batch]) -> Queue | Doubt | _Obstacle | None:
        """Take in all of several receipts or none; or the next part of one, until a queue is full."""
        batch, publish = join(parts), group[0].publish
        count, exchange = len(batch.keys), publish.exchange
        if (hops := self._hops(publish)) and (
            (count > 1 and count * hops > _STEP_COUNT) or (hops > _FEW_HOPS and not group[0].line.blocked)
        ):
            return _Obstacle.TOO_MUCH
        if (refusals := self._check(group, parts, batch)) is None:
            return _Obstacle.TOO_MUCH
        routes, repeats = self._route(batch, publish, refusals), _NO_REPEATS
        if batch.extras or (len(group) == 1 and group[0].producer and (group[0].resent or group[0].line.blocked)):
            if isinstance(sifted := self._sift(group, batch, routes, refusals), Doubt):
                return sifted
            repeats = sifted
        distinct = set(routes) if count > 1 and routes.count(routes[0]) < count else {routes[0]}
        if len(distinct) > 1 and count * max(map(len, distinct)) * OVERHEAD > COMMIT_WEIGHT:
            return _Obstacle.TOO_MUCH
        if count > _CAREFUL_COUNT:
            self._scattered = len(distinct) > _CAREFUL_COUNT
        batch = batch.with_extras(exchanges=[exchange] * count) if exchange else batch
        shares, full = share_out(batch, routes, distinct), None
        # Each durable queue stores a copy, so a wide fan-out goes in steps.
        copied, limited = 0, False
        for queue, arrival in shares.items():
            copied += arrival.weight if queue.durable else 0
            limited = limited or queue.limits.bounded or queue.limits.takes_memory
        if copied > COMMIT_WEIGHT and count > 1 and len(shares) > 1:
            return _Obstacle.TOO_MUCH
        if len(shares) > 1 and copied > (limit := max(self._services.memory.limit, 2 * COMMIT_WEIGHT)):
            refusals[0] = too_large("The size of the message's copies in all its queues", copied, "max_memory", limit)
            routes, distinct, shares = [NOWHERE], {NOWHERE}, {}
        self._services.room.make()
        turned_away = None
        if limited and not self._fits(shares):
            # A repeat must not be confirmed on the strength of one in its batch that is then refused.
            if len(group) > 1 or count > (1 if repeats else _CAREFUL_COUNT):
                return _Obstacle.TOO_MUCH
            if publish.via == "amqp":
                turned_away = turn_away(batch, routes, refusals)
            full = self._refuse_or_cut(group[0], batch, routes, refusals)
            if not routes:
                return full
            distinct = set(routes)
            shares = share_out(batch.slice(0, len(routes)), routes, distinct)
        waiting = waiting_for_commit(shares, distinct, stored=not publish.request)
        if waiting and not self._commit_has_room(copied):
            return _Obstacle.BUSY
        if (waiting or repeats) and not self._transfer.open:
            self._begin_transfer()
        self._hand_over(shares, waiting, exchange)
        if turned_away:
            dispose_of(self._services, self._catalogue, batch.slice(0, len(routes)), turned_away, refusals)
        outcome = Outcome(routes, refusals, repeats, bool(waiting), waiting if len(waiting) < len(shares) else None)
        outcome.tell(group, self._count_routed(outcome, distinct, publish), self.producers)
        if outcome.awaiting:
            self._transfer.then(partial(self._committed, outcome))
        return full

    def _hops(self, publish: Publish) -> int:
        """At most how many times each message must be routed, beyond once."""
        return (1 + len(publish.copies)) * (1 + self._catalogue.exchanges.reach(publish.exchange)) - 1

    def _sift(
        self, group: list[Receipt], batch: Batch, routes: list[Route], refusals: dict[int, Refused]
    ) -> dict[int, Repeat] | Doubt:
        """Take repeats out of the routes, and what cannot take a request out of a request's."""
        first, dead = group[0], self._catalogue.dead_letters
        if first.publish.request:
            self._route_requests(batch, routes, refusals)
            return {}
        repeats = take_out_resends(first, routes, dead, refusals) if len(group) == 1 and first.producer else {}
        if not (batch.extras and (dedup_ids := batch.extras.dedup_ids)):
            return repeats
        if isinstance(duplicates := take_out_duplicates(batch, routes, dead, first), Doubt):
            return duplicates
        try:
            self._services.id_bytes.check(ID_COST)
        except Refused as error:
            for index in [index for index, dedup_id in enumerate(dedup_ids) if dedup_id and routes[index]]:
                refusals[index], routes[index] = error, NOWHERE
            for index, repeat in duplicates.items():  # of one in this batch, which has just been refused
                if not repeat.first_is_stored(first, index):
                    refusals[index] = error
        return repeats | duplicates

    def _route_requests(self, batch: Batch, routes: list[Route], refusals: dict[int, Refused]) -> None:
        catalogue = self._catalogue
        usable = {
            route: frozenset(queue for queue in route if not queue.settings.retain and queue.name != DEAD_LETTER)
            for route in set(routes)
        }
        routes[:] = map(usable.__getitem__, routes)
        for index, route in enumerate(routes) if any(map(catalogue.watching.issuperset, usable.values())) else ():
            if route <= catalogue.watching and index not in refusals:
                reason = f"No queue is bound to the key {batch.keys[index]!r}. Start a worker, or declare its queue."
                refusals[index], routes[index] = Refused("unroutable", reason), NOWHERE

    def _check(self, group: list[Receipt], parts: list[Batch], batch: Batch) -> dict[int, Refused] | None:
        """Why messages are refused, by position; None if there are too many to find that out in one step."""
        refusals: dict[int, Refused] = {}
        if group[0].publish.via and any(map(_IS_BARRED, group)):
            return dict.fromkeys(range(len(batch)), bar) if len(group) == 1 and (bar := group[0].line.bar) else None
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
                own, publish = {at - start for at in refusals}, receipt.publish
                forbidden = receipt.grant.find_forbidden(publish.exchange, [*part.keys, *publish.copies], own)
                refusals |= {start + min(at, len(part.keys) - 1): error for at, error in forbidden.items()}
            start += len(part.keys)
        return refusals

    def _route(self, batch: Batch, publish: Publish, refusals: dict[int, Refused]) -> list[Route]:
        """Refused messages go nowhere; those that match no queue may go to the dead letters."""
        catalogue, count, name = self._catalogue, len(batch.keys), publish.exchange
        try:
            if name:
                catalogue.exchanges.check_entrance(name)
        except Refused as error:
            refusals |= {index: error for index in range(count) if index not in refusals}
            return [NOWHERE] * count
        valid = [index for index in range(count) if index not in refusals] if refusals else None
        if valid == [] or publish.via == "orphaned":
            return [NOWHERE if index in refusals else frozenset([catalogue.dead_letters]) for index in range(count)]
        routes = catalogue.exchanges.route(name, batch.pick(valid) if valid else batch, publish.copies)
        if (catalogue.watching or not all(routes)) and self._config.unroutable == DEAD_LETTER and not publish.via:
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

    def _refuse_or_cut(
        self, receipt: Receipt, batch: Batch, routes: list[Route], refusals: dict[int, Refused]
    ) -> Queue | None:
        """Refuse the messages that cannot wait, and cut `routes` short at the first that can."""
        capacity: Capacity[Queue] = Capacity(self._services.memory.room)
        errors: dict[Queue, Refused] = {}
        for index, (route, body, headers) in enumerate(zip(routes, batch.bodies, batch.all_headers())):
            full = capacity.reserve(route, 1, len(body), len(body) + len(headers) + OVERHEAD)
            if full is None:
                continue
            if len(body) > (most := full.settings.max_bytes or inf):
                refusals[index] = NeverFits(
                    "queue_full", f"The queue {full.name!r} can never hold it: max_bytes is {most}."
                )
            elif full.inlet.refusing or full.name == DEAD_LETTER:
                refusals[index] = errors.get(full) or errors.setdefault(full, self._no_room(full))
                if receipt.publish.in_order:
                    receipt.line.set_bar(errors[full])
                    routes[index:] = [NOWHERE]
                    return None
            else:
                del routes[index:]
                return full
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
                f"No queue is bound to this key, and `{DEAD_LETTER}` is at its limit of {queue.limits.unroutable_limit}"
                " bytes of such messages (max_unroutable). Bind a queue, then replay or purge them.",
            )
        return Refused("queue_full", queue.limits.why_full())

    # Handing over.

    def _begin_transfer(self) -> None:
        self._transfer = Transfer(self._services)
        self._transfer.also(self.producers.stage)
        self._services.journal.add(self._transfer)

    def _hand_over(self, shares: dict[Queue, Arrival], waiting: set[Queue], exchange: str) -> None:
        if unroutable := shares.get(dead := self._catalogue.dead_letters):
            batch = unroutable.batch.with_extras(ttls=None, delays=None, ats=None)
            shares[dead] = replace(unroutable, batch=batch, origin=Origin("unroutable", exchange=exchange))
            self._services.deaths.note("", "unroutable", len(batch))
        now = self._services.runtime.now()
        for queue, arrival in shares.items():
            if queue in waiting:
                self._transfer.add(queue.inlet, arrival)
            else:
                queue.inlet.put([arrival], now)

    def _count_routed(self, outcome: Outcome, distinct: set[Route], publish: Publish) -> list[int]:
        dead, watching, routes = self._catalogue.dead_letters, self._catalogue.watching, outcome.routes
        counts, unrouted = {}, set[Route]()
        for route in distinct:
            counts[route] = 0 if publish.via and route <= watching else len(route) - (dead in route)
            if not counts[route] or dead in route:
                unrouted.add(route)
        if unrouted:
            others = outcome.refusals.keys() | outcome.repeats.keys()
            self.unroutable += sum(route in unrouted and index not in others for index, route in enumerate(routes))
        return [counts[routes[0]]] * len(routes) if len(counts) == 1 else list(map(counts.__getitem__, routes))

    def _committed(self, outcome: Outcome, error: Refused | None) -> None:
        outcome.committed(error, full=self._services.journal.refused_lately)


def _has_begun(transfer: Transfer) -> bool:
    return not transfer.open
