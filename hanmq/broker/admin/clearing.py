"""`peek`, `purge` and `replay`: looking at a queue's messages and clearing them by hand."""

from collections import Counter

from msgspec import Raw, json
from msgspec.structs import replace

from hanmq.broker.admin.moving import take_out
from hanmq.broker.admin.selection import Filters, Found, select, walk
from hanmq.broker.queues.inlet import Transfer
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.broker.topology.shares import NOWHERE, Route, share_out
from hanmq.broker.topology.streams import check_unfed
from hanmq.core.access import Grant
from hanmq.core.admission import Capacity
from hanmq.core.delivery.retries import delivery_of, revived, without_reply_to
from hanmq.core.log.segment import MAIN, Origin, Segment, stamp
from hanmq.core.ranges import END
from hanmq.core.routing.exchanges import EXCHANGES, Exchange
from hanmq.protocol.batch import BYTES, NO_EXTRAS, OVERHEAD, TEXT, Batch, Span, count_of, spans_of
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.json_replies import envelopes

PEEK_LIMIT = 100

_Part = tuple[Batch, list[Route]]
"""Messages, and each one's queues."""


async def peek(services: Services, queue: Queue, filters: Filters, excerpt: int | None = None) -> list[object]:
    room, now = services.config.max_buffer, services.runtime.now()
    limit = min(filters.limit or PEEK_LIMIT, room // OVERHEAD + 1)
    selection = await select(queue, queue.log.unspent, filters, limit)
    kept: dict[int, tuple[int, object]] = {}

    async def visit(found: Found) -> None:
        for segment, spans in found:
            for span in spans:
                delivery = without_reply_to(delivery_of(queue.name, segment, *span))
                delivery.batch = _cut(delivery.batch, excerpt) if excerpt else delivery.batch
                weights = [
                    len(body) + len(headers)
                    for body, headers in zip(delivery.batch.bodies, delivery.batch.all_headers())
                ]
                kept.update(zip(delivery.all_ids(), zip(weights, envelopes(delivery, _dues(segment, span, now)))))
        left = room
        for count, id_ in enumerate(sorted(kept)):
            if left <= 0 or count >= limit:
                selection.high = min(selection.high, id_)
                del kept[id_]
            else:
                left -= kept[id_][0] + OVERHEAD
                selection.high = min(selection.high, id_ + 1) if left <= 0 else selection.high

    await walk(selection, visit, payloads_from=MAIN)
    return [kept[id_][1] for id_ in sorted(kept)]


def _cut(batch: Batch, most: int) -> Batch:
    """Long content as the text that it begins with, and of long headers only the broker's."""
    bodies, kinds = list(batch.bodies), bytearray(batch.kinds)
    for index, body in enumerate(bodies):
        if len(body) > most and kinds[index] == BYTES:
            bodies[index] = body[:most]
        elif len(body) > most:
            bodies[index], kinds[index] = f"{body[:most].decode(errors='ignore')}…".encode(), TEXT
    headers = [one if len(one) <= most else _brokers_headers(one) for one in batch.all_headers()]
    return replace(batch, bodies=bodies, kinds=bytes(kinds), headers=headers)


def _brokers_headers(source: bytes) -> bytes:
    headers = json.decode(source, type=dict[str, Raw])
    return json.encode(
        {name: headers[name] for name in ("x-reason", "x-queue", "x-attempts", "x-error") if name in headers}
    )


def _dues(segment: Segment, span: Span, now: float) -> list[Raw | None]:
    """When each is due, if that is yet to come."""
    dues = (segment.messages(*span).extras or NO_EXTRAS).dues or [
        (segment.pauses or {}).get(at, 0) for at in range(*span)
    ]
    return [Raw(stamp(due)) if due > now else None for due in dues]


async def purge(services: Services, queue: Queue, filters: Filters, *, dry_run: bool) -> int:
    """What consumers hold stays with them."""
    backlog, count = queue.backlog, 0
    purged = Refused("failed", f"The request was purged from the queue {queue.name!r}.")

    async def visit(found: Found) -> None:
        nonlocal count
        check_unfed(queue, "purged")
        for segment, spans in found:
            count += count_of(spans)
            for span in () if dry_run else spans:
                if segment.transient:
                    services.replies.refuse_all(segment.messages(*span), purged)
                backlog.discard(*span)
        if queue.log.changed and not dry_run:
            await services.journal.sync()

    await walk(await select(queue, backlog.untaken, filters, filters.limit), visit, payloads_from=END)
    return count


async def dead_letter_matches(catalogue: Catalogue, queue: Queue, bindings: list[Binding], grant: Grant) -> None:
    """Move out what may have come by these bindings, which let nothing more in, and is not the user's to read."""
    backlog, routers = queue.backlog, dict[str, Exchange[Binding]]()
    for binding in bindings:
        kind = catalogue.exchanges[binding.exchange].kind
        routers.setdefault(binding.exchange, EXCHANGES[kind]()).bind(binding, binding)

    async def visit(found: Found) -> None:
        for segment, spans in found:
            closed = set[int]()
            for (start, end), (name, router) in [(span, item) for span in spans for item in routers.items()]:
                batch = segment.messages(start, end)
                for position, key, route in zip(range(start, end), batch.keys, router.route(batch)):
                    if route and (name or not grant.may_bind(Binding(key=key))):
                        closed.add(position)
            matching = spans_of(list(closed))
            if [part for span in matching for part in backlog.free(*span)] != matching:
                raise Refused("conflict", "Others are still reading messages that came by this binding. Try again.")
            backlog.reject(matching, "unbound")

    await walk(await select(queue, queue.log.present.within, Filters(), None), visit, payloads_from=MAIN)


async def replay(services: Services, catalogue: Catalogue, queue: Queue, filters: Filters, *, dry_run: bool) -> object:
    run = _Replay(services, catalogue, queue, dry_run=dry_run)
    await walk(await select(queue, queue.backlog.free, filters, filters.limit), run.visit, payloads_from=MAIN)
    return {"replayed": run.replayed, "remaining": run.left.total(), "reasons": dict(run.left)}


class _Replay:
    def __init__(self, services: Services, catalogue: Catalogue, queue: Queue, *, dry_run: bool) -> None:
        self._services, self._catalogue, self._queue, self._dry_run = services, catalogue, queue, dry_run
        self._capacity: Capacity[Queue] = Capacity(services.memory.room)
        self.replayed = 0
        self.left: Counter[str] = Counter()

    async def visit(self, found: Found) -> None:
        if not self._dry_run:
            self._capacity = Capacity(self._services.memory.room)
        parts: list[_Part] = []
        placed: list[Span] = []
        for segment, spans in found:
            if segment.origin is None:
                self.left["not a dead letter"] += count_of(spans)
                continue
            for start, end in spans:
                batch = revived(segment.messages(start, end))
                if exchange := segment.origin.exchange:
                    batch = batch.with_extras(exchanges=[exchange] * len(batch))
                parts.append((batch, routes := self._place(batch, segment.origin)))
                placed += spans_of([position for position, route in enumerate(routes, start) if route])
        if placed and not self._dry_run and await self._move(parts, placed):
            self.left["the disk is full"] += count_of(placed)
        else:
            self.replayed += count_of(placed)

    async def _move(self, parts: list[_Part], placed: list[Span]) -> Refused | None:
        transfer = Transfer(self._services, self._queue.inlet, placed)
        for batch, routes in parts:
            for target, arrival in share_out(batch, routes, set(routes)).items():
                transfer.add(target.inlet, arrival)
        return await take_out(self._queue, placed, transfer)

    def _place(self, batch: Batch, origin: Origin) -> list[Route]:
        routes, missing = self._routes_back(batch, origin)
        for index, (route, body) in enumerate(zip(routes, batch.bodies)):
            if (full := self._capacity.reserve(route, 1, len(body), len(body) + OVERHEAD)) or not route:
                self.left[f"the queue {full.name!r} is full" if full else missing] += 1
                routes[index] = NOWHERE
        return routes

    def _routes_back(self, batch: Batch, origin: Origin) -> tuple[list[Route], str]:
        """Each message's queues, and why it has none if so."""
        catalogue = self._catalogue
        if origin.reason == "unroutable":
            exchanges, name = catalogue.exchanges, origin.exchange
            routes = exchanges.route(name, batch) if name in exchanges else [NOWHERE] * len(batch)
            return [
                NOWHERE if route <= catalogue.watching else route for route in routes
            ], "no queue is bound to the key"
        route = frozenset([target]) if (target := catalogue.lasting_queue(origin.queue)) else NOWHERE
        return [route] * len(batch), f"the queue {origin.queue!r} is gone"
