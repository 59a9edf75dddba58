"""Splits a routed batch into each queue's share."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from math import inf

from hanmq.broker.queues.queue import Queue
from hanmq.core.log.segment import Arrival
from hanmq.protocol.batch import Batch

Route = frozenset[Queue]
NOWHERE: Route = frozenset()


def share_out(batch: Batch, routes: list[Route], distinct: set[Route]) -> dict[Queue, Arrival]:
    if len(distinct) == 1:
        return dict.fromkeys(routes[0], Arrival(batch, *batch.measure(), None, inf, len(routes[0])))
    by_route: defaultdict[Route, list[int]] = defaultdict(list)
    for index, route in enumerate(routes):
        by_route[route].append(index)
    # Queues that are on the same routes share one part.
    if sum(map(len, distinct)) == len(NOWHERE.union(*distinct)):
        groups: Iterable[tuple[Collection[Queue], list[int]]] = by_route.items()
    else:
        groups = _overlapping(by_route)
    shares: dict[Queue, Arrival] = {}
    for queues, indices in groups:
        part = batch.pick(indices)
        size, weight = part.measure()
        arrival = Arrival(part, size, weight, None, inf, len(queues))
        for queue in queues:
            shares[queue] = arrival
    return shares


def _overlapping(by_route: dict[Route, list[int]]) -> Iterator[tuple[list[Queue], list[int]]]:
    routes_of: defaultdict[Queue, list[Route]] = defaultdict(list)
    for route in by_route:
        for queue in route:
            routes_of[queue].append(route)
    alike: defaultdict[tuple[Route, ...], list[Queue]] = defaultdict(list)
    for queue, routes in routes_of.items():
        alike[tuple(routes)].append(queue)
    for own, queues in alike.items():
        yield queues, sorted([index for route in own for index in by_route[route]])


def waiting_for_commit(shares: dict[Queue, Arrival], distinct: set[Route], *, stored: bool) -> set[Queue]:
    """The queues that get their share only after a commit.

    A message enters all its queues or none, and a queue keeps its order. So one in memory waits too
    if it shares a message with one that waits, or still expects earlier messages.
    """
    waiting = {queue for queue in shares if queue.inlet.expected or (stored and queue.inlet.index.durable)}
    rest = distinct
    while 0 < len(waiting) < len(shares) and (joined := {route for route in rest if not waiting.isdisjoint(route)}):
        waiting.update(*joined)
        rest = rest - joined
    return waiting
