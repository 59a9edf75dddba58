"""Splits a routed batch into each queue's share."""

from collections import defaultdict

from hanmq.broker.queues.queue import Queue
from hanmq.core.log.segment import Arrival
from hanmq.protocol.batch import Batch

Route = frozenset[Queue]
NOWHERE: Route = frozenset()


def share_out(batch: Batch, routes: list[Route], distinct: set[Route]) -> dict[Queue, Arrival]:
    if len(distinct) == 1:
        return dict.fromkeys(routes[0], Arrival(batch, *batch.measure(), copies=len(routes[0])))
    by_route: defaultdict[Route, list[int]] = defaultdict(list)
    for index, route in enumerate(routes):
        by_route[route].append(index)
    by_queue: dict[Queue, tuple[Route, ...]] = {}
    for route in by_route:
        for queue in route:
            by_queue[queue] = (*by_queue[queue], route) if queue in by_queue else (route,)
    arrivals: dict[tuple[Route, ...], Arrival] = {}
    shares = {}
    for queue, own in by_queue.items():
        if arrival := arrivals.get(own):
            arrival.copies += 1
        else:
            part = batch.pick(
                by_route[own[0]] if len(own) == 1 else sorted(i for route in own for i in by_route[route])
            )
            arrival = arrivals[own] = Arrival(part, *part.measure())
        shares[queue] = arrival
    return shares


def waiting_for_commit(shares: dict[Queue, Arrival], distinct: set[Route]) -> set[Queue]:
    """The queues that get their share only after a commit.

    A message enters all its queues or none, and a queue keeps its order. So one in memory waits too
    if it shares a message with one that waits, or still expects earlier messages.
    """
    waiting = {queue for queue in shares if not queue.inlet.direct}
    rest = distinct
    while 0 < len(waiting) < len(shares) and (joined := {route for route in rest if not waiting.isdisjoint(route)}):
        waiting.update(*joined)
        rest = rest - joined
    return waiting
