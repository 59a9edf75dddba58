"""A full queue that was declared over AMQP turns an AMQP message away at once, and its other queues still get it."""

from collections import defaultdict
from math import inf

from hanmq.broker.queues.inlet import Transfer
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.broker.topology.shares import Route
from hanmq.core.admission import Capacity
from hanmq.core.log.segment import Arrival, Origin
from hanmq.protocol.batch import Batch
from hanmq.protocol.errors import Refused, TurnedAway


def turn_away(batch: Batch, routes: list[Route], refusals: dict[int, Refused]) -> dict[Queue, list[int]]:
    """Take such queues out of the routes, and return which messages each has turned away."""
    capacity, turned = Capacity[Queue](inf), defaultdict[Queue, list[int]](list)
    for index, body in enumerate(batch.bodies):
        for queue in routes[index]:
            if queue.terms and queue.limits.bounded and capacity.reserve([queue], 1, len(body), 0):
                routes[index] -= {queue}
                refusals[index] = TurnedAway("queue_full", queue.limits.why_full())
                turned[queue].append(index)
    return turned


def dispose_of(
    services: Services, catalogue: Catalogue, batch: Batch, turned: dict[Queue, list[int]], refusals: dict[int, Refused]
) -> None:
    """Count as dropped, or dead-letter, those that are in the batch and were not refused outright."""
    for queue, all_indices in turned.items():
        indices = [index for index in all_indices if index < len(batch) and isinstance(refusals[index], TurnedAway)]
        dropped = len(indices)
        if indices and queue.forwards and queue.terms and queue.terms.dead_letters_overflow:
            letters, transfer = batch.pick(indices), Transfer(services)
            shares, dropped = catalogue.fate_of(
                queue, Arrival(letters, *letters.measure(), Origin("overflow", queue.name))
            )
            for target, share in shares.items():
                transfer.add(target, share)
            services.journal.add(transfer)
        queue.changed()
        queue.totals.dropped += dropped
        queue.totals.dead_lettered += len(indices) - dropped
