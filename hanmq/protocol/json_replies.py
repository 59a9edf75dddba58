"""Replies and deliveries to JSON text."""

from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import msgspec
from msgspec import Raw

from hanmq.protocol import messages as m
from hanmq.protocol.batch import BYTES, JSON, TEXT
from hanmq.protocol.errors import Refused

encode = msgspec.json.Encoder().encode

# msgspec writes bytes as base64, and `Raw` exactly as it is.
_CONTENT: dict[int, Callable[[bytes], object]] = {BYTES: bytes, TEXT: bytes.decode, JSON: Raw}
_ENCODING = {BYTES: "base64", TEXT: None, JSON: None}


class _Delivery(msgspec.Struct, tag_field="type", tag=m.PUBLISH, omit_defaults=True, gc=False):
    content: Any
    extend: str
    date: Raw
    queue: str
    id: int
    attempt: int
    encoding: str | None = None
    headers: Raw | None = None


class _Ok(msgspec.Struct, tag_field="type", tag=m.OK, omit_defaults=True, kw_only=True, gc=False):
    ref: m.Ref = None
    content: Any


class _Error(msgspec.Struct, tag_field="type", tag=m.ERROR, omit_defaults=True, kw_only=True, gc=False):
    ref: m.Ref = None
    extend: str
    content: str
    queue: str | None = None


def contents(delivery: m.Delivery) -> list[object]:
    """Each message's content, ready for `encode`."""
    return [_CONTENT[kind](body) for kind, body in zip(delivery.batch.kinds, delivery.batch.bodies)]


def envelopes(delivery: m.Delivery) -> list[object]:
    """Each message's envelope, ready for `encode`."""
    batch = delivery.batch
    dates: Iterable[Raw] = map(Raw, batch.all_dates()) if batch.dates else repeat(Raw(batch.stamp))
    headers = [Raw(source) if source else None for source in batch.headers] if batch.headers else repeat(None)
    return list(
        map(
            _Delivery,
            contents(delivery),
            batch.keys,
            dates,
            repeat(delivery.queue),
            delivery.all_ids(),
            delivery.attempts or repeat(1),
            map(_ENCODING.__getitem__, batch.kinds),
            headers,
        )
    )


def answers(reply: m.Reply) -> list[object]:
    """The envelopes that answer a request. A publish with no ref is answered only if it failed."""
    if isinstance(reply, m.Ok):
        return [_Ok(ref=reply.ref, content=reply.content)]
    if isinstance(reply, m.Failure):
        return [_error(reply.error, reply.ref, reply.queue)]
    refusals = reply.refusals
    return [
        _error(refusals[index], ref, None) if index in refusals else _Ok(ref=ref, content={"routed": routed})
        for index, (ref, routed) in enumerate(zip(reply.refs or (), reply.routed))
        if ref is not None or index in refusals
    ]


def _error(error: Refused, ref: m.Ref, queue: str | None) -> _Error:
    return _Error(ref=ref, extend=error.code, content=error.reason, queue=queue)
