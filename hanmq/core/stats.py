"""Plain counters. The metrics page reads them when it is scraped."""

from bisect import bisect_left

from msgspec import Struct


class Totals(Struct, gc=False):
    published: int = 0
    delivered: int = 0
    acked: int = 0
    failed: int = 0
    dead_lettered: int = 0
    dropped: int = 0
    corrupt: int = 0
    expired: int = 0

    def add(self, other: Totals) -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))

    def take_over(self, other: Totals) -> None:
        """Add another's counts, and start that one again."""
        self.add(other)
        for name in self.__struct_fields__:
            setattr(other, name, 0)


class Timings:
    BOUNDS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 30)

    def __init__(self) -> None:
        self.counts = [0] * (len(self.BOUNDS) + 1)
        self.seconds = 0.0

    def record(self, seconds: float, count: int = 1) -> None:
        """`count` things took this long together."""
        self.counts[bisect_left(self.BOUNDS, seconds / count)] += count
        self.seconds += seconds
