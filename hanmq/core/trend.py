"""The last hour of a queue's depth and work: finely for the last minute, and coarsely before that."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

HOUR, MINUTE = 3600.0, 60.0
_FINE_FOR = MINUTE + 10


class Sample(NamedTuple):
    """The last three count up from any start."""

    at: float
    waiting: float
    unacked: float
    entered: float
    done: float
    failed: float

    @property
    def backlog(self) -> float:
        return self.waiting + self.unacked


_WIDTH = len(Sample._fields)


class Trend:
    """Between two samples with the same counts, nothing happened."""

    __slots__ = ("_coarse", "_fine")

    def __init__(self, first: Sample) -> None:
        self._fine, self._coarse = [first], array("d")

    def __iter__(self) -> Iterator[Sample]:
        coarse = self._coarse
        yield from (Sample(*coarse[at : at + _WIDTH]) for at in range(0, len(coarse), _WIDTH))
        yield from self._fine

    @property
    def last(self) -> Sample:
        return self._fine[-1]

    def add(self, sample: Sample, spacing: float) -> None:
        """`spacing` is the least time between coarse samples."""
        fine, coarse = self._fine, self._coarse
        fine.append(sample)
        while len(fine) > 2 and fine[1].at < sample.at - _FINE_FOR:
            if (old := fine.pop(0)).at >= (coarse[-_WIDTH] if coarse else -HOUR) + spacing:
                coarse.extend(old)
        while len(coarse) > _WIDTH and (coarse[_WIDTH] < sample.at - HOUR or len(coarse) > _WIDTH * HOUR / spacing):
            del coarse[:_WIDTH]

    def since(self, time: float) -> list[Sample]:
        """Within the last minute. The first is how things stood at that time, or as soon after as is known."""
        return self._fine[max(0, sum(sample.at <= time for sample in self._fine) - 1) :]
