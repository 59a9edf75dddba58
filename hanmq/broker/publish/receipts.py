"""A publish on its way in, and the line in which one channel's publishes keep their order."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count

from msgspec import Struct

from hanmq.broker.persist.producers import Producer
from hanmq.core.access import Grant
from hanmq.protocol.batch import Batch
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Confirm, Publish

Answer = Callable[[Publish, Confirm], None]

_SERIALS = count()


class Line:
    __slots__ = ("_on_clear", "bar", "blocked", "serial", "unconfirmed", "waiting")

    def __init__(self, on_clear: Callable[[], None]) -> None:
        self._on_clear = on_clear
        self.unconfirmed, self.serial = 0, next(_SERIALS)
        self.waiting: deque[Receipt] | None = None
        """Those that could not be taken in at once."""
        self.blocked = False
        """A publish waits for room. Until it is clear, only acks and nacks should be passed on."""
        self.bar: Refused | None = None
        """Why a publish that is `in_order` was refused. All behind it are refused likewise."""

    def set_bar(self, error: Refused | None) -> None:
        self.bar = error

    def receipt(self, grant: Grant, publish: Publish, answer: Answer) -> Receipt:
        self.unconfirmed += 1
        confirm = Confirm([], {}, publish.ref, publish.refs)
        return Receipt(self, grant, publish, answer, confirm, len(publish.batch.keys))

    def hold(self, receipt: Receipt) -> None:
        self.waiting, self.blocked = deque() if self.waiting is None else self.waiting, True
        self.waiting.append(receipt)

    def clear(self) -> None:
        self.waiting, self.blocked = None, False
        self._on_clear()


class Receipt(Struct, eq=False):
    """It is answered once all its messages have been taken in, and no commit is awaited for them."""

    line: Line
    grant: Grant
    publish: Publish
    answer: Answer
    confirm: Confirm
    left: int
    awaited: int = 0
    producer: Producer | None = None
    numbers: Sequence[int] = ()
    resent: bool = False
    """Some of its numbers may have come before."""
    present: dict[tuple[object, int], bool] | None = None
    """By queue and id, whether messages whose `dedup_id` is past the window were found to be there."""

    def number(self, producer: Producer, numbers: Sequence[int]) -> None:
        """They ascend."""
        self.producer, self.numbers, self.resent = producer, numbers, numbers[0] < producer.seen
        if numbers[-1] >= producer.seen:
            producer.seen = numbers[-1] + 1
        if self.line.serial > producer.newest_line:
            producer.newest_line = self.line.serial

    def next_part(self, most: int) -> Batch:
        start = len(self.confirm.routed)
        return self.publish.batch.slice(start, start + most)

    def taken(self, routed: list[int], awaits_commit: bool) -> None:
        self.confirm.routed += routed
        self.left -= len(routed)
        self.awaited += 1
        if not awaits_commit:
            self.committed()

    def committed(self) -> None:
        self.awaited -= 1
        if not (self.left or self.awaited):
            self.line.unconfirmed -= 1
            self.answer(self.publish, self.confirm)
