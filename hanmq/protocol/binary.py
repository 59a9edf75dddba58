"""The Protocol Buffers encoding, in both directions. `hanmq.proto` describes it."""

from collections.abc import Callable, Sequence
from itertools import chain
from math import inf
from operator import ge
from typing import Any, cast

from google.protobuf.message import DecodeError

from hanmq.protocol import hanmq_pb2 as pb
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch, Extras, Span
from hanmq.protocol.errors import Code, Refused
from hanmq.protocol.limits import Limits, too_large

SUBPROTOCOL = "hanmq.protobuf.v1"
_PUBLISHED, _DELIVERED = ("dedup_ids", "groups", "ats"), ("dedup_ids", "groups", "reply_tos", "users")
_LAST_TIME = 253_402_300_800
_parse = cast(Callable[[memoryview], pb.Frame], pb.Frame.FromString)


def encode_publish(publish: m.Publish) -> bytes:
    frame = pb.Frame()
    out = frame.publish
    _write_batch(publish.batch, out.batch)
    if publish.exchange:
        out.exchange = publish.exchange
    if extras := publish.batch.extras:
        for name, column in (("ttl", extras.ttls), ("delay", extras.delays)):
            if column and column.count(column[0]) < len(column):
                getattr(out, f"{name}s").extend(column)
            elif column and column[0] != inf:
                setattr(out, name, column[0])
        _write_jobs(extras, out.jobs, _PUBLISHED)
    if publish.ref is not None:
        out.ref = publish.ref
    if publish.request:
        out.request = True
    out.number = publish.number
    if publish.answered:
        out.answered = publish.answered
    return frame.SerializeToString()


def needs_columns(publish: m.Publish) -> bool:
    """Whether its messages differ in their TTLs or delays."""
    columns = (extras.ttls, extras.delays) if (extras := publish.batch.extras) else ()
    return any(column and column.count(column[0]) < len(column) for column in columns)


def needs_jobs(publish: m.Publish) -> bool:
    return any(getattr(publish.batch.extras, name, None) for name in _PUBLISHED)


def encode_ack(ack: m.Ack) -> bytes:
    frame = pb.Frame()
    out = frame.ack
    out.queue = ack.queue
    out.spans.extend([*chain(*ack.spans)])
    return frame.SerializeToString()


def encode_delivery(delivery: m.Delivery) -> bytes:
    frame = pb.Frame()
    out = frame.delivery
    out.queue, out.first = delivery.queue, delivery.first
    _write_batch(delivery.batch, out.batch)
    if delivery.attempts:
        out.attempts.extend(delivery.attempts)
    if delivery.ids:
        out.ids.extend(delivery.ids)
    if delivery.subscription:
        out.subscription = delivery.subscription
    if extras := delivery.batch.extras:
        _write_jobs(extras, out.jobs, _DELIVERED)
    return frame.SerializeToString()


def encode_confirm(ref: int, confirm: m.Confirm) -> bytes:
    frame = pb.Frame()
    out = frame.confirm
    out.ref = ref
    out.routed.extend(confirm.routed)
    if confirm.duplicates:
        out.duplicates.extend(confirm.duplicates)
    if confirm.refusals:
        for index, error in confirm.refusals.items():
            out.refusals.add(index=index, code=error.code, reason=error.reason)
    return frame.SerializeToString()


def encode_replies(batch: Batch, refs: Sequence[int] = ()) -> bytes:
    frame = pb.Frame()
    _write_batch(batch, frame.replies.batch)
    if refs:
        frame.replies.refs.extend(refs)
    return frame.SerializeToString()


def decode_reply(data: bytes | bytearray) -> m.Delivery | m.Confirm | m.Replies:
    frame = _parse(memoryview(data))
    if frame.HasField("delivery"):
        delivery = frame.delivery
        batch = _read_batch(delivery.batch)
        if delivery.HasField("jobs"):
            batch.extras = Extras(**_read_jobs(delivery.jobs, _DELIVERED))
        attempts, ids = delivery.attempts[:] or None, delivery.ids[:] or None
        return m.Delivery(delivery.queue, delivery.first, batch, attempts, ids, delivery.subscription, None, len(data))
    if frame.HasField("replies"):
        replies = frame.replies
        return m.Replies(_read_batch(replies.batch), replies.refs[:])
    confirm = frame.confirm
    routed = confirm.routed[:]
    refusals = {r.index: Refused(cast(Code, r.code), r.reason) for r in confirm.refusals} if not all(routed) else {}
    return m.Confirm(routed, refusals, confirm.ref, None, confirm.duplicates[:] or None)


def decode_request(data: bytes, limits: Limits) -> m.Request:
    ref = None
    try:
        frame = _parse(memoryview(data))
        if frame.HasField("publish"):
            publish = frame.publish
            ref = publish.ref or (0 if publish.HasField("ref") else None)
            return _read_publish(publish, ref, limits)
        if frame.HasField("replies"):
            return m.Answers(_checked_batch(frame.replies.batch, limits))
        if not frame.HasField("ack"):
            raise Refused("bad_frame", "A binary frame to the broker holds a `publish`, an `ack` or `replies`.")
        ack = frame.ack
        ref = ack.ref if ack.HasField("ref") else None
        return _read_ack(ack, ref, limits)
    except DecodeError as error:
        return m.Failure(Refused("bad_frame", f"The binary frame is not a hanmq.v1.Frame: {error}."))
    except Refused as error:
        return m.Failure(error, ref)


