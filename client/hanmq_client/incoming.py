"""A consumer's messages, from delivery until their ack is sent. No I/O.

Callers on any thread take from `buffer` and append to ledgers. The rest runs on the event loop.
"""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import count, groupby, repeat
from operator import itemgetter
from typing import Any

from hanmq.protocol import messages as m
from hanmq.protocol.batch import spans_of
from hanmq.protocol.content import decode_contents
from hanmq_client.message import Ledger, Message
from hanmq_client.prefetch import Prefetch

BUFFER_WEIGHT = 32 * 2**20
_IDS_PER_FRAME = 4096


class Incoming:
    def __init__(self, prefetch: int | None, wake: Callable[[], None]) -> None:
        self.buffer: deque[Message] = deque()
        self.prefetch = Prefetch(prefetch)
        self.ledgers: dict[str, Ledger] = {}
        """One for each queue that is consumed with acks."""
        self.received = 0
        self._wake = wake
        self._due: deque[Ledger] = deque()
        self._weights: deque[tuple[int, int]] = deque()
        self._weight = 0

    @property
    def crowded(self) -> bool:
        """Whether deliveries should pause. Prefetch counts messages, not bytes, and no listener's."""
        taken = self.received - len(self.buffer)
        while self._weights and self._weights[0][0] <= taken:
            self._weight -= self._weights.popleft()[1]
        return self._weight > BUFFER_WEIGHT

    def expect_acks(self, queue: str) -> None:
        self.ledgers.setdefault(queue, Ledger(queue, self._ledger_due))

    def deliver(self, delivery: m.Delivery, now: float) -> None:
        batch, ledger = delivery.batch, self.ledgers.get(delivery.queue)
        self.buffer.extend(
            map(
                Message,
                decode_contents(batch),
                batch.keys,
                repeat(delivery.queue),
                count(delivery.first),
                delivery.attempts or repeat(1),
                batch.all_dates() if batch.dates else repeat(batch.stamp),
                batch.headers or repeat(b""),
                repeat(ledger),
            )
        )
        self.received += len(batch.keys)
        weight = batch.measure()[1]
        self._weights.append((self.received, weight))
        self._weight += weight
        if ledger:
            self.prefetch.received(len(batch.keys), now)

    def forget(self, queue: str | None) -> None:
        """Drop the buffered messages that the broker has taken back: one queue's, or every queue's."""
        kept = []
        try:
            while True:
                message = self.buffer.popleft()
                if message._ledger is None or queue not in (None, message.queue):
                    kept.append(message)
                else:
                    self.prefetch.held = max(0, self.prefetch.held - 1)
        except IndexError:
            self.buffer.extend(kept)

    def settlements(self, now: float) -> Iterator[m.Ack | dict[str, Any]]:
        """What to send for the acks and nacks made since the last call."""
        for _ in range(len(self._due)):
            ledger = self._due.popleft()
            ledger.idle = True
            acks, nacks = ledger.acks[:], ledger.nacks[:]
            del ledger.acks[: len(acks)], ledger.nacks[: len(nacks)]
            self.prefetch.settled(len(acks) + len(nacks), now)
            spans = spans_of(acks)
            for start in range(0, len(spans), _IDS_PER_FRAME):
                yield m.Ack(ledger.queue, spans[start : start + _IDS_PER_FRAME])
            for (requeue, delay, error), run in groupby(nacks, itemgetter(1, 2, 3)):
                ids = [nack[0] for nack in run]
                yield {
                    "type": m.NACK,
                    "extend": ledger.queue,
                    "content": ids,
                    "requeue": requeue,
                    "delay": delay,
                    "error": error,
                }

    def _ledger_due(self, ledger: Ledger) -> None:
        if ledger.idle:
            ledger.idle = False
            self._due.append(ledger)
            self._wake()
