"""Whether queues have room, for whole batches and, when they have not, message by message."""

from collections.abc import Hashable, Iterable
from typing import Protocol


class Bounds(Protocol):
    @property
    def takes_memory(self) -> bool:
        """It refuses publishes when memory is full."""

    @property
    def bounded(self) -> bool:
        """It refuses publishes at a limit of its own."""

    def room(self) -> tuple[float, float, float]:
        """For how many messages, how much content and how much weight."""


class Limited(Hashable, Protocol):
    @property
    def limits(self) -> Bounds: ...


class Capacity[Target: Limited]:
    """The room that there is now, less what has been reserved through this object."""

    def __init__(self, memory: float) -> None:
        self._memory = memory
        self._rooms: dict[Target, tuple[float, float, float]] = {}

    def reserve(self, queues: Iterable[Target], count: int, size: int, weight: int) -> Target | None:
        """Reserve room for the same messages in all these queues, or return one that lacks it."""
        memory, rooms = self._memory, {}
        for queue in queues:
            if queue.limits.takes_memory:
                # One message may overshoot, or else a large one could never get in.
                if memory < weight if count > 1 else self._memory < 1:
                    return queue
                memory -= weight
            if queue.limits.bounded:
                room = self._rooms.get(queue) or queue.limits.room()
                if room[0] < count or room[1] < size or room[2] < weight:
                    return queue
                rooms[queue] = room[0] - count, room[1] - size, room[2] - weight
        self._memory = memory
        self._rooms |= rooms
        return None
