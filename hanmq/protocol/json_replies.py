"""Replies and deliveries to JSON text."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from operator import call
from typing import Any

import msgspec
from msgspec import Raw

from hanmq.protocol import messages as m
from hanmq.protocol.batch import BYTES, JSON, NO_EXTRAS, TEXT, Batch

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
    subscription: str = ""
    user: str = ""
    dedup_id: str = ""
    group: str = ""
    reply_to: str = ""
    due: Raw | None = None


class _Ok(msgspec.Struct, tag_field="type", tag=m.OK, omit_defaults=True, gc=False):
    ref: m.Ref = None
    content: Any = msgspec.UNSET
    count: int = 1
    subscription: str = ""
    encoding: str | None = None


class _Error(msgspec.Struct, tag_field="type", tag=m.ERROR, omit_defaults=True, kw_only=True, gc=False):
    ref: m.Ref = None
    extend: str
    content: str
    queue: str | None = None
    subscription: str = ""
    position: int | None = None


def contents(batch: Batch) -> list[object]:
    """Each message's content, ready for `encode`."""
    return [*map(call, map(_CONTENT.__getitem__, batch.kinds), batch.bodies)]


def envelopes(delivery: m.Delivery, dues: list[Raw | None] | None = None) -> list[object]:
    """Each message's envelope, ready for `encode`."""
    batch, further = delivery.batch, list[Iterable[Any]]()
    if batch.extras or dues:
        extras = batch.extras or NO_EXTRAS
        further = [column or repeat("") for column in (extras.users, extras.dedup_ids, extras.groups, extras.reply_tos)]
        further.append(dues or repeat(None))
    dates: Iterable[Raw] = map(Raw, batch.all_dates()) if batch.dates else repeat(Raw(batch.stamp))
    headers = [Raw(source) if source else None for source in batch.headers] if batch.headers else repeat(None)
    return list(
        map(
            _Delivery,
            contents(batch),
            batch.keys,
            dates,
            repeat(delivery.queue),
            delivery.all_ids(),
            delivery.attempts or repeat(1),
            map(_ENCODING.__getitem__, batch.kinds),
            headers,
            repeat(delivery.subscription),
            *further,
        )
    )


def answers(reply: m.Reply, runs: bool) -> Sequence[object]:
    """The envelopes that answer a request. A publish with no ref is answered only if it failed."""
    if isinstance(reply, m.Ok):
        return [_Ok(reply.ref, reply.content, 1, reply.subscription)]
    if isinstance(reply, m.Replies):
        encodings = map(_ENCODING.__getitem__, reply.batch.kinds)
        return [*map(_Ok, reply.refs, contents(reply.batch), repeat(1), repeat(""), encodings)]
    if isinstance(reply, m.Failure):
        return [_error(reply)]
    refs, routed = reply.refs or [], reply.routed
    if runs and not (reply.refusals or reply.duplicates) and routed.count(routed[0]) == len(routed) and _count_up(refs):
        return [_Ok(refs[0], _routed(routed[0]), len(refs))]
    answers: list[_Ok | _Error] = [*map(_Ok, refs, map(_routed, routed))]
    for index in reply.duplicates or ():
        answers[index] = _Ok(refs[index], {"routed": routed[index], "duplicate": True})
    for index, error in reply.refusals.items():
        answers[index] = _error(m.Failure(error, refs[index]))
    return [one for one in answers if one.ref is not None or type(one) is _Error] if None in refs else answers


def _count_up(refs: list[m.Ref]) -> bool:
    return isinstance(refs[0], int) and refs == [*range(refs[0], refs[0] + len(refs))]


@lru_cache(64)
def _routed(count: int) -> Raw:
    return Raw(encode({"routed": count}))


def _error(failure: m.Failure) -> _Error:
    return _Error(
        ref=failure.ref,
        extend=failure.error.code,
        content=failure.error.reason,
        queue=failure.queue,
        subscription=failure.subscription,
        position=failure.position,
    )
