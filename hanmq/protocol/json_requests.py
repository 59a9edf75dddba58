"""JSON envelopes to requests. Publishes and acks that arrive together become one request."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from math import inf
from operator import attrgetter
from typing import Any

import msgspec
from msgspec import Raw

from hanmq.protocol import envelopes as e
from hanmq.protocol import messages as m
from hanmq.protocol.batch import BYTES, JSON, TEXT, Batch, Extras, spans_of
from hanmq.protocol.bindings import parse_bindings
from hanmq.protocol.errors import Refused, quotable
from hanmq.protocol.limits import Limits, too_large
from hanmq.protocol.reading import parse_keys, parse_start

_ENVELOPES_AT_ONCE = 2048

_QUOTE, _BACKSLASH = b'"\\'
_decode_string = msgspec.json.Decoder(str).decode
_IDS = msgspec.json.Decoder(int | list[int])
_NAMES = msgspec.json.Decoder(str | list[str])
_ARGUMENTS = msgspec.json.Decoder(dict[str, Any] | None)
_ANYTHING = msgspec.json.Decoder()


def decode_requests(frames: Iterable[bytes], limits: Limits) -> Iterator[m.Request]:
    """Lazily, and a bounded number of envelopes at a time."""
    reader = _Reader(limits)
    envelopes = chain.from_iterable(e.decode_frame(frame, limits) for frame in frames)
    run: Any
    while some := list(islice(envelopes, _ENVELOPES_AT_ONCE)):
        for kind, run in groupby(some, type):
            if kind is e.Publish:
                yield from _publishes(run)
            elif kind is e.Ack:
                yield from reader.acks(run)
            else:
                yield from map(reader.request, run)


class _Reader:
    """Builds the requests that are not publishes, from no more than `max_arguments` in all."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._read_so_far = limits, 0

    def acks(self, acks: Iterable[e.Ack]) -> Iterator[m.Request]:
        for queue, run in groupby(acks, lambda ack: ack.extend):
            ids: list[int] = []
            for ack in run:
                try:
                    ids += self._ids(ack)
                except Refused as error:
                    yield m.Failure(error, ack.ref)
                    continue
                if ack.ref is not None:
                    yield m.Ack(queue, spans_of(ids), ack.ref)
                    ids = []
            if ids:
                yield m.Ack(queue, spans_of(ids))

    def request(self, envelope: e.Envelope | m.Failure) -> m.Request:
        try:
            return envelope if isinstance(envelope, m.Failure) else self._build(envelope)
        except Refused as error:
            return m.Failure(error, envelope.ref)

    def _build(self, envelope: e.Envelope) -> m.Request:
        ref = envelope.ref
        match envelope:
            case e.Subscribe():
                return self._subscribe(envelope)
            case e.Unsubscribe():
                return m.Unsubscribe(self._names(envelope), ref, envelope.subscription)
            case e.Nack(extend=queue, requeue=requeue, delay=delay):
                return m.Nack(queue, spans_of(self._ids(envelope)), requeue, delay, quotable(envelope.error or ""), ref)
        assert isinstance(envelope, e.Command)
        return m.Command(envelope.extend, self._read(_ARGUMENTS, envelope.content, "content") or {}, ref)

    def _subscribe(self, given: e.Subscribe) -> m.Subscribe:
        bindings, keys, *start = (
            self._read(_ANYTHING, getattr(given, name), name) for name in ("bindings", "keys", "after", "since", "last")
        )
        return m.Subscribe(
            self._names(given), given.ack, given.prefetch, given.batch,
            None if bindings is None else parse_bindings(bindings), given.create, given.watch,
            isinstance(given, e.ScalaSubscribe), given.ref, given.runs, given.subscription or "",
            parse_keys(keys), parse_start(*start), given.source, given.resume, given.progress,
        )  # fmt: skip

    def _ids(self, ack: e.Ack) -> list[int]:
        ids = self._read(_IDS, ack.content, "content")
        return ids if isinstance(ids, list) else [ids]

    def _names(self, envelope: e.Unsubscribe) -> list[str]:
        names = self._read(_NAMES, envelope.extend, "extend")
        if isinstance(names, list):
            return names
        # Scala clients write the list as JSON inside the string.
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(names, type=list[str])
        return [names]

    def _read(self, decoder: "msgspec.json.Decoder[Any]", source: Raw, field: str) -> Any:
        total, limit = self._read_so_far + len(source), self._limits.max_arguments
        if total > limit:
            raise too_large("The size of a frame's ids, names and arguments", total, "max_arguments", limit)
        self._read_so_far = total
        try:
            return decoder.decode(source) if source else None
        except (msgspec.DecodeError, RecursionError) as error:
            raise Refused("bad_frame", f"`{field}`: {error}.") from None


def _publishes(envelopes: Iterable[e.Publish]) -> Iterator[m.Request]:
    for exchange, run in groupby(envelopes, attrgetter("exchange")):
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
            elif body[0] == _QUOTE:
                body, kind = _decode_string(body).encode() if _BACKSLASH in body else body[1:-1], TEXT
            else:
                kind = JSON
            accepted.append(envelope)
            bodies.append(body)
            kinds.append(kind)
        if accepted:
            dates = _optional_column([p.date for p in accepted])
            headers = _optional_column([p.headers for p in accepted])
            batch = Batch([p.extend for p in accepted], bodies, bytes(kinds), dates, headers, b"", _times(accepted))
            yield m.Publish(batch, exchange or "", refs=[p.ref for p in accepted])


def _times(publishes: list[e.Publish]) -> Extras | None:
    if not [p for p in publishes if p.ttl is not None or p.delay]:
        return None
    ttls, delays = [inf if p.ttl is None else p.ttl for p in publishes], [p.delay or 0 for p in publishes]
    return Extras(ttls if min(ttls) < inf else None, delays if any(delays) else None)


def _optional_column(values: list[Raw]) -> list[bytes] | None:
    if not any(values):
        return None
    return [b"" if value == b"null" else value for value in map(bytes, values)]
