"""Replies and deliveries to WebSocket frames. What many listeners get is encoded and framed once."""

from collections import OrderedDict
from typing import Literal

from hanmq.protocol import binary, json_replies
from hanmq.protocol.messages import Confirm, Delivery, Replies, Reply
from hanmq.protocol.websocket import BINARY, TEXT, framed

Style = Literal["binary", "binary runs", "array", "single", "bare"]

_CACHE_BYTES = 16 * 2**20
_CACHE_ENTRIES = 1024


def frame_reply(reply: Reply, arrays: bool, runs: bool) -> list[bytes]:
    if isinstance(reply, Confirm) and reply.ref is not None:
        return framed(BINARY, [binary.encode_confirm(reply.ref, reply)])
    if isinstance(reply, Replies) and reply.binary:
        return framed(BINARY, [binary.encode_replies(reply.batch, reply.refs)])
    answers = json_replies.answers(reply, runs)
    return framed(TEXT, map(json_replies.encode, [answers] if arrays and len(answers) > 1 else answers))


def frame_delivery(delivery: Delivery, style: Style) -> list[bytes]:
    if style == "binary":
        return framed(BINARY, [binary.encode_delivery(delivery)])
    if style == "binary runs":
        return framed(BINARY, map(binary.encode_delivery, delivery.runs()))
    if style == "array":
        return framed(TEXT, [json_replies.encode(json_replies.envelopes(delivery))])
    values = json_replies.contents(delivery.batch) if style == "bare" else json_replies.envelopes(delivery)
    return framed(TEXT, map(json_replies.encode, values))


class SharedFrames:
    """The frames of recent deliveries. An id is never used twice, so they never go stale."""

    def __init__(self) -> None:
        self._frames: OrderedDict[tuple[object, ...], list[bytes]] = OrderedDict()
        self._size = 0

    def clear(self) -> None:
        self._frames.clear()
        self._size = 0

    def frame(self, delivery: Delivery, style: Style) -> list[bytes]:
        key: tuple[object, ...]
        key = (delivery.queue, delivery.subscription, delivery.first, len(delivery.batch.keys), style)
        if delivery.ids:
            key += tuple(delivery.ids)
        frames = self._frames.get(key)
        if frames is None:
            while self._size > _CACHE_BYTES or len(self._frames) > _CACHE_ENTRIES:
                self._size -= sum(map(len, self._frames.popitem(last=False)[1]))
            self._frames[key] = frames = frame_delivery(delivery, style)
            self._size += sum(map(len, frames))
        return frames
