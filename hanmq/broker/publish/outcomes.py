"""Tells each receipt what became of its messages, now or once their commit has ended."""

from collections.abc import Sequence

from msgspec import Struct

from hanmq.broker.persist.producers import Producers
from hanmq.broker.publish.receipts import Receipt
from hanmq.broker.publish.repeats import Repeat
from hanmq.broker.queues.queue import Queue
from hanmq.broker.topology.shares import Route
from hanmq.protocol.batch import spans_of
from hanmq.protocol.errors import Refused

_NOT_STORED = Refused("storage_full", "The disk is full, and the message that this one repeats was not stored.")


class Outcome(Struct):
    """Of one batch. Its messages are those of some receipts, in order."""

    routes: list[Route]
    refusals: dict[int, Refused]
    repeats: dict[int, Repeat]
    commits: bool
    waiting: set[Queue] | None
    """The queues that wait for the commit, unless all do."""
    awaiting: list[tuple[Receipt, int, int, int]] = []

    def tell(self, group: list[Receipt], routed: list[int], producers: Producers) -> None:
        routes, refusals, repeats, waiting = self.routes, self.refusals, self.repeats, self.waiting
        start, count = 0, len(routes)
        for index, repeat in repeats.items():
            routed[index] = 0 if index in refusals else repeat.routed
        for receipt in group:
            end, shift = min(count, start + receipt.left), len(receipt.confirm.routed) - start
            awaits = self.commits and (waiting is None or not all(map(waiting.isdisjoint, routes[start:end])))
            if refusals or repeats:
                awaits |= self._tell_exceptions(receipt, shift, start, end)
            if receipt.producer and (spans := self._accepted(receipt.numbers, shift, start, end)):
                producers.accept(receipt.producer, spans, commits=awaits)
            if awaits:
                self.awaiting.append((receipt, shift, start, end))
            receipt.taken(routed[start:end], awaits)
            start = end

    def committed(self, error: Refused | None, *, full: bool) -> None:
        """`full` says that this commit, or the one before, may have been refused."""
        routes, waiting = self.routes, self.waiting
        for receipt, shift, start, end in self.awaiting:
            for index in range(start, end) if error or (full and self.repeats) else ():
                repeat = None if index in self.refusals else self.repeats.get(index)
                lost = error and routes[index] and (waiting is None or not waiting.isdisjoint(routes[index]))
                if lost or (repeat and not repeat.first_is_stored(receipt, index + shift)):
                    receipt.confirm.routed[index + shift] = 0
                    receipt.confirm.refusals[index + shift] = error or _NOT_STORED
                    receipt.line.set_bar(error if receipt.publish.in_order else None)
            receipt.committed()

    def _tell_exceptions(self, receipt: Receipt, shift: int, start: int, end: int) -> bool:
        """Returns whether it has repeats."""
        confirm, own = receipt.confirm, range(start, end)
        confirm.refusals |= {shift + index: self.refusals[index] for index in own if index in self.refusals}
        repeats = [index for index in own if index in self.repeats and index not in self.refusals]
        if duplicates := [shift + index for index in repeats if self.repeats[index].duplicate]:
            confirm.duplicates = (confirm.duplicates or []) + duplicates
        return bool(repeats)

    def _accepted(self, numbers: Sequence[int], shift: int, start: int, end: int) -> list[tuple[int, int]]:
        """A message that was refused, or entered nowhere as a repeat, is judged afresh if it is sent again."""
        first, last = numbers[start + shift], numbers[end - 1 + shift]
        if last - first < end - start and not (self.refusals or self.repeats):
            return [(first, last + 1)]
        left_out = self.refusals.keys() | {index for index in self.repeats if not self.routes[index]}
        return spans_of([numbers[index + shift] for index in range(start, end) if index not in left_out])
