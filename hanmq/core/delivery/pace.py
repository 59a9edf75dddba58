"""Spaces a queue's deliveries evenly. Time in which none was made is not saved up for a burst."""

from math import inf

_SLACK = 0.005
"""Timers ring a little late, and this much of that is made up for."""


class Pace:
    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last = -inf

    def next_at(self, rate: float) -> float:
        return self._last + 1 / rate

    def allowed(self, rate: float, tick: float) -> int:
        late = tick - self.next_at(rate)
        return 0 if late < 0 else 1 + int(min(late, _SLACK) * rate)

    def spend(self, rate: float, tick: float, count: int) -> None:
        due = self.next_at(rate)
        self._last = (due if tick - due <= _SLACK else tick - int(_SLACK * rate) / rate) + (count - 1) / rate
