"""Moving messages to a dead-letter queue. The move and the removal are one commit.

A dead letter's batch is the original, unchanged. Its `x-` headers are added from its origin when it
is delivered, so nothing that a publisher wrote can pass for them.
"""

import time
from functools import partial
from math import inf
from typing import TYPE_CHECKING

import msgspec

from hanmq.core.segment import Arrival, Origin, Segment, Terms
from hanmq.protocol.batch import Batch
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Delivery

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue

_MOVE_WEIGHT = 4 * 2**20
_RETRY_DELAY = 1.0


def delivery_of(queue: str, segment: Segment, start: int, end: int) -> Delivery:
    batch = segment.messages(start, end)
    attempts = [segment.failures(id_) + 1 for id_ in range(start, end)] if segment.retries else None
    return Delivery(queue, start, _with_origin(batch, segment.origin) if segment.origin else batch, attempts)


def _with_origin(batch: Batch, origin: Origin) -> Batch:
    added = {"x-reason": origin.reason, "x-queue": origin.queue, "x-attempts": origin.attempts, "x-error": origin.error}
    headers = batch.all_headers()
    merged = {
        source: msgspec.json.encode({**msgspec.json.decode(source or b"{}", type=dict[str, msgspec.Raw]), **added})
        for source in set(headers)
    }
    return msgspec.structs.replace(batch, headers=[merged[source] for source in headers])


async def bury(queue: "Queue") -> None:
    """Start to move some of a queue's doomed messages. The queue is poked when that has ended."""
    state, journal = queue.state, queue.broker.journal
    if not journal.has_room:
        queue.bury_after = time.monotonic() + 0.02
        return
    taken: list[tuple[int, int, Origin]] = []
    arrivals: list[Arrival] = []
    weight = 0
    while state.doomed and weight < _MOVE_WEIGHT:
        start, end, origin = state.doomed.popleft()
        while weight < _MOVE_WEIGHT and (piece := next(state.backlog.pieces(start, end), None)):
            segment, low, high = piece
            if _target(queue) is None and segment.origin is None:
                state.moved(low, high)
                queue.totals.dropped += high - low
            elif segment.batch is None:
                await queue.pager.load_from(low)
                continue
            else:
                batch = segment.messages(low, high)
                arrivals.append(Arrival(batch, *batch.measure(), Terms(origin=segment.origin or origin)))
                taken.append((low, high, origin))
                weight += arrivals[-1].weight
            start = high
        if state.backlog.ids.overlaps(start, end):
            state.doomed.appendleft((start, end, origin))
    if taken:
        queue.bury_after = inf
        target = _target(queue) or queue.broker.registry.dead_letters
        for arrival in arrivals:
            journal.add(target, arrival)
        for start, end, _ in taken:
            journal.take_out(queue, (start, end))
        journal.then(partial(_buried, queue, taken, sum(len(arrival.batch) for arrival in arrivals)))


def _target(queue: "Queue") -> "Queue | None":
    """Where a queue's dead letters go; None if they are discarded."""
    if queue.temporary or not queue.settings.dead_letter:
        return None
    target = queue.broker.registry.queues.get(queue.settings.dead_letter)
    if target is None or target is queue or target.temporary or target.expiring:
        return queue.broker.registry.dead_letters
    return target


def _buried(queue: "Queue", taken: list[tuple[int, int, Origin]], count: int, error: Refused | None) -> None:
    queue.bury_after = time.monotonic() + _RETRY_DELAY if error else 0
    if error:
        queue.state.doomed.extendleft(reversed(taken))
    else:
        queue.totals.dead_lettered += count
    queue.poke()
