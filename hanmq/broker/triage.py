"""`peek`, `purge` and `replay`: looking at a queue's messages and clearing them by hand."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pydantic import Field

from hanmq.broker.capacity import Capacity
from hanmq.broker.dead_letters import delivery_of
from hanmq.broker.intake import NOWHERE, Route, share_out
from hanmq.core.backlog import Piece
from hanmq.core.exchanges import EXCHANGES, Exchange
from hanmq.core.grants import Grant
from hanmq.core.ranges import NO_ID, Ranges
from hanmq.core.segment import Origin, Reason, Segment, Terms
from hanmq.core.settings import Count, Strict
from hanmq.protocol.batch import OVERHEAD, Batch, Span, count_of, spans_of
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.json_replies import envelopes

if TYPE_CHECKING:
    from hanmq.broker.broker import Broker
    from hanmq.broker.queue import Queue

PEEK_LIMIT = 100
_REPLAY_WEIGHT = 4 * 2**20


class Filters(Strict):
    ids: list[int] | None = None
    source: str | None = Field(default=None, alias="from")
    reason: Reason | None = None
    limit: Count | None = None

    def select(self, queue: "Queue", among: Ranges, limit: int) -> Iterator[Piece]:
        """The first `limit` messages that pass. No payload is needed to tell."""
        wanted = among if self.ids is None else [part for s in spans_of(self.ids) for part in among.within(*s)]
        for span in wanted:
            for segment, start, end in queue.state.backlog.pieces(*span):
                if self._passes(segment.origin):
                    yield segment, start, min(end, start + limit)
                    limit -= end - start
                    if limit <= 0:
                        return

    def _passes(self, origin: Origin | None) -> bool:
        if origin is None:
            return self.source is None and self.reason is None
        return self.source in (None, origin.queue) and self.reason in (None, origin.reason)


def _waiting(queue: "Queue") -> Ranges:
    return Ranges(sorted([*queue.state.ready, *queue.state.delayed]))


async def _loaded(queue: "Queue", start: int, end: int) -> Piece | None:
    """The first piece that is left of a span, with its batch in memory."""
    while piece := next(queue.state.backlog.pieces(start, end), None):
        if piece[0].batch:
            return piece
        await queue.pager.load_from(start)
    return None


async def peek(queue: "Queue", filters: Filters) -> list[object]:
    found: list[object] = []
    room = queue.broker.config.max_buffer
    for _, start, end in filters.select(queue, queue.state.backlog.ids, filters.limit or PEEK_LIMIT):
        while room > 0 and (piece := await _loaded(queue, start, end)):
            delivery = delivery_of(queue.name, *piece)
            found += envelopes(delivery)
            room -= delivery.batch.measure()[1]
            start = piece[2]
        if room <= 0:
            break
    return found


def purge(queue: "Queue", filters: Filters, *, dry_run: bool) -> int:
    """What consumers hold stays with them."""
    count = 0
    among = Ranges(sorted([*_waiting(queue), *queue.state.finished]))
    for _, start, end in filters.select(queue, among, filters.limit or NO_ID):
        count += end - start
        if not dry_run:
            queue.state.discard(start, end)
    queue.poke()
    return count


async def dead_letter_matches(queue: "Queue", bindings: list[Binding], grant: Grant) -> None:
    """Move out what may have come by these bindings and is not the user's to read."""
    registry, state, start = queue.broker.registry, queue.state, 0
    routers: dict[str, Exchange[Binding]] = {}
    for binding in bindings:
        kind = registry.exchange(binding.exchange).kind
        routers.setdefault(binding.exchange, EXCHANGES[kind]()).bind(binding, binding)
    while not queue.deleted:
        queue.absorb()
        if piece := await _loaded(queue, start, NO_ID):
            segment, low, start = piece
            batch = segment.messages(low, start)
            for name, router in routers.items():
                for id_, key, route in zip(range(low, start), batch.keys, router.route(batch)):
                    if route and (name or not grant.may_bind(Binding(key=key))):
                        queue.subscribers.take_back(id_, id_ + 1)
                        state.doom_waiting(id_, id_ + 1, "unbound")
            await asyncio.sleep(0)
        elif not (queue.expected or state.leaving):
            return
        elif not await queue.broker.journal.sync() or queue.broker.journal.full:
            raise Refused("storage_full", "The disk is full, so the binding's messages cannot be moved out.")


