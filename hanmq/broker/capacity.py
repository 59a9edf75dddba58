"""Whether queues have room, for whole batches and, when they have not, message by message."""

from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

from hanmq.core.settings import DEAD_LETTER
from hanmq.protocol.errors import Refused

if TYPE_CHECKING:
    from hanmq.broker.broker import Broker
    from hanmq.broker.queue import Queue


class Capacity:
    """The room that there is now, less what has been reserved through this object."""

    def __init__(self, broker: "Broker") -> None:
        self._broker = broker
        self._memory = broker.memory.room
        self._rooms: dict[Queue, list[float]] = {}

    def reserve(self, queues: Iterable["Queue"], count: int, size: int, weight: int) -> "Queue | None":
        """Reserve room for the same messages in all these queues, or return one that lacks it."""
        limited = []
        memory = self._memory
        for queue in queues:
            if not _holds_back(queue):
                continue
            if not queue.durable:
                # One message may overshoot, or else a large one could never get in.
                if memory < weight if count > 1 else self._memory < 1:
                    return queue
                memory -= weight
            if queue.settings.max_messages or queue.settings.max_bytes or queue.name == DEAD_LETTER:
                room = self._rooms.get(queue) or self._rooms.setdefault(queue, self._room_in(queue))
                if room[0] < count or room[1] < size or room[2] < weight:
                    return queue
                limited.append(room)
        self._memory = memory
        for room in limited:
            room[:] = room[0] - count, room[1] - size, room[2] - weight
        return None

    def _room_in(self, queue: "Queue") -> list[float]:
        queue.absorb()
        settings, backlog = queue.settings, queue.state.backlog
        weight = inf
        if queue.name == DEAD_LETTER:
            weight = unroutable_limit(queue) - backlog.unroutable_weight - queue.expected_weight
        return [
            (settings.max_messages or inf) - backlog.count - queue.expected,
            (settings.max_bytes or inf) - backlog.size - queue.expected_size,
            weight,
        ]


def _holds_back(queue: "Queue") -> bool:
    """The others make room by dropping their oldest messages."""
    return queue.settings.overflow == "reject" and not (queue.temporary and not queue.subscribers.all)


def unroutable_limit(dead_letters: "Queue") -> int:
    config = dead_letters.broker.config
    return config.max_unroutable if dead_letters.durable else min(config.max_unroutable, config.max_memory // 4)


def no_room(queue: "Queue") -> Refused:
    if queue.name == DEAD_LETTER:
        return Refused(
            "unroutable",
            f"No queue is bound to this key, and `{DEAD_LETTER}` is at its limit of {unroutable_limit(queue)}"
            " bytes of such messages (max_unroutable). Bind a queue, then replay or purge them.",
        )
    limits = {"max_messages": queue.settings.max_messages, "max_bytes": queue.settings.max_bytes}
    if not queue.durable and queue.broker.memory.room <= 0:
        limits = {"max_memory": queue.broker.memory.limit}
    named = ", ".join(f"{name} is {limit}" for name, limit in limits.items() if limit)
    return Refused("queue_full", f"The queue {queue.name!r} is full ({named}). Consume from it, or raise the limit.")
