"""Priority: sources take turns, and each turn is worth the source's transfer size.

The place in the round is kept between deals, so shares are exact even if room comes one at a
time. A source that gives less than was asked has run dry, and leaves until it joins again.
Outboxes, the prepare pool and the ordering library all deal with this one class.
"""

from collections import OrderedDict
from collections.abc import Callable

DEFAULT_TRANSFER_SIZE = 5
LARGEST_TRANSFER_SIZE = 10


class Rounds[Source]:
    __slots__ = ("_given", "_halted", "_rounds", "_sizes", "_turns_left", "round_size")

    def __init__(self) -> None:
        self._sizes: OrderedDict[Source, int] = OrderedDict()
        self._given = 0  # by the first source, in its present turn
        self._rounds, self._turns_left = 1, 0
        self._halted = False
        self.round_size = 0
        """The sum of the transfer sizes; 0 when there is no source."""

    def join(self, source: Source, transfer_size: int) -> None:
        """Add a source at the end of the round. One that is already in keeps its place."""
        self.round_size += transfer_size - self._sizes.get(source, 0)
        self._sizes[source] = transfer_size

    def leave(self, source: Source) -> None:
        if source in self._sizes:
            if source is next(iter(self._sizes)):
                self._end_turn()
            self.round_size -= self._sizes.pop(source)

    def deal(self, room: int, take: Callable[[Source, int], int], horizon: int = 0) -> None:
        """Fill `room` by calling `take(source, most)`, which returns how many it took.

        As many whole rounds as fit in `horizon` are taken together, as one longer turn each.
        """
        sizes = self._sizes
        self._halted = False
        while room > 0 and sizes and not self._halted:
            source = next(iter(sizes))
            if len(sizes) == 1:
                self._ask(source, room, take)
                return
            # Every turn of a pass is as many rounds long, or the shares would drift.
            rounds = max(1, horizon // self.round_size)
            if self._turns_left <= 0 or 2 * rounds < self._rounds:
                self._rounds, self._turns_left = rounds, len(sizes)
            turn = sizes[source] * self._rounds
            taken = self._ask(source, min(room, max(1, turn - self._given)), take)
            room -= taken
            if source in sizes:
                self._given += taken
                if self._given >= turn:
                    self._end_turn()
                    sizes.move_to_end(source)

    def halt(self) -> None:
        """For `take` to call when the room has run out sooner than was thought: its source is not dry."""
        self._halted = True

    def _end_turn(self) -> None:
        self._given = 0
        self._turns_left -= 1

    def _ask(self, source: Source, most: int, take: Callable[[Source, int], int]) -> int:
        taken = take(source, most)
        if taken < most and not self._halted:
            self.leave(source)
        return taken
