"""`move` and `cancel`: taking messages that nobody holds out of a queue, each in one commit with what follows."""

from collections.abc import Sequence
from functools import partial

from hanmq.broker.admin.selection import Filters, Found, select, walk
from hanmq.broker.queues.inlet import Transfer
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.core.admission import Capacity
from hanmq.core.delivery.retries import as_new
from hanmq.core.log.segment import MAIN, SOON, Arrival
from hanmq.protocol.batch import OVERHEAD, Batch, Span, count_of, spans_of
from hanmq.protocol.errors import Refused


async def take_out(queue: Queue, spans: Sequence[Span], transfer: Transfer) -> Refused | None:
    """The spans are free, and are what the transfer is to be without."""

    def on_moved() -> None:
        queue.log.note_gone(spans)
        queue.backlog.moved(spans)

    queue.backlog.claim(spans)
    if error := await transfer.move(on_moved):
        queue.backlog.unclaim(spans)
    return error


async def move(services: Services, queue: Queue, target: Queue, filters: Filters, *, dry_run: bool) -> int:
    """It stops at the first that does not fit, so that the rest keep their order."""
    moved, imagined = 0, Capacity[Queue](services.memory.room)

    async def visit(found: Found) -> None:
        nonlocal moved
        pieces = [(segment, *span) for segment, spans in found if not segment.transient for span in spans]
        if dry_run:
            for segment, start, end in pieces:
                moved += (count := _fitting(segment.messages(start, end), target, imagined))
                if count < end - start:
                    raise Refused("queue_full", f"There is room for {moved} of them. {target.limits.why_full()}")
            return
        if target.deleted or target.expiring:
            raise Refused("not_found", f"The queue {target.name!r} was deleted after {moved} messages were moved.")
        leaving: list[Span] = []
        transfer, capacity = Transfer(services, queue.inlet, leaving), Capacity[Queue](services.memory.room)
        error = None
        for segment, start, end in pieces:
            if count := _fitting(batch := segment.messages(start, end), target, capacity):
                batch = as_new(batch.slice(0, count), services.runtime.now())
                transfer.add(target.inlet, Arrival(batch, *batch.measure(), segment.origin))
                leaving.append((start, start + count))
            if count < end - start:
                error = Refused("queue_full", target.limits.why_full())
                break
        if leaving and (refusal := await take_out(queue, leaving, transfer)):
            error = refusal
        else:
            moved += count_of(leaving)
        if error:
            raise Refused(error.code, f"{moved} messages were moved, and the rest were not. {error.reason}")

    await walk(await select(queue, queue.backlog.free, filters, filters.limit), visit, payloads_from=MAIN)
    return moved


def _fitting(batch: Batch, target: Queue, capacity: Capacity[Queue]) -> int:
    for index, body in enumerate(batch.bodies) if target.limits.bounded or target.limits.takes_memory else ():
        if capacity.reserve([target], 1, len(body), len(body) + OVERHEAD):
            return index
    return len(batch)


async def cancel(services: Services, queue: Queue, dedup_id: str) -> int:
    """The id is freed only with its message: one whose job has been done must not be done again by a retry."""
    if queue.inlet.expected:
        await services.journal.sync()
    if (dedup := queue.inlet.dedup) is None or queue.deleted:
        return 0
    while not dedup.loaded:
        await queue.worker.run(dedup.load_more)

    async def job() -> int:
        if queue.backlog.failures:
            await queue.upkeep.step()  # one that is about to wait for a retry is held by nobody
        if not (ids := set(dedup.ids_of(dedup_id))):
            return 0
        chunks, positions = await dedup.without(ids), sorted((await dedup.positions(ids)).values())
        while unread := [position for position in positions if position in queue.log.unread]:
            await queue.pager.load_at(unread)
        free = [at for at in positions if queue.backlog.free(at, at + 1) and (at >= SOON or not queue.settings.retain)]
        if not positions or free != positions:
            return 0
        transfer = Transfer(services, queue.inlet, spans := spans_of(free))
        transfer.also(partial(dedup.stage, chunks))
        if error := await take_out(queue, spans, transfer):
            raise error
        dedup.free(dedup_id, ids, chunks)
        return len(free)

    return await queue.worker.run(job)
