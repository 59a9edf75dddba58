"""A lock for short sections that many threads enter often."""

import threading
from time import sleep


class YieldingLock:
    """A thread that blocks on a plain lock wakes holding it but not the GIL. The others then block
    in turn, and from there on every entry costs a switch of threads. Yielding starts no such convoy.
    """

    __slots__ = ("_try", "locked", "release")

    def __init__(self) -> None:
        lock = threading.Lock()
        self._try, self.release, self.locked = lock.acquire, lock.release, lock.locked

    def acquire(self, blocking: bool = True) -> bool:
        while not self._try(False):
            if not blocking:
                return False
            sleep(0)
        return True

    __enter__ = acquire

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.release()

    def condition(self) -> threading.Condition:
        return threading.Condition(self)  # type: ignore[arg-type]
