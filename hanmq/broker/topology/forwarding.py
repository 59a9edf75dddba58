"""Where the dead letters of a queue that has an `x-dead-letter-exchange` go. They arrive as ordinary messages."""

from hanmq.broker.queues.queue import Queue
from hanmq.broker.topology.exchanges import Exchanges
from hanmq.broker.topology.shares import NOWHERE, Route, share_out
from hanmq.core.log.segment import Arrival, Reason
from hanmq.protocol.amqp.deaths import after_death
from hanmq.protocol.batch import Batch

REASONS: dict[Reason, str] = {
    "rejected": "rejected", "expired": "expired", "overflow": "maxlen", "max_attempts": "delivery_limit",
}  # fmt: skip


def forward(
    exchanges: Exchanges, queue: Queue, batch: Batch, reason: Reason, now: float
) -> tuple[dict[Queue, Arrival], int]:
    """Each queue's share, and how many reach none."""
    assert queue.terms
    if (name := queue.terms.dead_letter_exchange) is None or name not in exchanges:
        return {}, len(batch)
    batch, dead = after_death(batch, queue.name, queue.terms, REASONS[reason], now)
    routes, known = exchanges.route(name, batch), dict[tuple[str, bytes], Route]()
    for index, (key, one) in enumerate(zip(batch.keys, dead)):
        if (route := known.get((key, one.properties))) is None:
            [route] = (
                exchanges.route(name, batch.slice(index, index + 1), one.copies) if one.copies else [routes[index]]
            )
            route = known[key, one.properties] = frozenset([target for target in route if target.name not in one.cycle])
        routes[index] = route
    return share_out(batch, routes, set(routes)), routes.count(NOWHERE)
