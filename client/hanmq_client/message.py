"""A received message, and the note of its ack or nack on the way back."""

from collections.abc import Callable
from typing import Any

import msgspec

from hanmq.protocol.content import decode_json
from hanmq.protocol.errors import describe, quotable
from hanmq.protocol.messages import LONGEST_WAIT


class Ledger:
    """One queue's acks and nacks that have yet to be sent. Any thread may append to them."""

    __slots__ = ("acks", "idle", "nacks", "queue", "wake")

    def __init__(self, queue: str, wake: "Callable[[Ledger], None]") -> None:
        self.queue, self.wake = queue, wake
        self.acks: list[int] = []
        self.nacks: list[tuple[int, bool, float | None, str]] = []
        self.idle = True


class Message(msgspec.Struct, eq=False, gc=False):
    content: Any
    routing_key: str
    queue: str
    id: int
    attempt: int
    """1, plus the attempts that have failed."""
    _date: bytes
    _headers: Any
    _ledger: Ledger | None
    """None once it is settled, and for a listener."""

    @property
    def date(self) -> Any:
        """As the publisher gave it, or else the broker's stamp in ISO 8601."""
        return decode_json(self._date)

    @property
    def headers(self) -> dict[str, Any]:
        if type(self._headers) is bytes:
            self._headers = decode_json(self._headers or b"{}")
        headers: dict[str, Any] = self._headers
        return headers

    def ack(self) -> None:
        """Say that the message is dealt with. Only the first ack or nack counts."""
        ledger = self._ledger
        if ledger is not None:
            self._ledger = None
            ledger.acks.append(self.id)
            if ledger.idle:
                ledger.wake(ledger)

    def nack(self, requeue: bool = True, delay: float | None = None, error: object = "") -> None:
        """Count a failed attempt: retry it, or with `requeue=False` dead-letter it at once."""
        if delay is not None and not 0 <= delay <= LONGEST_WAIT:
            raise ValueError(f"`delay` is seconds from 0 to {LONGEST_WAIT}.")
        if (ledger := self._ledger) is not None:
            text = describe(error) if isinstance(error, BaseException) else quotable(str(error))
            self._ledger = None
            ledger.nacks.append((self.id, bool(requeue), delay, text))
            ledger.wake(ledger)

    def __repr__(self) -> str:
        return f"Message({self.content!r:.200}, routing_key={self.routing_key!r}, queue={self.queue!r}, id={self.id})"