def _checked_batch(batch: pb.Batch, limits: Limits) -> Batch:
    # Each look at a field makes an object, so none is looked at twice. Sizes are known before anything is copied.
    keys, contents, kinds, dates, headers = batch.keys, batch.contents, batch.kinds, batch.dates, batch.headers
    if (count := len(keys)) > limits.max_batch:
        raise too_large("The number of messages in the frame", count, "max_batch", limits.max_batch)
    if not 0 < count == len(contents) == len(kinds):
        raise Refused("bad_frame", "`keys`, `contents` and `kinds` must be of one length, and not empty.")
    if (dates and len(dates) != count) or (headers and len(headers) != count) or batch.stamp:
        raise Refused("bad_frame", "`dates` and `headers` are as long as `keys` or left out; `stamp` is left out.")
    return Batch(keys[:], contents[:], kinds, dates[:] if dates else None, headers[:] if headers else None)


def _read_publish(publish: pb.Publish, ref: int | None, limits: Limits) -> m.Publish:
    messages = _checked_batch(publish.batch, limits)
    count = len(messages.keys)
    if publish.HasField("ttl") or publish.delay or publish.ttls or publish.delays:
        messages.extras = _read_times(publish, count)
    if publish.HasField("jobs"):
        messages = messages.with_extras(**(jobs := _read_jobs(publish.jobs, _PUBLISHED)))
        _check_jobs(jobs, messages)
    if publish.request:
        return _requests(messages, publish.exchange, ref)
    if (number := publish.number) > 2**53 or (answered := publish.answered) > number:
        raise Refused("bad_frame", "`number` is at most 2^53, and `answered` at most `number`.")
    return m.Publish(messages, publish.exchange, ref, [None] * count if ref is None else None, number, answered)


def _requests(batch: Batch, exchange: str, ref: int | None) -> m.Publish:
    if ref is None or ref > 2**53:
        raise Refused("bad_frame", "A request needs a `ref` of at most 2^53, which its reply answers.")
    if (extras := batch.extras) and (extras.delays or extras.ats or extras.dedup_ids):
        raise Refused("bad_frame", m.NOT_FOR_REQUESTS)
    return m.Publish(batch, exchange, ref, [*range(ref, ref + len(batch.keys))], request=True)


def _check_jobs(jobs: dict[str, Any], batch: Batch) -> None:
    if any(len(column) != len(batch) for column in jobs.values()):
        raise Refused("bad_frame", "Each column of `jobs` is as long as `keys` or left out.")
    if not all(abs(at) < _LAST_TIME for at in jobs.get("ats", ())):
        raise Refused("bad_frame", "`at` must be before the year 10000.")
    if any(map(all, zip(jobs.get("ats", ()), (batch.extras and batch.extras.delays) or ()))):
        raise Refused("bad_frame", "Give either `at` or `delay`.")


def _write_jobs(extras: Extras, out: pb.Jobs, names: tuple[str, ...]) -> None:
    for name in names:
        if column := getattr(extras, name):
            getattr(out, name).extend(column)


def _read_jobs(jobs: pb.Jobs, names: tuple[str, ...]) -> dict[str, Any]:
    return {field.name: column[:] for field, column in jobs.ListFields() if field.name in names}


def _read_times(publish: pb.Publish, count: int) -> Extras:
    ttls, delays = publish.ttls[:], publish.delays[:]
    if len(ttls) not in (0, count) or len(delays) not in (0, count):
        raise Refused("bad_frame", "`ttls` and `delays` are as long as `keys` or left out.")
    if not all(0 <= seconds <= m.LONGEST_WAIT for seconds in {*ttls} - {inf} | {publish.ttl, publish.delay, *delays}):
        raise Refused("bad_frame", f"`ttl` and `delay` are seconds from 0 to {m.LONGEST_WAIT}.")
    return Extras(
        ttls or ([publish.ttl] * count if publish.HasField("ttl") else None),
        delays or ([publish.delay] * count if publish.delay else None),
    )


def _read_ack(ack: pb.Ack, ref: int | None, limits: Limits) -> m.Ack:
    column = ack.spans
    if (count := len(column) // 2) > limits.max_batch:
        raise too_large("The number of spans in the ack", count, "max_batch", limits.max_batch)
    edges = column[:]
    starts, ends = edges[::2], edges[1::2]
    if len(edges) % 2 or any(map(ge, starts, ends)):
        raise Refused("bad_frame", "`spans` holds pairs of ids, each with the smaller first.")
    spans = list(zip(starts, ends))
    return m.Ack(ack.queue, spans if count < 2 or edges == sorted(edges) else _merged(spans), ref)


def _merged(spans: list[Span]) -> list[Span]:
    """The same ids, in spans that ascend and do not overlap."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            start, end = merged[-1][0], max(end, merged.pop()[1])
        merged.append((start, end))
    return merged


def _write_batch(batch: Batch, out: pb.Batch) -> None:
    out.keys.extend(batch.keys)
    out.contents.extend(batch.bodies)
    out.kinds = batch.kinds
    if batch.stamp:
        out.stamp = batch.stamp
    if batch.dates:
        out.dates.extend(batch.dates)
    if batch.headers:
        out.headers.extend(batch.headers)


def _read_batch(batch: pb.Batch) -> Batch:
    # A slice copies a whole column in one call, where iterating makes a call per message.
    dates, headers = batch.dates[:] or None, batch.headers[:] or None
    return Batch(batch.keys[:], batch.contents[:], batch.kinds, dates, headers, batch.stamp)
