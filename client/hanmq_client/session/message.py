"""A received message, and the note of its ack or nack on the way back."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import msgspec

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

    __slots__ = ("acks", "held", "idle", "nacks", "queue", "wake")

    def __init__(self, queue: str, wake: "Callable[[Ledger], None]") -> None:
        self.queue, self.wake = queue, wake
        self.acks: list[int] = []
        self.nacks: list[tuple[int, bool, float | None, str]] = []
        self.idle = True
        self.held = Ids()
        """What this connection was given, less the acks and nacks that were sent. For the session alone."""


class Parcel(msgspec.Struct, gc=False):
    """What the messages of one delivery share, so that each costs less to make."""

    decode: Callable[[bytes], Any]
    subscription: str
    users: dict[int, str] | None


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
        return (self._parcel.users and self._parcel.users[self.id]) or None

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
        pause = None if delay is None else wait_in_broker("delay", delay)
        if (ledger := self._ledger) is not None:
            text = describe(error) if isinstance(error, BaseException) else quotable(str(error))
            self._ledger = None
            ledger.nacks.append((self.id, bool(requeue), pause, text))
            ledger.wake(ledger)

    def __repr__(self) -> str:
        return f"Message({self.content!r:.200}, routing_key={self.routing_key!r}, queue={self.queue!r}, id={self.id})"


class GapMark(Message):
    """Stands among the messages where some are missing. Its content is the call that tells the program."""

    @classmethod
    def of(cls, queue: str, subscription: str, tell: Callable[[], object]) -> "GapMark":
        return cls(tell, "", queue, 0, 0, b"", b"", Parcel(bytes, subscription, None), None)
