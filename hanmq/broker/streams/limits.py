"""A stream makes room by dropping its oldest, so it refuses only what would cost a queue that it feeds."""

from math import inf
from typing import Any, Protocol

from hanmq.broker.queues.limits import QueueLimits
from hanmq.core.log import retention
from hanmq.core.log.segment import FRONT


class Taker(Protocol):
    """A queue that the stream feeds."""

    name: str

    @property
    def hold(self) -> int:
        """The stream must keep this id and all after it."""


class StreamLimits(QueueLimits):
    __slots__ = ("takers",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.takers: dict[Taker, None] = {}

    def configure(self, *, amqp: bool, unheard: bool) -> None:
        settings = self._backlog.settings
        self.takes_memory = not self._inlet.index.durable
        self.bounded = bool(settings.max_bytes or (self.takers and settings.max_messages))

    def set_taker(self, taker: Taker, present: bool) -> None:
        if present:
            self.takers[taker] = None
        else:
            del self.takers[taker]

    def hold(self) -> int:
        """The lowest id that must be kept."""
        return min([taker.hold for taker in self.takers] + [FRONT]) if self.takers else FRONT

    def room(self) -> tuple[float, float, float]:
        settings, log, inlet = self._backlog.settings, self._backlog.log, self._inlet
        if not self.takers:  # it must not drop all that it has for a message that will not stay
            return inf, settings.max_bytes or inf, inf
        count, size = retention.spare(log, settings)
        old_count, old_size = retention.droppable(log, self.hold())
        return count + old_count - inlet.expected, size + old_size - inlet.expected_size, inf

    def _way_to_room(self) -> str:
        if not self.takers:
            return "Send smaller messages"
        slowest = min(self.takers, key=lambda taker: taker.hold).name
        return f"It is a stream, and the queue {slowest!r} has yet to take its oldest. Consume from that or delete it"
