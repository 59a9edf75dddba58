"""Takes out of a routed batch what has come before: a producer's resends, and `dedup_id`s that a queue has taken.

A repeat is answered after the next commit, since the first may still be waiting for its own.
"""

from functools import partial

from msgspec import Struct

from hanmq.broker.publish.receipts import Receipt
from hanmq.broker.queues.queue import Queue
from hanmq.broker.topology.shares import NOWHERE, Route
from hanmq.protocol.batch import NO_EXTRAS, Batch
from hanmq.protocol.errors import Refused

_SUPERSEDED = Refused("conflict", "This producer has connected again, and must publish on its newest connection.")


class Repeat(Struct, gc=False):
    routed: int
    dedup_id: str = ""
    """Empty for a resend."""
    had_it: Route = NOWHERE

    @property
    def duplicate(self) -> bool:
        """As the publisher is told. A listener's passing queue does not make it one."""
        return len(self.had_it) == self.routed > 0 or any(not queue.temporary for queue in self.had_it)

    def first_is_stored(self, receipt: Receipt, index: int) -> bool:
        """Asked after commits were refused. `index` is its place in the receipt."""
        if not self.dedup_id:
            return receipt.producer is not None and receipt.numbers[index] in receipt.producer.accepted
        return all(queue.inlet.need_dedup().ids_of(self.dedup_id) for queue in self.had_it)


class Doubt(Struct):
    """A queue must look into its ids before a batch can be judged."""

    queue: Queue
    ids: set[int]
    """Of messages that are past the window. It is empty if the ids are not yet loaded."""

    async def clear_up(self, receipt: Receipt) -> None:
        queue, dedup = self.queue, self.queue.inlet.need_dedup()
        while not dedup.loaded:
            await queue.worker.run(dedup.load_more)
        if self.ids:
            found = await queue.worker.run(partial(dedup.positions, self.ids))
            receipt.present = (receipt.present or {}) | {(queue, id_): id_ in found for id_ in self.ids}


def take_out_resends(
    receipt: Receipt, routes: list[Route], dead: Queue, refusals: dict[int, Refused]
) -> dict[int, Repeat]:
    """One that was accepted is not judged again, whatever would be said of it now."""
    assert receipt.producer
    repeats, accepted, start = {}, receipt.producer.accepted, len(receipt.confirm.routed)
    numbers = receipt.numbers[start : start + len(routes)]
    if receipt.line.serial < receipt.producer.newest_line:
        # What a lost connection left behind must not be stored after its resend has been refused.
        refusals |= dict.fromkeys(range(len(routes)), _SUPERSEDED)
        routes[:] = [NOWHERE] * len(routes)
    for index, number in enumerate(numbers) if accepted.overlaps(numbers[0], numbers[-1] + 1) else ():
        if number in accepted:
            route, routes[index] = routes[index], NOWHERE
            repeats[index] = Repeat(1 if refusals.pop(index, None) else len(route) - (dead in route))
    return repeats


def take_out_duplicates(batch: Batch, routes: list[Route], dead: Queue, first: Receipt) -> dict[int, Repeat] | Doubt:
    repeats: dict[int, Repeat] = {}
    seen: dict[Queue, tuple[set[str], int]] = {}
    doubts: dict[Queue, set[int]] = {}
    known = first.present or {}
    for index, (dedup_id, route) in enumerate(zip((batch.extras or NO_EXTRAS).dedup_ids or (), routes)):
        had_it = []
        for queue in route if dedup_id and dead not in route else ():
            dedup = queue.inlet.dedup or queue.inlet.need_dedup()
            if queue not in seen:
                if not dedup.loaded:
                    return Doubt(queue, set())
                seen[queue] = set(), dedup.first_young()
            own, young = seen[queue]
            taken = dedup_id in own or dedup_id in dedup.pending
            for id_ in () if taken else dedup.ids_of(dedup_id):
                if id_ >= young or known.get((queue, id_)):
                    taken = True
                elif (queue, id_) not in known:
                    doubts.setdefault(queue, set()).add(id_)
            own.add(dedup_id)
            if taken:
                had_it.append(queue)
        if had_it:
            repeats[index], routes[index] = Repeat(len(route), dedup_id, frozenset(had_it)), route.difference(had_it)
    return Doubt(*doubts.popitem()) if doubts else repeats
