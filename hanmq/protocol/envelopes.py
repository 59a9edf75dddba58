"""A JSON text frame to envelopes, or to errors that name what is wrong with them.

Fields of any size stay unparsed here. Building one could take thirty times its length in memory.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw

from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused, suggestion
from hanmq.protocol.limits import Limits, too_deep, too_large

_Seconds = Annotated[float, Meta(ge=0, le=m.LONGEST_WAIT)]
_Text = Annotated[str, Meta(min_length=1)]
_ABSENT = Raw(b"")
# Taking a faulty array apart costs an object per element, so only so many are tried.
_MOST_COMMAS = 2_000_000
_HALF_A_CHARACTER = re.compile(rb"(?i)\\ud[89ab]..(?!\\ud[c-f])")


class Envelope(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, kw_only=True, gc=False):
    ref: m.Ref = None
    date: Raw = _ABSENT


class Publish(Envelope, tag=m.PUBLISH):
    extend: str
    content: Raw
    headers: Raw = _ABSENT
    exchange: str | None = None
    ttl: _Seconds | None = None
    delay: _Seconds | None = None
    encoding: Literal["base64"] | None = None
    at: str | None = None
    dedup_id: _Text | None = None
    group: _Text | None = None
    request: bool = False


class Unsubscribe(Envelope, tag=m.UNSUBSCRIBE):
    extend: Raw
    content: Literal[""] | None = None
    subscription: Annotated[str, Meta(max_length=m.LONGEST_LABEL)] | None = None


class Subscribe(Unsubscribe, tag=m.SUBSCRIBE):
    ack: bool | None = None
    prefetch: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    batch: bool | None = None
    runs: bool | None = None
    bindings: Raw = _ABSENT
    create: bool = True
    watch: bool = False
    keys: Raw = _ABSENT
    after: Raw = _ABSENT
    since: Raw = _ABSENT
    last: Raw = _ABSENT
    source: str | None = None
    resume: bool = False
    progress: bool = False
    answered: Annotated[int, Meta(ge=0, le=2**53)] = 0


class ScalaSubscribe(Subscribe):
    """One that was written with `typ`."""


class Ack(Envelope, tag=m.ACK):
    extend: str
    content: Raw


class Nack(Ack, tag=m.NACK):
    requeue: bool = True
    delay: _Seconds | None = None
    error: str | None = None
    failed: bool = True


class Reply(Envelope, tag=m.REPLY):
    extend: str
    content: Raw = _ABSENT
    encoding: Literal["base64"] | None = None
    error: str | None = None


class Command(Envelope, tag=m.COMMAND):
    extend: str
    content: Raw = _ABSENT


_Any = Subscribe | Publish | Ack | Nack | Unsubscribe | Command | Reply
_FIELDS = sorted({"type", *(field for kind in _Any.__args__ for field in kind.__struct_fields__)})
_AnyFields = msgspec.defstruct(
    "_AnyFields", [(name, Raw, _ABSENT) for name in (*_FIELDS, "typ")], forbid_unknown_fields=True, omit_defaults=True
)
_OnlyRef = msgspec.defstruct("_OnlyRef", [("ref", Raw, Raw(b"null"))])

_decode_frame = msgspec.json.Decoder(_Any | list[_Any]).decode
_decode_envelope = msgspec.json.Decoder(_Any).decode


def decode_frame(frame: bytes, limits: Limits) -> Iterable[Envelope | m.Failure]:
    try:
        try:
            decoded = _decode_frame(frame)
        except msgspec.ValidationError as problem:
            return _take_apart(frame, problem, limits)
    except RecursionError:
        return [m.Failure(too_deep(limits))]
    except msgspec.DecodeError as error:
        if _HALF_A_CHARACTER.search(frame):
            return [_bad("A string holds half of a surrogate pair, so it is not Unicode.")]
        return [_bad(f"The frame is not a JSON envelope or an array of them: {error}.")]
    if type(decoded) is not list:
        return [decoded]
    return decoded if len(decoded) <= limits.max_batch else [_too_many(len(decoded), limits)]


def _bad(reason: str, ref: m.Ref = None) -> m.Failure:
    return m.Failure(Refused("bad_frame", reason), ref)


def _too_many(count: int, limits: Limits) -> m.Failure:
    return m.Failure(too_large("The number of envelopes in the frame", count, "max_batch", limits.max_batch))


def _take_apart(frame: bytes, problem: Exception, limits: Limits) -> Iterable[Envelope | m.Failure]:
    """Judge each envelope of a frame that did not decode whole."""
    if frame.lstrip()[:1] != b"[":
        return [_judge(msgspec.json.decode(frame, type=Raw))]
    if frame.count(b",") > _MOST_COMMAS:
        raise problem
    parts = msgspec.json.decode(frame, type=list[Raw])
    return map(_judge, parts) if len(parts) <= limits.max_batch else [_too_many(len(parts), limits)]


def _judge(source: Raw) -> Envelope | m.Failure:
    try:
        fields: Any = msgspec.json.decode(source, type=_AnyFields)
        if not fields.typ or fields.type:
            envelope: Envelope = _decode_envelope(source)
            return envelope
        fields.type, fields.typ = fields.typ, _ABSENT
        envelope = _decode_envelope(msgspec.json.encode(fields))
        return ScalaSubscribe(**msgspec.structs.asdict(envelope)) if type(envelope) is Subscribe else envelope
    except msgspec.ValidationError as error:
        with suppress(msgspec.ValidationError):
            only: Any = msgspec.json.decode(source, type=_OnlyRef)
            return _bad(_explain(str(error)[:300]), msgspec.json.decode(only.ref, type=m.Ref))
        return _bad(_explain(str(error)[:300]))


@lru_cache(256)
def _explain(error: str) -> str:
    if (unknown := re.search("unknown field `(.*)`", error, re.DOTALL)) and unknown[1] not in _FIELDS:
        return f"Unknown field `{unknown[1]}`{suggestion(unknown[1], _FIELDS) or '.'}"
    if "`$.type`" in error or "`type`" in error:
        return (
            "`type` must be 0 (subscribe), 1 (publish), 2 (ack), 3 (nack), 6 (unsubscribe), 7 (command) or 8 (reply)."
        )
    if named := re.search(r"at `\$(?:\[\d+\])?\.(dedup_id|group)`", error):
        return f"`{named[1]}` is text, in quotes, of 1 to 255 bytes."
    if re.search(r"at `\$(?:\[\d+\])?\.at`", error):
        return "`at` is a time in ISO 8601 with its offset from UTC, such as 2027-01-02T10:00:00Z."
    return f"An envelope is a JSON object: {error}." if error.startswith("Expected `object`") else f"{error}."
