"""A producer's requests that wait for a consumer's reply. None is ever sent twice."""

from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import attrgetter

from msgspec import Struct

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch, Extras
from hanmq.protocol.errors import HanMQError, Unconfirmed
from hanmq.protocol.limits import too_large
from hanmq_client.session.link import Link

_FRAME_WEIGHT = 2**18
_EXCHANGE = attrgetter("exchange")
_COLUMNS = attrgetter("key", "body", "kind", "headers", "ttl", "group")


class Call(Struct, eq=False):
    key: str
    body: bytes
    kind: int
    headers: bytes
    ttl: float
    group: str
    exchange: str = ""
    ref: int = 0
    """Given as it is sent."""
    outcome: tuple[bytes, int] | HanMQError | None = None


def in_frames(batch: Batch, link: Link) -> Iterable[Batch]:
    most = min(_FRAME_WEIGHT, link.max_frame // 4)  # a key may take four times its length
    return [batch] if len(batch.keys) == 1 or batch.measure()[1] <= most else batch.split(most)


class Calls:
    def __init__(self, refs: Iterator[int]) -> None:
        self._refs = refs
        self.unsent: dict[Call, None] = {}
        self._open: dict[m.Ref, Call] = {}

    def withdraw(self, call: Call) -> None:
        self.unsent.pop(call, None)
        self._open.pop(call.ref, None)

    def send(self, link: Link) -> None:
        unsent, self.unsent = self.unsent, {}
        for exchange, run in groupby(unsent, _EXCHANGE):
            calls = [*run]
            keys, bodies, kinds, headers, ttls, groups = map(list, zip(*map(_COLUMNS, calls)))
            extras = Extras(ttls, groups=groups if any(groups) else None)
            batch = Batch(keys, bodies, bytes(kinds), None, headers if any(headers) else None, b"", extras)
            rest = iter(calls)
            for part in in_frames(batch, link):
                self._send_frame(link, part, exchange, [*islice(rest, len(part.keys))])

    def take(self, replies: m.Replies) -> None:
        for ref, outcome in zip(replies.refs, zip(replies.batch.bodies, replies.batch.kinds)):
            if call := self._open.pop(ref, None):
                call.outcome = outcome

    def fail(self, ref: m.Ref, error: HanMQError) -> bool:
        """False if no call has that ref."""
        if call := self._open.pop(ref, None):
            call.outcome = error
        return call is not None

    def link_ended(self) -> None:
        for ref in list(self._open):
            self.fail(ref, Unconfirmed("The connection was lost before the answer came."))

    def abandon(self, error: HanMQError) -> None:
        """No connection will come for those that wait for one."""
        while self.unsent:
            self.unsent.popitem()[0].outcome = error

    def _send_frame(self, link: Link, batch: Batch, exchange: str, calls: list[Call]) -> None:
        for call, ref in zip(calls, self._refs):
            call.ref, self._open[ref] = ref, call
        frame = binary.encode_publish(m.Publish(batch, exchange, calls[0].ref, request=True))
        if not link.reads_jobs:
            error: HanMQError = HanMQError("This broker is too old for requests.")
        elif len(frame) > link.max_frame:
            error = too_large("The size of the request", len(frame), "max_frame", link.max_frame)
        else:
            link.send_binary(frame)
            return
        for call in calls:
            self.fail(call.ref, error)
