"""How a call that waits is written once for both kinds of client: as a generator of what it waits for."""

from collections.abc import Callable, Generator
from math import inf

import msgspec


class Wait(msgspec.Struct, eq=False):
    """A driver lets the session advance at least once, and resumes the call when this holds or time is up."""

    condition: Callable[[], object]
    timeout: float | None
    """Counted from the start of the call, or from the end of its last wait that had None."""
    for_broker: bool = True
    """False while it waits for the program's own handlers, and so has no use for the socket."""

    def deadline(self, began: float) -> float:
        return inf if self.timeout is None else began + self.timeout


type Steps[Result] = Generator[Wait, None, Result]
