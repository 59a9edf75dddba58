"""A received message, and the note of its ack or nack on the way back."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import msgspec

from hanmq.protocol.batch import Extras
from hanmq.protocol.content import encode_content
from hanmq.protocol.errors import describe, quotable
from hanmq_client.session.durations import Duration, wait_in_broker


class Ids:
    """A set of ids that mostly come and go in runs."""

    def __init__(self) -> None:
        self._edges: list[int] = []

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(map(range, self._edges[::2], self._edges[1::2]))

    def mark(self, start: int, end: int, *, present: bool) -> None:
        # An odd number of edges before an id means that it is in the set.
        low, high = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[low:high] = [start] * (low % 2 != present) + [end] * (high % 2 != present)


class Ledger:
    """One queue's acks and nacks that have yet to be sent. Any thread may append to them."""

    __slots__ = ("acks", "held", "idle", "nacks", "queue", "replies", "wake")

    def __init__(self, queue: str, wake: Callable[[Ledger], None]) -> None:
        self.queue, self.wake = queue, wake
        self.acks: list[int] = []
        self.nacks: list[tuple[int, bool, float | None, str, bool]] = []
        """Each one's id, `requeue`, `delay`, `error` and `failed`."""
        self.replies: list[tuple[str, bytes, int]] = []
        self.idle = True
        self.held = Ids()
        """What this connection was given, less the acks and nacks that were sent. For the session alone."""


class Parcel(msgspec.Struct, gc=False):
    """What the messages of one delivery share, so that each costs less to make."""

    decode: Callable[[bytes], Any]
    subscription: str
    extras: Extras | None = None
    place_of: Callable[[int], int] = lambda _: 0
    """A message's place in those columns, by its id."""

    def text(self, column: str, id_: int) -> str | None:
        texts: list[str] | None = getattr(self.extras, column, None)
        return (texts and texts[self.place_of(id_)]) or None


class Message(msgspec.Struct, eq=False, gc=False):
    content: Any
    routing_key: str
    queue: str
    id: int
    attempt: int
    """1, plus the attempts that have failed."""
    _date: bytes
    _headers: Any
    _parcel: Parcel
    _ledger: Ledger | None
    """None once it is settled, and for a listener."""

    @property
    def date(self) -> Any:
        """As the publisher gave it, or else the broker's stamp in ISO 8601."""
        return self._parcel.decode(self._date)

    @property
    def headers(self) -> dict[str, Any]:
        if type(self._headers) is bytes:
            self._headers = self._parcel.decode(self._headers or b"{}")
        headers: dict[str, Any] = self._headers
        return headers

    @property
    def user(self) -> str | None:
        """The `sub` of its publisher's JWT."""
        return self._parcel.text("users", self.id)

    @property
    def dedup_id(self) -> str | None:
        return self._parcel.text("dedup_ids", self.id)

    @property
    def group(self) -> str | None:
        return self._parcel.text("groups", self.id)

    @property
    def reply_to(self) -> str | None:
        """Set if it is a request."""
        return self._parcel.text("reply_tos", self.id)

    @property
    def subscription(self) -> str:
        """The name that `register` returned."""
        return self._parcel.subscription

    def ack(self) -> None:
        """Say that the message is dealt with. Only the first ack or nack counts."""
        ledger = self._ledger
        if ledger is not None:
            self._ledger = None
            ledger.acks.append(self.id)
            if ledger.idle:
                ledger.wake(ledger)

    def nack(self, requeue: bool = True, delay: Duration | None = None, error: object = "") -> None:
        """Count a failed attempt: retry it, or with `requeue=False` dead-letter it at once."""
        text = describe(error) if isinstance(error, BaseException) else quotable(str(error))
        self._return(bool(requeue), None if delay is None else wait_in_broker("delay", delay), text, failed=True)

    def defer(self, delay: Duration) -> None:
        """Have it come back later, with no attempt counted."""
        self._return(True, wait_in_broker("delay", delay), "", failed=False)

    def reply(self, content: object) -> None:
        """Answer a request, and ack it. Any other message is only acked."""
        if (ledger := self._ledger) is not None and (address := self.reply_to):
            ledger.replies.append((address, *encode_content(content)))
        self.ack()

    def _return(self, requeue: bool, delay: float | None, error: str, *, failed: bool) -> None:
        if (ledger := self._ledger) is not None:
            self._ledger = None
            ledger.nacks.append((self.id, requeue, delay, error, failed))
            ledger.wake(ledger)

    def __repr__(self) -> str:
        return f"Message({self.content!r:.200}, routing_key={self.routing_key!r}, queue={self.queue!r}, id={self.id})"


class GapMark(Message):
    """Stands among the messages where some are missing. Its content is the call that tells the program."""

    @classmethod
    def of(cls, queue: str, subscription: str, tell: Callable[[], object]) -> GapMark:
        return cls(tell, "", queue, 0, 0, b"", b"", Parcel(bytes, subscription), None)
