"""A consumer's messages, from delivery until their ack is sent.

Callers on any thread take from `buffer` and append to ledgers. The rest is for one caller at a time.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from itertools import count, groupby, repeat
from operator import itemgetter
from typing import Any

from hanmq.protocol import messages as m
from hanmq.protocol.batch import OVERHEAD, Batch, spans_of
from hanmq.protocol.content import decode_contents
from hanmq_client.session.message import Ids, Ledger, Message, Parcel
from hanmq_client.session.prefetch import Prefetch

BUFFER_WEIGHT = 32 * 2**20


class Incoming:
    def __init__(self, prefetch: int | None, decode: Callable[[bytes], Any], wake: Callable[[bool], None]) -> None:
        self.buffer: deque[Message] = deque()
        self.prefetch = Prefetch(prefetch)
        self.ledgers: dict[str, Ledger] = {}
        """One for each queue that is consumed with acks."""
        self.received = 0
        self._decode, self._wake = decode, wake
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
        batch, ids, ledger = delivery.batch, delivery.all_ids(), self.ledgers.get(delivery.queue)
        place_of = dict(zip(ids, count())).__getitem__ if delivery.ids and batch.extras else ids.index
        parcel = Parcel(self._decode, delivery.subscription or delivery.queue, batch.extras, place_of)
        self.buffer.extend(
            map(
                Message,
                decode_contents(batch, self._decode),
                batch.keys,
                repeat(delivery.queue),
                ids,
                delivery.attempts or repeat(1),
                batch.all_dates() if batch.dates else repeat(batch.stamp),
                batch.headers or repeat(b""),
                repeat(parcel),
                repeat(ledger),
            )
        )
        self.received += len(batch.keys)
        weight = delivery.size + OVERHEAD * len(batch.keys)
        self._weights.append((self.received, weight))
        self._weight += weight
        if ledger:
            for span in (
                spans_of(delivery.ids) if delivery.ids else [(delivery.first, delivery.first + len(batch.keys))]
            ):
                ledger.held.mark(*span, present=True)
            self.prefetch.received(len(batch.keys), now)

    def forget(self, queues: Collection[str], labels: Collection[str] = ()) -> None:
        """Drop the buffered messages that the broker takes back from these queues. A listener keeps its own.

        Those of `labels` go too, as they can be read again.
        """
        acking = {queue for queue in queues if queue in self.ledgers}
        for queue in acking:
            self.ledgers[queue].held = Ids()
        kept = []
        with suppress(IndexError):
            while acking or labels:
                message = self.buffer.popleft()
                if message.queue in acking:
                    self.prefetch.held = max(0, self.prefetch.held - 1)
                elif message.subscription not in labels:
                    kept.append(message)
        self.buffer.extend(kept)

    def nack_taken(self, error: str) -> None:
        """Nack all that callers have taken from the buffer and not settled."""
        buffered = {(message.queue, message.id) for message in self.buffer.copy()}
        for queue, ledger in self.ledgers.items():
            taken = set(ledger.held).difference(ledger.acks, [nack[0] for nack in ledger.nacks])
            if nacks := [(id_, True, None, error, True) for id_ in sorted(taken) if (queue, id_) not in buffered]:
                ledger.nacks += nacks
                self._ledger_due(ledger)

    @property
    def has_settlements(self) -> bool:
        return bool(self._due)

    def settlements(self, now: float, per_frame: int) -> Iterator[m.Ack | dict[str, Any] | Batch]:
        """What to send for the replies, acks and nacks made since the last call."""
        for _ in range(len(self._due)):
            # Each is let go of last, so that Ctrl-C in the middle sends it twice rather than never.
            ledger = self._due[0]
            ledger.idle = True
            acks, nacks = ledger.acks[:], ledger.nacks[:]
            if replies := ledger.replies[:]:
                addresses, bodies, kinds = zip(*replies)
                yield Batch([*addresses], [*bodies], bytes(kinds))
            spans = spans_of(acks)
            for start in range(0, len(spans), per_frame):
                yield m.Ack(ledger.queue, spans[start : start + per_frame])
            for (requeue, delay, error, failed), run in groupby(nacks, itemgetter(1, 2, 3, 4)):
                ids = [nack[0] for nack in run]
                spans += spans_of(ids)
                fields = {"type": m.NACK, "extend": ledger.queue, "requeue": requeue, "delay": delay, "error": error}
                fields |= {} if failed else {"failed": False}
                for start in range(0, len(ids), per_frame):
                    yield {**fields, "content": ids[start : start + per_frame]}
            for start, end in spans:
                ledger.held.mark(start, end, present=False)
            self.prefetch.settled(len(acks) + len(nacks), now)
            del ledger.acks[: len(acks)], ledger.nacks[: len(nacks)], ledger.replies[: len(replies)]
            self._due.popleft()

    def _ledger_due(self, ledger: Ledger) -> None:
        if ledger.idle:
            ledger.idle = False
            self._due.append(ledger)
            self._wake(self.prefetch.held == 1)
