"""Making room by dropping a queue's oldest messages. Dead letters, and what consumers hold, are spared."""

from math import inf

from hanmq.core.delivery.backlog import STEP_PIECES, Backlog
from hanmq.core.log.segment import FRONT, LANE, LATER, MAIN, SOON
from hanmq.core.ranges import Ranges


class Overflow:
    __slots__ = ("_backlog", "_letters")

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._letters = Ranges()
        """Dead letters and the gaps before them, so that they are read and passed only once."""

    def drop_oldest(self, most_count: float, most_size: float, *, as_letters: bool) -> tuple[int, int | None]:
        """Drop, or have dead-lettered, until what nobody holds is within these limits.

        Returns how many were dropped, and where to read and go on if that is not all.
        """
        backlog, log = self._backlog, self._backlog.log
        before, taken = log.count, backlog.held + backlog.claimed
        most_count += taken
        most_size += backlog.taken_size if most_size < inf else 0
        steps = STEP_PIECES
        lanes = [(lane, lane + LANE) for lane in (FRONT, MAIN, SOON, LATER)]
        for start, end in self._letters.outside_all([*backlog.settled, *lanes]):
            while log.count > most_count or log.size > most_size:
                if (found := log.first(start, end)) is None:
                    if start < end < SOON and end % LANE and end in self._letters:
                        self._letters.add(start, end)
                    break
                if isinstance(found, int) or not steps:
                    return before - log.count, found if isinstance(found, int) else found[1]
                gap = start
                segment, low, start = found
                if segment.origin:
                    self._letters.add(gap, start)
                    continue
                if backlog.taken.overlaps(low, start):
                    if not (free := backlog.taken.outside(low, start)):
                        continue
                    low, start = free[0]
                by_size = segment.count_holding(int(max(0, log.size - most_size)), low, start)
                start = min(start, low + int(max(by_size, log.count - most_count)))
                if as_letters and not backlog.settled.overlaps(low, start):
                    most_count, most_size = most_count + start - low, most_size + segment.size_of(low, start)
                    backlog.reject([(low, start)], "overflow")
                else:
                    backlog.discard(low, start)
                steps -= 1
        return before - log.count, None
