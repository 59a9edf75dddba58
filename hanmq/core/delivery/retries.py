"""What becomes of a message whose attempt has failed, and what is written when it moves."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct

from hanmq.core.log.segment import Arrival, Origin, Piece, Reason, Segment
from hanmq.core.settings import QueueSettings
from hanmq.protocol.batch import NO_EXTRAS, Batch, joined_column
from hanmq.protocol.messages import Delivery

_WAITING: dict[str, Any] = dict.fromkeys(("expiries", "dues", "ids", "failures", "last_listeners"))


class Nack(Struct, gc=False):
    error: str = ""
    delay: float | None = None
    reason: Reason = "max_attempts"
    """If it is dead-lettered. `rejected` does that at once."""
    failed: bool = True
    """False defers it, and counts no attempt."""


class Failure(Struct, gc=False):
    """Messages that are to be dead-lettered for `reason`, or without one to wait until `due`."""

    segment: Segment
    start: int
    end: int
    reason: Reason | None
    error: str = ""
    due: float = 0
    last_listener: int = 0


def judge(piece: Piece, nack: Nack, settings: QueueSettings, now: float, last_listener: int) -> Iterator[Failure]:
    """Count a failed attempt, and say what follows for each run of messages that have failed equally often."""
    segment, start, end = piece
    if not nack.failed:
        yield Failure(segment, start, end, None, "", now + (nack.delay or 0), last_listener)
        return
    if segment.failures is None:
        segment.failures = [0] * (segment.end - segment.first)
    place = slice(start - segment.first, end - segment.first)
    segment.failures[place] = counts = [count + 1 for count in segment.failures[place]]
    for count, run in groupby(counts):
        failure = Failure(segment, start, start + len(list(run)), None, nack.error, last_listener=last_listener)
        if segment.origin is None and (
            nack.reason == "rejected" or segment.transient or count >= settings.max_attempts
        ):
            failure.reason = nack.reason
        elif nack.reason == "rejected":
            # A dead letter has nowhere to go, so it waits as if it had used up its attempts.
            failure.due = now + max(1, nack.delay or 0, settings.pause_after(settings.max_attempts + count))
        else:
            failure.due = now + (settings.pause_after(count) if nack.delay is None else nack.delay)
        yield failure
        start = failure.end


def gather(segment: Segment, positions: Sequence[int]) -> Batch:
    """Messages with their ids and failures as columns, so that they can wait in another segment."""
    assert segment.batch is not None
    offsets = [position - segment.first for position in positions]
    batch, failures = segment.batch.pick(offsets), segment.failures
    ids = (batch.extras or NO_EXTRAS).ids or list(positions)
    return batch.with_extras(ids=ids, failures=failures and [failures[offset] for offset in offsets])


def moves_for(failures: Sequence[Failure], queue: str) -> tuple[list[Arrival], list[Arrival]]:
    """What comes back to wait, and the dead letters. The batches of their segments are in memory."""
    groups: dict[tuple[Segment, Reason | None], list[tuple[int, Failure]]] = {}
    for failure in failures:
        members = groups.setdefault((failure.segment, failure.reason), [])
        members += [(position, failure) for position in range(failure.start, failure.end)]
    retries: list[Arrival] = []
    letters: dict[Origin, list[Arrival]] = {}
    for (segment, reason), members in groups.items():
        members.sort(key=lambda member: member[0])
        batch, each = gather(segment, [member[0] for member in members]), [member[1] for member in members]
        if reason is None:
            batch = _retried(batch, each)
            retries.append(Arrival(batch, *batch.measure(), segment.origin, segment.arrived))
        else:
            origin = segment.origin or Origin(reason, queue)
            batch = batch.with_extras(**_WAITING) if segment.origin else _dead(batch, each)
            letters.setdefault(origin, []).append(Arrival(batch, *batch.measure(), origin))
    return retries, [arrival for arrivals in letters.values() for arrival in arrivals]


def revived(batch: Batch) -> Batch:
    """Dead letters as they were published, but for their delays and TTLs."""
    return batch.with_extras(errors=None, attempts=None, **_WAITING)


def as_new(batch: Batch, now: float) -> Batch:
    """Messages that are to enter a log afresh, with what is left of their delays and TTLs."""
    extras = batch.extras or NO_EXTRAS
    dues = [max(now, due) for due in extras.dues or [now] * len(batch)]
    ttls = extras.expiries and [max(0, expiry - due) for expiry, due in zip(extras.expiries, dues)]
    return batch.with_extras(ttls=ttls, ats=dues if max(dues) > now else None, **_WAITING)


def without_reply_to(delivery: Delivery) -> Delivery:
    """For anyone but a consumer."""
    delivery.batch = delivery.batch.with_extras(reply_tos=None)
    return delivery


def delivery_of(queue: str, segment: Segment, start: int, end: int) -> Delivery:
    batch = segment.messages(start, end)
    delivery = Delivery(queue, start, _with_origin(batch, segment.origin) if segment.origin else batch)
    if segment.failures and any(counts := segment.failures[start - segment.first : end - segment.first]):
        delivery.attempts = [count + 1 for count in counts]
    if batch.extras and batch.extras.ids:
        delivery.first, delivery.ids = batch.extras.ids[0], batch.extras.ids
    return delivery


def joined_attempts(parts: Sequence[Delivery]) -> list[int] | None:
    return joined_column([part.attempts for part in parts], [len(part.batch.keys) for part in parts], 1)


def joined_repeats(parts: Sequence[Delivery]) -> list[bool] | None:
    return joined_column([part.sent_before for part in parts], [len(part.batch.keys) for part in parts], False)


def _retried(batch: Batch, failures: list[Failure]) -> Batch:
    extras, dues = batch.extras or NO_EXTRAS, [failure.due for failure in failures]
    heard = [failure.last_listener for failure in failures]
    return batch.with_extras(
        # One that expires while it waits comes due then, and is found expired.
        dues=list(map(min, dues, extras.expiries)) if extras.expiries else dues,
        last_listeners=heard if any(heard) else extras.last_listeners,
    )


def _dead(batch: Batch, failures: list[Failure]) -> Batch:
    errors, attempts = [failure.error for failure in failures], (batch.extras or NO_EXTRAS).failures
    return batch.with_extras(errors=errors if any(errors) else None, attempts=attempts, **_WAITING)


def _with_origin(batch: Batch, origin: Origin) -> Batch:
    """The `x-` headers are added only now, so nothing that a publisher wrote can pass for them."""
    extras, common = batch.extras or NO_EXTRAS, {"x-reason": origin.reason, "x-queue": origin.queue}
    facts = list(zip(batch.all_headers(), extras.attempts or [0] * len(batch), extras.errors or [""] * len(batch)))
    merged = {
        (source, attempts, error): msgspec.json.encode(
            {**_decode_headers(source or b"{}"), **common, "x-attempts": attempts, "x-error": error}
        )
        for source, attempts, error in set(facts)
    }
    return msgspec.structs.replace(batch, headers=list(map(merged.__getitem__, facts)))


_decode_headers = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
