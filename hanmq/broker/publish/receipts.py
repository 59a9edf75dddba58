"""A publish on its way in, and the line in which one channel's publishes keep their order."""

from collections import deque
from collections.abc import Callable

from hanmq.core.access import Grant
from hanmq.protocol.messages import Confirm, Publish


class Line:
    __slots__ = ("answer", "on_clear", "unconfirmed", "waiting")

    def __init__(self, answer: Callable[[Publish, Confirm], None], on_clear: Callable[[], None]) -> None:
        self.answer, self.on_clear = answer, on_clear
        self.unconfirmed = 0
        self.waiting: deque[Receipt] | None = None
        """Those that could not be taken in at once."""


class Receipt:
    """It is answered once all its messages have been taken in, and no commit is awaited for them."""

    __slots__ = ("_awaited", "confirm", "grant", "left", "line", "publish")

    def __init__(self, line: Line, grant: Grant, publish: Publish) -> None:
        self.line, self.grant, self.publish = line, grant, publish
        self.confirm = Confirm([], {}, publish.ref, publish.refs)
        self.left = len(publish.batch.keys)
        self._awaited = 0
        line.unconfirmed += 1

    def taken(self, routed: list[int], *, awaits_commit: bool) -> None:
        self.confirm.routed += routed
        self.left -= len(routed)
        self._awaited += awaits_commit
        self._answer_if_done()

    def committed(self) -> None:
        self._awaited -= 1
        self._answer_if_done()

    def _answer_if_done(self) -> None:
        if not (self.left or self._awaited):
            self.line.unconfirmed -= 1
            self.line.answer(self.publish, self.confirm)
