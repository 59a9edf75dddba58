"""Priority: sources take turns, and each turn is worth the source's transfer size.

The place in the round is kept between deals, so shares are exact even if room comes one at a
time. A source that gives less than was asked has run dry, and leaves until it joins again.
Outboxes, the prepare pool and the ordering library all deal with this one class.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Source = TypeVar("Source")

DEFAULT_TRANSFER_SIZE = 5
LARGEST_TRANSFER_SIZE = 10


class Rounds(Generic[Source]):
    __slots__ = ("_given", "_sizes", "round_size")

    def __init__(self) -> None:
        self._sizes: OrderedDict[Source, int] = OrderedDict()
        self._given = 0  # by the first source, in its present turn
        self.round_size = 0
        """The sum of the transfer sizes; 0 when there is no source."""

    def join(self, source: Source, transfer_size: int) -> None:
        """Add a source at the end of the round. One that is already in keeps its place."""
        self.round_size += transfer_size - self._sizes.get(source, 0)
        self._sizes[source] = transfer_size

    def leave(self, source: Source) -> None:
        if source in self._sizes:
            if source is next(iter(self._sizes)):
                self._given = 0
            self.round_size -= self._sizes.pop(source)

    def deal(self, room: int, take: Callable[[Source, int], int], *, in_runs: bool = False) -> None:
        """Fill `room` by calling `take(source, most)`, which returns how many it took.

        With `in_runs`, many whole rounds may be taken as one run from each source.
        """
        sizes = self._sizes
        while room > 0 and sizes:
            if len(sizes) == 1:
                self._ask(next(iter(sizes)), room, take)
                return
            if in_runs and (rounds := room // self.round_size) > 1:
                for source, size in list(sizes.items()):
                    room -= self._ask(source, size * rounds, take)
                continue
            source = next(iter(sizes))
            taken = self._ask(source, min(room, max(1, sizes[source] - self._given)), take)
            room -= taken
            if source in sizes:
                self._given += taken
                if self._given >= sizes[source]:
                    self._given = 0
                    sizes.move_to_end(source)

    def _ask(self, source: Source, most: int, take: Callable[[Source, int], int]) -> int:
        taken = take(source, most)
        if taken < most:
            self.leave(source)
        return taken
