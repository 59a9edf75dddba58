"""Deliveries to frames."""

import struct
from collections.abc import Iterable
from functools import lru_cache
from itertools import count, repeat

from hanmq.protocol.amqp.errors import Reply
from hanmq.protocol.amqp.frames import METHOD, content_frames
from hanmq.protocol.amqp.methods import DELIVER, GET_OK, RETURN
from hanmq.protocol.amqp.properties import properties_of
from hanmq.protocol.amqp.tables import short
from hanmq.protocol.batch import NO_EXTRAS, Batch
from hanmq.protocol.messages import Delivery
from hanmq.protocol.terms import amqp_name


def _exchanges_of(batch: Batch) -> Iterable[str]:
    return (batch.extras or NO_EXTRAS).exchanges or repeat("")


def _redelivered(delivery: Delivery) -> Iterable[bool]:
    again = delivery.sent_before or repeat(False)
    return [flag or attempt > 1 for flag, attempt in zip(again, delivery.attempts)] if delivery.attempts else again


def deliver_frames(channel: int, consumer_tag: str, first_tag: int, delivery: Delivery, frame_max: int) -> bytes:
    batch, start = delivery.batch, DELIVER.code + short(consumer_tag)
    pack, fixed = _packer(len(start)).pack, len(start) + 8
    routes = map(_route, _exchanges_of(batch), batch.keys)
    contents = map(content_frames, repeat(channel), properties_of(batch), batch.bodies, repeat(frame_max))
    parts: list[bytes] = []
    for tag, again, route, content in zip(count(first_tag), _redelivered(delivery), routes, contents):
        parts += pack(METHOD, channel, fixed + len(route), start, tag, again), route, content
    return b"".join(parts)


def get_ok_frames(channel: int, tag: int, delivery: Delivery, left: int, frame_max: int) -> bytes:
    batch = delivery.batch
    again, exchange = next(zip(_redelivered(delivery), _exchanges_of(batch)))
    method = GET_OK.frame(channel, tag, again, amqp_name(exchange), batch.keys[0], left)
    return method + content_frames(channel, properties_of(batch)[0], batch.bodies[0], frame_max)


def return_frames(channel: int, exchange: str, message: Batch, frame_max: int) -> bytes:
    method = RETURN.frame(channel, Reply.NO_ROUTE, Reply.NO_ROUTE.name, amqp_name(exchange), message.keys[0])
    return method + content_frames(channel, properties_of(message)[0], message.bodies[0], frame_max)


@lru_cache(256)
def _packer(length: int) -> struct.Struct:
    return struct.Struct(f"!BHI{length}sQ?")


@lru_cache(4096)
def _route(exchange: str, key: str) -> bytes:
    """The end of the method's frame."""
    return short(amqp_name(exchange)) + short(key) + b"\xce"
