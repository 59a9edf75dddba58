"""The Protocol Buffers encoding, in both directions. `hanmq.proto` describes it."""

from itertools import chain
from typing import cast

from google.protobuf.message import DecodeError

from hanmq.protocol import hanmq_pb2 as pb
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch
from hanmq.protocol.errors import Code, Refused
from hanmq.protocol.limits import Limits, too_large

SUBPROTOCOL = "hanmq.protobuf.v1"


def encode_publish(publish: m.Publish) -> bytes:
    frame = pb.Frame()
    out = frame.publish
    _write_batch(publish.batch, out.batch)
    out.exchange = publish.exchange
    if publish.ttl is not None:
        out.ttl = publish.ttl
    if publish.delay is not None:
        out.delay = publish.delay
    if publish.ref is not None:
        out.ref = publish.ref
    return frame.SerializeToString()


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
        return m.Delivery(delivery.queue, delivery.first, _read_batch(delivery.batch), delivery.attempts[:] or None)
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
    if not (0 <= publish.ttl <= m.LONGEST_WAIT and 0 <= publish.delay <= m.LONGEST_WAIT):
        raise Refused("bad_frame", f"`ttl` and `delay` are seconds from 0 to {m.LONGEST_WAIT}.")
    ttl = publish.ttl if publish.HasField("ttl") else None
    refs: list[m.Ref] | None = [None] * count if ref is None else None
    return m.Publish(_read_batch(batch), publish.exchange, ttl, publish.delay or None, ref, refs)


def _read_ack(ack: pb.Ack, ref: int | None, limits: Limits) -> m.Ack:
    if len(ack.spans) // 2 > limits.max_batch:
        raise too_large("The number of spans in the ack", len(ack.spans) // 2, "max_batch", limits.max_batch)
    edges = ack.spans[:]
    spans = list(zip(edges[::2], edges[1::2]))
    if len(edges) % 2 or any(start >= end for start, end in spans):
        raise Refused("bad_frame", "`spans` holds pairs of ids, each with the smaller first.")
    return m.Ack(ack.queue, spans, ref)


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
