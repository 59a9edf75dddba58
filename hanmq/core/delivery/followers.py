"""The readers of a stream. Each knows the ids that it is owed, as far as the stream has been searched for it.

One that has caught up is *live*: new messages find it by their keys, and it costs nothing while none match.
One that is owed too many runs of ids stops being live, and the stream is searched for it at its own pace.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Protocol

from hanmq.core.log.segment import Segment
from hanmq.core.ranges import END, Ranges
from hanmq.core.routing.exchanges import TopicExchange
from hanmq.protocol.batch import Span
from hanmq.protocol.bindings import Binding
from hanmq.protocol.reading import Keys

MOST_SPANS = 256


class Reader(Protocol):
    def notify(self) -> None:
        """There may be something to take."""

    def may_use(self, exchange: str) -> bool: ...


class Follower:
    __slots__ = ("keys", "reader", "searched", "unsent")

    def __init__(self, reader: Reader, keys: Keys, start: int) -> None:
        self.reader, self.keys = reader, keys
        self.unsent = Ranges()
        self.searched = start
        """Every match below this has been sent, or is in `unsent`. It is `END` while the follower is live."""

    @property
    def next_id(self) -> int:
        """It needs nothing below this."""
        return min(self.unsent.first, self.searched)

    def found(self, spans: Sequence[Span], searched: int) -> None:
        self.unsent.add_all(spans)
        self.searched = searched

    def offer(self, spans: Sequence[Span], first: int) -> None:
        """Some matches among new messages, which begin at the id `first`."""
        if self.searched == END:
            if self.unsent.span_count + len(spans) <= MOST_SPANS:
                self.unsent.add_all(spans)
            else:
                self.unsent.remove(first, END)
                self.searched = first
            self.reader.notify()

    def skip_to(self, id_: int) -> None:
        self.unsent.remove(0, id_)
        self.searched = max(self.searched, id_)

    def take(self, start: int, end: int, most: int) -> Sequence[int]:
        """The first ids that it is owed in a span, which begins with the first of all."""
        spans = self.unsent.within(start, end)
        ids = range(*spans[0]) if len(spans) == 1 else list(chain.from_iterable([range(*span) for span in spans]))
        ids = ids[:most]
        self.unsent.remove(self.unsent.first, ids[-1] + 1)
        return ids


class Followers:
    def __init__(self) -> None:
        self._by_pattern: dict[str, dict[Follower, None]] = {}
        self._patterns: TopicExchange[str] = TopicExchange()

    def __iter__(self) -> Iterator[Follower]:
        return iter({follower: None for group in self._by_pattern.values() for follower in group})

    def add(self, follower: Follower) -> None:
        for pattern in follower.keys:
            if pattern not in self._by_pattern:
                self._patterns.bind(Binding(key=pattern), pattern)
            self._by_pattern.setdefault(pattern, {})[follower] = None

    def remove(self, follower: Follower) -> None:
        for pattern in follower.keys:
            del self._by_pattern[pattern][follower]
            if not self._by_pattern[pattern]:
                del self._by_pattern[pattern]
                self._patterns.unbind(Binding(key=pattern), pattern)

    def has_company(self, follower: Follower) -> bool:
        """Whether others are likely to be sent the same."""
        return len(self._by_pattern[follower.keys[0]]) > 1

    def offer(self, segments: list[Segment]) -> None:
        if not self._by_pattern:
            return
        matches: defaultdict[str, Ranges] = defaultdict(Ranges)
        for segment in segments:
            assert segment.batch is not None
            routes = self._patterns.route(segment.batch)
            if routes.count(routes[0]) == len(routes):
                for pattern in routes[0]:
                    matches[pattern].add(segment.first, segment.end)
                continue
            for id_, route in enumerate(routes, segment.first):
                for pattern in route:
                    matches[pattern].add(id_, id_ + 1)
        for pattern, ids in matches.items():
            spans = list(ids)
            for follower in self._by_pattern[pattern]:
                follower.offer(spans, segments[0].first)
