"""How much a queue may hold, and what it does at that: it refuses publishes, or drops its oldest."""

from math import inf

from hanmq.broker.queues.inlet import UNHEARD_COUNT, UNHEARD_SIZE, Inlet
from hanmq.broker.queues.services import Services
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.delivery.overflow import Overflow
from hanmq.core.ranges import END
from hanmq.core.settings import DEAD_LETTER
from hanmq.core.stats import Totals


class QueueLimits:
    __slots__ = (
        "_amqp", "_backlog", "_inlet", "_name", "_services", "_totals", "_unheard", "bounded", "overflow",
        "takes_memory",
    )  # fmt: skip

    def __init__(self, services: Services, name: str, inlet: Inlet, backlog: Backlog, totals: Totals) -> None:
        self._services, self._name, self._inlet, self._backlog, self._totals = services, name, inlet, backlog, totals
        self.takes_memory = self.bounded = self._amqp = self._unheard = False
        self.overflow: Overflow | None = None
        """Set while it drops rather than refuses."""

    def configure(self, *, amqp: bool, unheard: bool) -> None:
        """`unheard` is a temporary queue that nobody reads."""
        settings, self._amqp, self._unheard = self._backlog.settings, amqp, unheard
        refuses = settings.overflow == "reject" and not unheard
        self.takes_memory = (refuses or amqp) and not self._inlet.index.durable
        self.bounded = refuses and bool(settings.max_messages or settings.max_bytes or self._name == DEAD_LETTER)
        self.overflow = None if refuses else self.overflow or Overflow(self._backlog)
        self.withdraw_offer()

    # Refusing.

    def room(self) -> tuple[float, float, float]:
        backlog, settings, log, inlet = self._backlog, self._backlog.settings, self._backlog.log, self._inlet
        weight = self.unroutable_limit - log.unroutable_weight - inlet.expected_weight
        count = (settings.max_messages or inf) - log.count - inlet.expected
        size = (settings.max_bytes or inf) - log.size - inlet.expected_size
        if self._amqp:  # its limits are on what waits
            count, size = count + backlog.held + backlog.claimed, size + backlog.taken_size
        return count, size, weight

    @property
    def unroutable_limit(self) -> float:
        config = self._services.config
        if self._name != DEAD_LETTER:
            return inf
        return min(config.max_unroutable, inf if self._inlet.index.durable else config.max_memory // 4)

    @property
    def out_of_space(self) -> bool:
        """Whether it refuses publishes for want of disk or memory."""
        if self._inlet.index.durable:
            return self._services.journal.full
        return self.takes_memory and self._services.memory.room <= 0

    def why_full(self) -> str:
        settings, durable = self._backlog.settings, self._inlet.index.durable
        if durable and self.out_of_space and not (self.bounded and min(self.room()) <= 0):
            return "The disk is full. Free some space, or consume some messages."
        limits = {"max_messages": settings.max_messages, "max_bytes": settings.max_bytes}
        if self._name == DEAD_LETTER:
            limits = {"max_unroutable": int(self.unroutable_limit)}
        if not durable and self._services.memory.room <= 0:
            limits = {"max_memory": self._services.memory.limit}
        named = ", ".join(f"{name} is {limit}" for name, limit in limits.items() if limit)
        return f"The queue {self._name!r} is full ({named}). {self._way_to_room()}, or raise the limit."

    def _way_to_room(self) -> str:
        return "Consume from it"

    # Dropping.

    def drop_overflow(self, *, as_letters: bool) -> int | None:
        """Returns where to read and go on, if that was not all."""
        settings, log, room = self._backlog.settings, self._backlog.log, self._services.memory.room
        count, size = settings.max_messages or inf, settings.max_bytes or inf
        if self._unheard:
            count, size = min(count, UNHEARD_COUNT), min(size, UNHEARD_SIZE)
            if log.count or self._inlet.unheard_count:
                self._services.room.offer(self._give_way)
        elif not (self._inlet.index.durable or self.takes_memory) and room < 0:
            count = min(count, max(1, log.count + room // log.mean_weight))
        if not self.overflow or (log.count <= count and log.size <= size):
            return None
        dropped, stopped_at = self.overflow.drop_oldest(count, size, as_letters=as_letters)
        self._totals.dropped += dropped
        return stopped_at

    def withdraw_offer(self) -> None:
        """Of its messages, to be dropped when memory is short."""
        self._services.room.withdraw(self._give_way)

    def _give_way(self) -> None:
        self._inlet.drop_unheard()
        self._totals.dropped += self._backlog.discard(0, END)
