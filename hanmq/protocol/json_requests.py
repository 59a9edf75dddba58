"""JSON text frames to requests. Publishes and acks that arrive together become one request."""

import base64
import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw

from hanmq.protocol import messages as m
from hanmq.protocol.batch import BYTES, JSON, TEXT, Batch, spans_of
from hanmq.protocol.bindings import parse_bindings
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import Limits, too_deep, too_large

_Seconds = Annotated[float, Meta(ge=0, le=m.LONGEST_WAIT)]
_ABSENT = Raw(b"")
# Taking a faulty array apart costs an object per element, so only so many are tried.
_MOST_COMMAS = 2_000_000
_HALF_A_CHARACTER = re.compile(rb"(?i)\\ud[89ab]..(?!\\ud[c-f])")


class _Envelope(msgspec.Struct, tag_field="type", forbid_unknown_fields=True, kw_only=True, gc=False):
    ref: m.Ref = None
    date: Raw = _ABSENT


class _Subscribe(_Envelope, tag=m.SUBSCRIBE):
    extend: str | list[str]
    content: Literal[""] | None = None
    ack: bool | None = None
    prefetch: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    batch: bool | None = None
    bindings: Any = None
    create: bool = True


class _Publish(_Envelope, tag=m.PUBLISH):
    extend: str
    content: Raw
    headers: Raw = _ABSENT
    exchange: str | None = None
    ttl: _Seconds | None = None
    delay: _Seconds | None = None
    encoding: Literal["base64"] | None = None


class _Ack(_Envelope, tag=m.ACK):
    extend: str
    content: int | list[int]


class _Nack(_Ack, tag=m.NACK):
    requeue: bool = True
    delay: _Seconds | None = None
    error: str | None = None


class _Unsubscribe(_Envelope, tag=m.UNSUBSCRIBE):
    extend: str | list[str]
    content: Literal[""] | None = None


class _Command(_Envelope, tag=m.COMMAND):
    extend: str
    content: dict[str, Any] | None = None


_Any = _Subscribe | _Publish | _Ack | _Nack | _Unsubscribe | _Command
_decode_frame = msgspec.json.Decoder(_Any | list[_Any]).decode
_decode_envelope = msgspec.json.Decoder(_Any).decode
_decode_string = msgspec.json.Decoder(str).decode
_FIELDS = sorted({"type", *(field for kind in _Any.__args__ for field in kind.__struct_fields__)})


def decode_requests(frames: Iterable[bytes], limits: Limits) -> Iterator[m.Request]:
    envelopes: list[Any] = []
    for frame in frames:
        try:
            decoded = _decode_frame(frame)
        except (msgspec.DecodeError, RecursionError) as error:
            decoded = _take_apart(frame, error, limits)
        if type(decoded) is not list:
            envelopes.append(decoded)
        elif len(decoded) <= limits.max_batch:
            envelopes += decoded
        else:
            envelopes.append(m.Failure(_too_many(len(decoded), limits)))
    for kind, run in groupby(envelopes, type):
        if kind is _Publish:
            yield from _publishes(run)
        elif kind is _Ack:
            yield from _acks(run)
        else:
            yield from map(_request, run)


def _too_many(count: int, limits: Limits) -> Refused:
    return too_large("The number of envelopes in the frame", count, "max_batch", limits.max_batch)


def _take_apart(frame: bytes, problem: Exception, limits: Limits) -> Any:
    """Judge each envelope of a frame that did not decode whole."""
    try:
        if frame.lstrip()[:1] != b"[":
            return _judge(frame)
        if frame.count(b",") > _MOST_COMMAS:
            raise problem
        parts = msgspec.json.decode(frame, type=list[Raw])
        if len(parts) > limits.max_batch:
            return m.Failure(_too_many(len(parts), limits))
        return [_judge(bytes(part)) for part in parts]
    except RecursionError:
        return m.Failure(too_deep(limits))
    except msgspec.DecodeError as error:
        if _HALF_A_CHARACTER.search(frame):
            return m.Failure(Refused("bad_frame", "A string holds half of a surrogate pair, so it is not Unicode."))
        return m.Failure(Refused("bad_frame", f"The frame is not a JSON envelope or an array of them: {error}."))


