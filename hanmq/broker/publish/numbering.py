"""A channel's hold on the producer that it has named, under whose numbers its messages are stored once."""

from collections.abc import Sequence
from operator import lt
from typing import Any

from hanmq.broker.persist.producers import Producer, Producers, producer_key
from hanmq.broker.publish.receipts import Receipt
from hanmq.core.access import Grant
from hanmq.protocol.messages import Publish


class Numbering:
    __slots__ = ("_grant", "_name", "_producer", "_producers")

    def __init__(self, producers: Producers, name: str) -> None:
        self._producers, self._name = producers, name
        self._grant: Grant | None = None
        self._producer: Producer | None = None

    def number(self, receipt: Receipt) -> None:
        publish, producer = receipt.publish, self._producer
        if numbers := range(first, first + receipt.left) if (first := publish.number) else _refs_as_numbers(publish):
            receipt.number(
                producer if producer and receipt.grant is self._grant else self._hold(receipt.grant), numbers
            )
            if publish.answered:
                self.note_answered(receipt.grant, publish.answered)

    def note_answered(self, grant: Grant, number: int) -> None:
        """No lower one will be sent again, so how those fared can be forgotten."""
        self._producers.accept(self._hold(grant), [(0, number)], commits=False)

    def let_go(self) -> None:
        if self._producer:
            self._producers.release(self._producer)
        self._producer = None

    def _hold(self, grant: Grant) -> Producer:
        """A producer belongs to its user."""
        if self._producer is None or grant is not self._grant:
            self.let_go()
            self._grant, self._producer = grant, self._producers.hold(producer_key(grant.user, self._name))
        return self._producer


def _refs_as_numbers(publish: Publish) -> Sequence[int]:
    refs: Any = publish.refs
    if publish.request or not refs or set(map(type, refs)) != {int}:
        return ()
    return refs if refs[0] >= 0 and refs[-1] < 2**53 and all(map(lt, refs, refs[1:])) else ()
