"""JSON envelopes to requests. Publishes and acks that arrive together become one request."""

import base64
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import batched, chain, groupby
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
from hanmq.protocol.reading import parse_keys, parse_start, parse_time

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
    for some in batched(envelopes, _ENVELOPES_AT_ONCE):
        for kind, run in groupby(some, type):
            if kind is e.Publish:
                yield from _publishes(run)
            elif kind is e.Reply:
                yield from _answers(run)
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
            case e.Nack(extend=queue, requeue=requeue, delay=delay, failed=failed):
                if not (failed or requeue):
                    raise Refused("bad_frame", '`"failed": false` defers a message, so `requeue` cannot be false.')
                error = quotable(envelope.error or "")
                return m.Nack(queue, spans_of(self._ids(envelope)), requeue, delay, error, ref, failed)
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
            parse_keys(keys), parse_start(*start), given.source, given.resume, given.progress, given.answered,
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

    def _read(self, decoder: msgspec.json.Decoder[Any], source: Raw, field: str) -> Any:
        total, limit = self._read_so_far + len(source), self._limits.max_arguments
        if total > limit:
            raise too_large("The size of a frame's ids, names and arguments", total, "max_arguments", limit)
        self._read_so_far = total
        try:
            return decoder.decode(source) if source else None
        except (msgspec.DecodeError, RecursionError) as error:
            raise Refused("bad_frame", f"`{field}`: {error}.") from None


def _body_of(source: bytes, encoding: str | None) -> tuple[bytes, int]:
    if encoding:
        try:
            return base64.b64decode(_decode_string(source), validate=True), BYTES
        except ValueError, msgspec.DecodeError:
            raise Refused("bad_frame", 'With "encoding":"base64", `content` must be a base64 string.') from None
    if source[0] == _QUOTE:
        return _decode_string(source).encode() if _BACKSLASH in source else source[1:-1], TEXT
    return source, JSON


def _publishes(envelopes: Iterable[e.Publish]) -> Iterator[m.Request]:
    for (exchange, request), run in groupby(envelopes, attrgetter("exchange", "request")):
        accepted, bodies, kinds = [], [], bytearray()
        for envelope in run:
            try:
                if request or envelope.at is not None:
                    _check_together(envelope)
                body, kind = _body_of(bytes(envelope.content), envelope.encoding)
            except Refused as error:
                yield m.Failure(error, envelope.ref)
                continue
            accepted.append(envelope)
            bodies.append(body)
            kinds.append(kind)
        if accepted:
            dates = _optional_column([p.date for p in accepted])
            headers = _optional_column([p.headers for p in accepted])
            batch = Batch([p.extend for p in accepted], bodies, bytes(kinds), dates, headers, b"", _extras(accepted))
            yield m.Publish(batch, exchange or "", refs=[p.ref for p in accepted], request=request)


def _answers(envelopes: Iterable[e.Reply]) -> Iterator[m.Request]:
    for (ref, error), run in groupby(envelopes, attrgetter("ref", "error")):
        addresses, bodies, kinds = [], [], bytearray()
        for reply in run:
            try:
                if bool(reply.content) == (error is not None):
                    raise Refused("bad_frame", "A reply has either `content` or `error`.")
                body, kind = _body_of(bytes(reply.content), reply.encoding) if reply.content else (b"", BYTES)
            except Refused as fault:
                yield m.Failure(fault, ref)
                continue
            addresses.append(reply.extend)
            bodies.append(body)
            kinds.append(kind)
        if addresses:
            yield m.Answers(Batch(addresses, bodies, bytes(kinds)), error and quotable(error), ref)


def _check_together(publish: e.Publish) -> None:
    if publish.request and (publish.delay is not None or publish.at is not None or publish.dedup_id):
        raise Refused("bad_frame", m.NOT_FOR_REQUESTS)
    if publish.request and publish.ref is None:
        raise Refused("bad_frame", "A request needs a `ref`, which its reply answers.")
    if publish.at is not None and publish.delay is not None:
        raise Refused("bad_frame", "Give either `at` or `delay`.")
    if publish.at is not None:
        parse_time("at", publish.at)


def _extras(publishes: list[e.Publish]) -> Extras | None:
    if not [p for p in publishes if p.ttl is not None or p.delay or p.at or p.dedup_id or p.group]:
        return None
    ttls = [inf if p.ttl is None else p.ttl for p in publishes]
    delays, ats = [p.delay or 0 for p in publishes], [parse_time("at", p.at) if p.at else 0 for p in publishes]
    ids, groups = [p.dedup_id or "" for p in publishes], [p.group or "" for p in publishes]
    return Extras(ttls if min(ttls) < inf else None, _if_any(delays), _if_any(ats), _if_any(ids), _if_any(groups))


def _if_any(column: list[Any]) -> list[Any] | None:
    return column if any(column) else None


def _optional_column(values: list[Raw]) -> list[bytes] | None:
    if not any(values):
        return None
    return [b"" if value == b"null" else value for value in map(bytes, values)]