async def replay(queue: "Queue", filters: Filters, *, dry_run: bool) -> dict[str, object]:
    run = _Replay(queue, dry_run=dry_run)
    for segment, start, end in filters.select(queue, _waiting(queue), filters.limit or NO_ID):
        if segment.origin is None:
            run.left["not a dead letter"] += end - start
            continue
        while piece := await _loaded(queue, start, end):
            run.take(*piece)
            start = piece[2]
        if run.weight >= _REPLAY_WEIGHT:
            await run.commit()
    await run.commit()
    return {"replayed": run.replayed, "remaining": run.left.total(), "reasons": dict(run.left)}


class _Replay:
    def __init__(self, queue: "Queue", *, dry_run: bool) -> None:
        self._queue, self._broker, self._dry_run = queue, queue.broker, dry_run
        self._capacity = Capacity(self._broker)
        self._commits: list[asyncio.Future[None]] = []
        self.replayed = self.weight = 0
        self.left: Counter[str] = Counter()

    def take(self, segment: Segment, start: int, end: int) -> None:
        """Send a piece back where it came from, less what a consumer has taken meanwhile."""
        state, origin = self._queue.state, segment.origin
        assert origin
        if not self._dry_run:
            self._capacity = Capacity(self._broker)
        for low, high in state.ready.within(start, end) + state.delayed.within(start, end):
            batch = segment.messages(low, high)
            routes = list(self._place(batch, origin))
            placed = spans_of([id_ for id_, route in enumerate(routes, low) if route])
            if self._dry_run:
                self.replayed += count_of(placed)
            elif placed:
                self._move(batch, routes, placed)

    async def commit(self) -> None:
        await asyncio.gather(*self._commits)
        self._commits, self.weight = [], 0

    def _place(self, batch: Batch, origin: Origin) -> Iterator[Route]:
        routes, missing = _routes_back(self._broker, batch, origin)
        for route, body in zip(routes, batch.bodies):
            full = self._capacity.reserve(route, 1, len(body), len(body) + OVERHEAD)
            if full or not route:
                self.left[f"the queue {full.name!r} is full" if full else missing] += 1
            yield NOWHERE if full else route

    def _move(self, batch: Batch, routes: list[Route], placed: list[Span]) -> None:
        journal, done = self._broker.journal, asyncio.get_running_loop().create_future()
        for target, arrival in share_out(batch, routes, Terms())[0].items():
            journal.add(target, arrival)
            self.weight += arrival.weight
        for span in placed:
            self._queue.state.claim(*span)
            journal.take_out(self._queue, span)

        def committed(error: Refused | None) -> None:
            if error:
                for span in placed:
                    self._queue.state.unclaim(*span)
                self._queue.poke()
                self.left["the disk is full"] += count_of(placed)
            else:
                self.replayed += count_of(placed)
            if not done.cancelled():
                done.set_result(None)

        journal.then(committed)
        self._commits.append(done)


def _routes_back(broker: "Broker", batch: Batch, origin: Origin) -> tuple[list[Route], str]:
    """Each message's queues, and why it has none if so."""
    registry = broker.registry
    if origin.reason == "unroutable":
        exchange = registry.exchanges.get(origin.exchange)
        routes = exchange.route(batch) if exchange else [NOWHERE] * len(batch)
        return [NOWHERE if route <= registry.watching else route for route in routes], "no queue is bound to the key"
    target = registry.queues.get(origin.queue)
    route = frozenset([target]) if target and not target.expiring and not target.temporary else NOWHERE
    return [route] * len(batch), f"the queue {origin.queue!r} is gone"
