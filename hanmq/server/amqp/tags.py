"""A channel's delivery tags: which are yet to be acked, and whose messages they stand for."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence

from msgspec import Struct

from hanmq.broker import api
from hanmq.core.ranges import END, Ranges
from hanmq.protocol.amqp.errors import unmet
from hanmq.protocol.batch import Span, count_of, spans_of


class _Run(Struct):
    consumer: api.Consumer
    ids: Sequence[int]
    left: int


class Tags:
    def __init__(self) -> None:
        self.unacked = Ranges()
        self._next = 1
        self._firsts: list[int] = []
        self._runs: dict[int, _Run] = {}

    def give(self, consumer: api.Consumer | None, ids: Sequence[int]) -> int:
        """Tags for a delivery, which count up from the one returned."""
        first, self._next = self._next, self._next + len(ids)
        if consumer and not consumer.acks_itself:
            self.unacked.add(first, self._next)
            self._firsts.append(first)
            self._runs[first] = _Run(consumer, ids, len(ids))
        return first

    def claim(self, tag: int, *, multiple: bool) -> list[Span]:
        """Take tags out of the unacked ones."""
        if tag not in self.unacked and (tag or not multiple):
            raise unmet(f"unknown delivery tag {tag}")
        return self.unacked.remove(0, tag + 1 if tag else END) if multiple else self.unacked.remove(tag, tag + 1)

    def claim_each(self, tags: list[int]) -> list[Span] | None:
        """None, with nothing taken, unless each is unacked and named once."""
        spans = self.unacked.remove_all(spans_of(tags))
        if count_of(spans) == len(tags):
            return spans
        self.unacked.add_all(spans)
        return None

    def resolve(self, spans: Sequence[Span]) -> dict[api.Consumer, list[Span]]:
        """Forget claimed tags, and return the ids of their messages."""
        ids: dict[api.Consumer, list[int]] = {}
        done = []
        for start, end in spans:
            at = bisect_right(self._firsts, start) - 1
            for first in self._firsts[at : bisect_left(self._firsts, end, at)]:
                run = self._runs[first]
                ids.setdefault(run.consumer, []).extend(own := run.ids[max(0, start - first) : end - first])
                run.left -= len(own)
                if not run.left:
                    done.append(first)
        for first in reversed(done):
            del self._runs[first], self._firsts[bisect_left(self._firsts, first)]
        return {consumer: spans_of(own) for consumer, own in ids.items()}
