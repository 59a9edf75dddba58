"""WebSocket messages to requests, lazily, and each of a size that can be carried out in one step."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

from msgspec.structs import replace
from websockets.frames import Opcode

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused
from hanmq.protocol.json_requests import decode_requests
from hanmq.protocol.limits import Limits
from hanmq.protocol.websocket import TEXT

SETTLEMENTS = (m.Ack, m.Nack, m.Answers)
_WITH_SPANS = (m.Ack, m.Nack)
_WITH_BATCHES = (m.Publish, m.Answers)
_SPANS_AT_ONCE = 2048
_NAMES_AT_ONCE = 256
_OPCODE, _DATA = itemgetter(0), itemgetter(1)
_NO_BINARY = f"Send JSON in text frames, or connect with the subprotocol {binary.SUBPROTOCOL}."


def requests_in(messages: list[tuple[Opcode, bytes]], limits: Limits, may_be_binary: bool) -> Iterator[m.Request]:
    for opcode, run in groupby(messages, _OPCODE):
        if opcode is TEXT:
            yield from decode_requests(map(_DATA, run), limits)
        elif may_be_binary:
            for _, data in run:
                yield binary.decode_request(data, limits)
        else:
            yield from (m.Failure(Refused("bad_frame", _NO_BINARY)) for _ in run)


def in_parts(request: m.Request) -> Iterator[m.Request] | None:
    """None if it can be carried out in one step as it is."""
    if isinstance(request, _WITH_SPANS):
        return _cut(request, "spans", _SPANS_AT_ONCE) if len(request.spans) > _SPANS_AT_ONCE else None
    if isinstance(request, m.Unsubscribe) and len(request.queues) > _NAMES_AT_ONCE:
        return _cut(request, "queues", _NAMES_AT_ONCE)
    return None


def _cut(request: m.Ack | m.Nack | m.Unsubscribe, field: str, most: int) -> Iterator[m.Request]:
    """The last part is the one that is answered."""
    items = getattr(request, field)
    for start in range(0, len(items), most):
        ref = request.ref if start + most >= len(items) else None
        yield replace(request, ref=ref, **{field: items[start : start + most]})


def effort_of(request: m.Request) -> int:
    """About how many microseconds it takes to carry out."""
    if isinstance(request, _WITH_BATCHES):
        return 10 + len(request.batch.keys)
    if isinstance(request, _WITH_SPANS):
        return 10 + 5 * len(request.spans)
    return 20 + 20 * len(request.queues) if isinstance(request, m.Unsubscribe) else 20
