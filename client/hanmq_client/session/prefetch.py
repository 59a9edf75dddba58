"""Sizes a consumer's prefetch to about a tenth of a second of its work."""

HORIZON = 0.1
LARGEST = 32768
LARGEST_GATHERED = 2**20
IDLE_AFTER = 1.0
_GROWTH = 4


class Prefetch:
    """Only time spent holding messages counts, so a quiet queue does not make a consumer look slow."""

    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed is not None
        self.size = 1 if fixed is None else fixed
        self.held = 0
        self._least = 1
        self._since = self._busy = 0.0
        self._settled = 0

    def set_concurrency(self, concurrency: int) -> None:
        self._least = concurrency
        self._resize(self.size)

    def received(self, count: int, now: float) -> None:
        if not self.held:
            self._since = now
        self.held += count

    def settled(self, count: int, now: float) -> None:
        if self.held:
            self._busy += now - self._since
        self._since = now
        self._settled += count
        self.held = max(0, self.held - count)
        if self._settled >= self.size or self._busy >= HORIZON:
            fitting = min(int(HORIZON * self._settled / max(self._busy, 1e-6)), LARGEST)
            if fitting >= 2 * self.size:
                self._resize(min(fitting, _GROWTH * self.size))
            elif 2 * fitting <= self.size:
                self._resize(fitting)
            self._settled, self._busy = 0, 0.0

    def starved(self) -> None:
        """The caller wants more while it holds all that it may: it gathers before it acks."""
        if self.held >= self.size:
            self._resize(min(2 * self.held, LARGEST_GATHERED))

    def shrink_if_idle(self) -> None:
        """The next burst may be of slow jobs, which other consumers should share."""
        if not self.held:
            self._resize(1)

    def _resize(self, size: int) -> None:
        if not self._fixed:
            self.size = max(self._least, size)
