"""WebSocket messages to requests, lazily, and each of a size that can be carried out in one step."""

from collections.abc import Iterator
from itertools import groupby, repeat
from operator import itemgetter

from msgspec.structs import replace
from websockets.frames import Opcode

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused
from hanmq.protocol.json_requests import decode_requests
from hanmq.protocol.limits import Limits
from hanmq.protocol.websocket import TEXT

SETTLEMENTS = (m.Ack, m.Nack)
_SPANS_AT_ONCE = 2048
_NAMES_AT_ONCE = 256
_DATA = itemgetter(1)
_NO_BINARY = f"Send JSON in text frames, or connect with the subprotocol {binary.SUBPROTOCOL}."


def requests_in(messages: list[tuple[Opcode, bytes]], limits: Limits, *, may_be_binary: bool) -> Iterator[m.Request]:
    for opcode, run in groupby(messages, itemgetter(0)) if len(messages) > 1 else [(messages[0][0], messages)]:
        if opcode is TEXT:
            requests = decode_requests(map(_DATA, run), limits)
        elif may_be_binary:
            requests = map(binary.decode_request, map(_DATA, run), repeat(limits))
        else:
            requests = (m.Failure(Refused("bad_frame", _NO_BINARY)) for _ in run)
        for request in requests:
            if isinstance(request, m.Publish):
                yield request
            elif isinstance(request, SETTLEMENTS) and len(request.spans) > _SPANS_AT_ONCE:
                yield from _cut(request, "spans", _SPANS_AT_ONCE)
            elif isinstance(request, m.Unsubscribe) and len(request.queues) > _NAMES_AT_ONCE:
                yield from _cut(request, "queues", _NAMES_AT_ONCE)
            else:
                yield request


def _cut(request: m.Ack | m.Nack | m.Unsubscribe, field: str, most: int) -> Iterator[m.Request]:
    """The last part is the one that is answered."""
    items = getattr(request, field)
    for start in range(0, len(items), most):
        ref = request.ref if start + most >= len(items) else None
        yield replace(request, ref=ref, **{field: items[start : start + most]})


def effort_of(request: m.Request) -> int:
    """About how many microseconds it takes to carry out."""
    if isinstance(request, m.Publish):
        return 10 + len(request.batch.keys)
    if isinstance(request, SETTLEMENTS):
        return 10 + 5 * len(request.spans)
    return 20 + 20 * len(request.queues) if isinstance(request, m.Unsubscribe) else 20
