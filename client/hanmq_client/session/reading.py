"""What a caller asks of a stream, checked in its own call, and what comes back."""

import base64
from collections.abc import Callable, Iterable
from datetime import datetime
from numbers import Integral
from typing import Any, TypedDict

import msgspec

from hanmq.protocol.batch import Extras
from hanmq.protocol.errors import Refused
from hanmq_client.session.message import Message, Parcel

Patterns = str | Iterable[str] | None
OnGap = Callable[["Gap"], object]


class Gap(Refused):
    """What `on_gap` is given: a listener has missed messages, and goes on behind `position`."""

    def __init__(self, reason: str, queue: str, subscription: str, position: int) -> None:
        super().__init__("gap", reason)
        self.queue, self.subscription, self.position = queue, subscription, position


class Reading(TypedDict, total=False):
    keys: Patterns
    after: int | None
    since: datetime | str | None
    last: int | None
    source: str | None


def reading_fields(reading: Reading) -> dict[str, Any]:
    if unknown := reading.keys() - Reading.__annotations__.keys():
        raise TypeError(f"`register` has no option {min(unknown)!r}.")
    fields: dict[str, Any] = {name: value for name, value in reading.items() if value is not None}
    if isinstance(since := fields.get("since"), datetime):
        if since.utcoffset() is None:
            raise ValueError("`since` needs a time zone, as in `datetime.now(UTC)` or `when.astimezone()`.")
        fields["since"] = since.isoformat()
    if "keys" in fields:
        fields["keys"] = listed(fields["keys"])
    for name in fields.keys() & {"after", "last"}:
        if not isinstance(fields[name], Integral):
            raise TypeError(f"`{name}` is a whole number, not {type(fields[name]).__name__}.")
    return fields


def listed(keys: Patterns) -> list[str] | None:
    return None if keys is None else [keys] if isinstance(keys, str) else list(keys)


class _Envelope(msgspec.Struct, gc=False):
    content: msgspec.Raw
    extend: str
    queue: str
    id: int
    date: msgspec.Raw
    headers: msgspec.Raw = msgspec.Raw(b"")
    encoding: str = ""
    user: str = ""
    dedup_id: str = ""
    group: str = ""


_decode_envelopes = msgspec.json.Decoder(list[_Envelope]).decode


def messages_in(envelopes: bytes, decode: Callable[[bytes], Any]) -> list[Message]:
    """The answer to `history`."""
    messages = []
    for one in _decode_envelopes(envelopes):
        extras = Extras(users=[one.user], dedup_ids=[one.dedup_id], groups=[one.group])
        content, parcel = decode(bytes(one.content)), Parcel(decode, one.queue, extras)
        content = base64.b64decode(content) if one.encoding else content
        messages.append(
            Message(content, one.extend, one.queue, one.id, 1, bytes(one.date), bytes(one.headers), parcel, None)
        )
    return messages