def _judge(source: bytes) -> _Envelope | m.Request:
    try:
        fields = msgspec.json.decode(source, type=dict[str, Raw])
    except msgspec.ValidationError as error:
        return m.Failure(Refused("bad_frame", f"An envelope is a JSON object: {error}."))
    scala = "typ" in fields and "type" not in fields
    if scala:
        fields["type"] = fields.pop("typ")
        source = msgspec.json.encode(fields)
    try:
        envelope: _Envelope = _decode_envelope(source)
    except msgspec.ValidationError as error:
        return m.Failure(Refused("bad_frame", _explain(error, fields)), _ref_of(fields))
    return _request(envelope, bare=True) if scala and type(envelope) is _Subscribe else envelope


def _explain(error: msgspec.ValidationError, fields: dict[str, Raw]) -> str:
    for name in fields:
        if name not in _FIELDS:
            guess = difflib.get_close_matches(name[:40], _FIELDS, n=1)
            return f"Unknown field `{name}`" + (f"; did you mean `{guess[0]}`?" if guess else ".")
    if "`$.type`" in str(error) or "`type`" in str(error):
        return "`type` must be 0 (subscribe), 1 (publish), 2 (ack), 3 (nack), 6 (unsubscribe) or 7 (command)."
    return f"{error}."


def _ref_of(fields: dict[str, Raw]) -> m.Ref:
    with suppress(msgspec.DecodeError):
        ref: m.Ref = msgspec.json.decode(fields.get("ref", _ABSENT), type=m.Ref)
        return ref
    return None


def _request(envelope: Any, *, bare: bool = False) -> m.Request:
    match envelope:
        case _Subscribe(ack=ack, prefetch=prefetch, batch=batch, create=create, ref=ref):
            try:
                bindings = None if envelope.bindings is None else parse_bindings(envelope.bindings)
            except Refused as error:
                return m.Failure(error, ref)
            return m.Subscribe(_names(envelope.extend), ack, prefetch, batch, bindings, create, bare, ref)
        case _Unsubscribe():
            return m.Unsubscribe(_names(envelope.extend), envelope.ref)
        case _Nack(extend=queue, requeue=requeue, delay=delay, ref=ref):
            return m.Nack(queue, spans_of(_ids(envelope)), requeue, delay, envelope.error or "", ref)
        case _Command():
            return m.Command(envelope.extend, envelope.content or {}, envelope.ref)
    judged: m.Request = envelope
    return judged


def _names(extend: str | list[str]) -> list[str]:
    if isinstance(extend, list):
        return extend
    # Scala clients write the list as JSON inside the string.
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(extend, type=list[str])
    return [extend]


def _ids(ack: _Ack) -> list[int]:
    return ack.content if isinstance(ack.content, list) else [ack.content]


def _acks(acks: Iterable[_Ack]) -> Iterator[m.Request]:
    for (queue, ref), run in groupby(acks, lambda ack: (ack.extend, ack.ref)):
        if ref is None:
            yield m.Ack(queue, spans_of([id_ for ack in run for id_ in _ids(ack)]))
        else:
            yield from (m.Ack(queue, spans_of(_ids(ack)), ref) for ack in run)


def _publishes(envelopes: Iterable[_Publish]) -> Iterator[m.Request]:
    for (exchange, ttl, delay), run in groupby(envelopes, lambda p: (p.exchange, p.ttl, p.delay)):
        accepted, bodies, kinds = [], [], bytearray()
        for envelope in run:
            body = bytes(envelope.content)
            if envelope.encoding:
                try:
                    body, kind = base64.b64decode(_decode_string(body), validate=True), BYTES
                except (ValueError, msgspec.DecodeError):
                    reason = 'With "encoding":"base64", `content` must be a base64 string.'
                    yield m.Failure(Refused("bad_frame", reason), envelope.ref)
                    continue
            elif body[0] == 34:  # a quotation mark
                body, kind = _decode_string(body).encode(), TEXT
            else:
                kind = JSON
            accepted.append(envelope)
            bodies.append(body)
            kinds.append(kind)
        if accepted:
            dates = _optional_column([p.date for p in accepted])
            headers = _optional_column([p.headers for p in accepted])
            batch = Batch([p.extend for p in accepted], bodies, bytes(kinds), dates, headers)
            yield m.Publish(batch, exchange or "", ttl, delay, refs=[p.ref for p in accepted])


def _optional_column(values: list[Raw]) -> list[bytes] | None:
    if not any(values):
        return None
    return [b"" if value == b"null" else value for value in map(bytes, values)]
