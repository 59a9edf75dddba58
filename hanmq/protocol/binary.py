"""The Protocol Buffers encoding, in both directions. `hanmq.proto` describes it."""

from itertools import chain
from math import inf
from typing import cast

from google.protobuf.message import DecodeError

from hanmq.protocol import hanmq_pb2 as pb
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch, Extras, Span
from hanmq.protocol.errors import Code, Refused
from hanmq.protocol.limits import Limits, too_large

SUBPROTOCOL = "hanmq.protobuf.v1"


def encode_publish(publish: m.Publish) -> bytes:
    frame = pb.Frame()
    out = frame.publish
    _write_batch(publish.batch, out.batch)
    out.exchange = publish.exchange
    if extras := publish.batch.extras:
        for name, column in (("ttl", extras.ttls), ("delay", extras.delays)):
            if column and column.count(column[0]) < len(column):
                getattr(out, f"{name}s").extend(column)
            elif column and column[0] != inf:
                setattr(out, name, column[0])
    if publish.ref is not None:
        out.ref = publish.ref
    return frame.SerializeToString()


def needs_columns(publish: m.Publish) -> bool:
    """Whether its messages differ in their TTLs or delays."""
    columns = publish.batch.extras.columns() if publish.batch.extras else ()
    return any(column and column.count(column[0]) < len(column) for column in columns)


def encode_ack(ack: m.Ack) -> bytes:
    frame = pb.Frame()
    frame.ack.queue = ack.queue
    frame.ack.spans.extend(list(chain.from_iterable(ack.spans)))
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
    return frame.SerializeToString()


def encode_confirm(ref: int, confirm: m.Confirm) -> bytes:
    frame = pb.Frame()
    out = frame.confirm
    out.ref = ref
    out.routed.extend(confirm.routed)
    for index, error in confirm.refusals.items():
        out.refusals.add(index=index, code=error.code, reason=error.reason)
    return frame.SerializeToString()


def decode_reply(data: bytes | bytearray) -> m.Delivery | m.Confirm:
    frame = pb.Frame.FromString(cast(bytes, memoryview(data)))
    if frame.HasField("delivery"):
        delivery = frame.delivery
        batch = _read_batch(delivery.batch)
        return m.Delivery(delivery.queue, delivery.first, batch, delivery.attempts[:] or None, delivery.ids[:] or None)
    confirm = frame.confirm
    refusals = {r.index: Refused(cast(Code, r.code), r.reason) for r in confirm.refusals}
    return m.Confirm(confirm.routed[:], refusals, confirm.ref)


def decode_request(data: bytes, limits: Limits) -> m.Request:
    ref = None
    try:
        frame = pb.Frame.FromString(data)
        kind = frame.WhichOneof("kind")
        if kind not in ("publish", "ack"):
            raise Refused("bad_frame", "A binary frame to the broker holds a `publish` or an `ack`.")
        request = getattr(frame, kind)
        ref = request.ref if request.HasField("ref") else None
        return _read_publish(request, ref, limits) if kind == "publish" else _read_ack(request, ref, limits)
    except DecodeError as error:
        return m.Failure(Refused("bad_frame", f"The binary frame is not a hanmq.v1.Frame: {error}."))
    except Refused as error:
        return m.Failure(error, ref)


def _read_publish(publish: pb.Publish, ref: int | None, limits: Limits) -> m.Publish:
    batch = publish.batch
    count = len(batch.keys)
    if count > limits.max_batch:
        raise too_large("The number of messages in the frame", count, "max_batch", limits.max_batch)
    if not 0 < count == len(batch.contents) == len(batch.kinds):
        raise Refused("bad_frame", "`keys`, `contents` and `kinds` must be of one length, and not empty.")
    if len(batch.dates) not in (0, count) or len(batch.headers) not in (0, count) or batch.stamp:
        raise Refused("bad_frame", "`dates` and `headers` are as long as `keys` or left out; `stamp` is left out.")
    messages = _read_batch(batch)
    if publish.HasField("ttl") or publish.delay or publish.ttls or publish.delays:
        messages.extras = _read_times(publish, count)
    return m.Publish(messages, publish.exchange, ref, [None] * count if ref is None else None)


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
    if len(ack.spans) // 2 > limits.max_batch:
        raise too_large("The number of spans in the ack", len(ack.spans) // 2, "max_batch", limits.max_batch)
    edges = ack.spans[:]
    spans = list(zip(edges[::2], edges[1::2]))
    if len(edges) % 2 or any(start >= end for start, end in spans):
        raise Refused("bad_frame", "`spans` holds pairs of ids, each with the smaller first.")
    return m.Ack(ack.queue, spans if edges == sorted(edges) else _merged(spans), ref)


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
    out.kinds, out.stamp = batch.kinds, batch.stamp
    if batch.dates:
        out.dates.extend(batch.dates)
    if batch.headers:
        out.headers.extend(batch.headers)


def _read_batch(batch: pb.Batch) -> Batch:
    # A slice copies a whole column in one call, where iterating makes a call per message.
    dates, headers = batch.dates[:] or None, batch.headers[:] or None
    return Batch(batch.keys[:], batch.contents[:], batch.kinds, dates, headers, batch.stamp)
