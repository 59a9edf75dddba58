"""A message's properties. They are stored as they came, and only what the broker acts on is read out."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import repeat
from typing import Any

import msgspec
from msgspec import Struct

from hanmq.protocol.amqp.errors import Fault, Reply, unmet
from hanmq.protocol.amqp.frames import LARGEST_FRAME
from hanmq.protocol.amqp.tables import DEEPEST, Timestamp, join_table, read_table, short, split_table, write_table
from hanmq.protocol.batch import NO_EXTRAS, Batch
from hanmq.protocol.content import CONTENT_TYPES, decode_json, kind_of
from hanmq.protocol.limits import depth_of
from hanmq.protocol.terms import seconds_to_live

DIRECT_REPLY = "amq.rabbitmq.reply-to"
MOST_COPIES = 256
LARGEST_TABLE = LARGEST_FRAME - 4096

# Each one's flag, and the size of its length; or, if negative, its own fixed size.
_LAYOUT = [
    (name, 1 << 15 - index, width)
    for index, (name, width) in enumerate(
        {
            "content_type": 1, "content_encoding": 1, "headers": 4, "delivery_mode": -1, "priority": -1,
            "correlation_id": 1, "reply_to": 1, "expiration": 1, "message_id": 1, "timestamp": -8, "type": 1,
            "user_id": 1, "app_id": 1, "cluster_id": 1,
        }.items()
    )
]  # fmt: skip
_REMEMBERED_SIZE = 512


class Facts(Struct, frozen=True, gc=False):
    properties: bytes
    """Without `BCC`."""
    kind: int
    """What `content-type` claims."""
    headers: bytes
    """As JSON."""
    ttl: float
    delay: float
    """From `x-delay`, which counts only at an exchange that delays."""
    copies: tuple[str, ...]
    """The keys in `CC` and `BCC`."""
    user: bytes | None
    wants_direct_reply: bool
    unusual: bool
    """Whether any of the last three is set."""


def split_properties(properties: bytes) -> dict[str, bytes]:
    flags, at, fields = int.from_bytes(properties[:2]), 2, {}
    for name, width in _present(flags):
        start = at + width if width > 0 else at
        at = start + (int.from_bytes(properties[at:start]) if width > 0 else -width)
        fields[name] = properties[start:at]
    if at != len(properties) or flags & 3:
        raise Fault(Reply.FRAME_ERROR, "A message's properties do not match their flags.")
    return fields


@lru_cache(256)
def _present(flags: int) -> list[tuple[str, int]]:
    return [(name, width) for name, flag, width in _LAYOUT if flags & flag]


def join_properties(fields: dict[str, bytes]) -> bytes:
    flags, parts = 0, []
    for name, flag, width in _LAYOUT:
        if name in fields:
            flags |= flag
            parts += [len(fields[name]).to_bytes(width) if width > 0 else b"", fields[name]]
    return flags.to_bytes(2) + b"".join(parts)


def facts_in(properties: bytes, depth: int) -> Facts:
    return (_remembered_facts if len(properties) <= _REMEMBERED_SIZE else _facts)(properties, depth)


def _facts(properties: bytes, depth: int) -> Facts:
    fields = split_properties(properties)
    headers = read_table(fields["headers"], depth) if "headers" in fields else {}
    copies = (*keys_in(headers, "CC"), *keys_in(headers, "BCC")) if "CC" in headers or "BCC" in headers else ()
    if "BCC" in headers:
        del headers["BCC"], (entries := split_table(fields["headers"]))[b"BCC"]
        properties = join_properties(fields | {"headers": join_table(entries)})
    expiration = fields.get("expiration")
    if expiration is not None and not expiration.isdigit():
        raise unmet(f"invalid expiration {expiration.decode(errors='replace')!r}: give milliseconds, in digits.")
    direct = fields.get("reply_to") == DIRECT_REPLY.encode()
    return Facts(
        properties,
        kind_of(fields.get("content_type", b"")),
        as_json(headers),
        math.inf if expiration is None else seconds_to_live(int(expiration)),
        _delay_of(headers["x-delay"]) if "x-delay" in headers else 0,
        copies,
        fields.get("user_id"),
        direct,
        direct or bool(copies) or "user_id" in fields,
    )


_remembered_facts = lru_cache(256)(_facts)


def keys_in(headers: dict[str, Any], name: str) -> list[str]:
    if not isinstance(keys := headers.get(name, []), list):
        raise unmet(f"invalid message: the header {name} must be an array of routing keys.")
    return [key for key in keys if isinstance(key, str)]


def _delay_of(milliseconds: object) -> float:
    if isinstance(milliseconds, str) and milliseconds.isdecimal() and len(milliseconds) < 20:
        milliseconds = int(milliseconds)
    return seconds_to_live(milliseconds) if isinstance(milliseconds, int | float) and milliseconds > 0 else 0


def _plain(value: object) -> int:
    assert isinstance(value, Timestamp)
    return int(value)


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def as_json(headers: dict[str, Any]) -> bytes:
    """Bytes become base64, a decimal a string, a timestamp its seconds, and a number that is not finite null."""
    return _encode(headers) if headers else b""


def properties_of(batch: Batch) -> list[bytes]:
    """For every message. One that did not come over AMQP gets them from its kind, headers and the like."""
    extras = batch.extras or NO_EXTRAS
    if extras.properties and all(extras.properties):
        return extras.properties
    texts = [column or repeat("") for column in (extras.dedup_ids, extras.users, extras.reply_tos)]
    columns: Iterator[Any] = zip(batch.kinds, batch.all_headers(), *texts)
    made: dict[object, bytes] = {}
    return [
        own or made.get(facts) or made.setdefault(facts, _made(*facts))
        for own, facts in zip(extras.properties or repeat(b""), columns)
    ]


def _made(kind: int, headers: bytes, dedup_id: str, user: str, reply_to: str) -> bytes:
    texts = {"message_id": dedup_id, "user_id": user, "reply_to": reply_to and f"{DIRECT_REPLY}.{reply_to}"}
    fields = {name: short(text)[1:] for name, text in texts.items() if text}
    if headers:
        table = write_table(decode_json(headers)) if depth_of(headers) < DEEPEST else None
        # No client would take a larger frame, and the message would come to each in turn.
        fields["headers"] = (
            table if table is not None and len(table) < LARGEST_TABLE else write_table({"x-json": headers.decode()})
        )
    return join_properties(
        fields | {"content_type": CONTENT_TYPES[kind].partition(";")[0].encode(), "delivery_mode": b"\2"}
    )
