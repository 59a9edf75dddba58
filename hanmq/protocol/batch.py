"""The batch: messages as columns. Codecs, queues, the store and clients all pass it whole."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from operator import itemgetter
from typing import Any

import msgspec

# Kinds of content. A text body is UTF-8, and a JSON body is its source text, unparsed.
BYTES, TEXT, JSON = 0, 1, 2

# What a message costs in memory beside its content: two objects and their list slots.
OVERHEAD = 128

Span = tuple[int, int]
"""Message ids from the first up to, but without, the second."""


class Batch(msgspec.Struct, array_like=True, gc=False):
    """Never changed once it is shared. Dates and headers are JSON source text, empty for none."""

    keys: list[str]
    bodies: list[bytes]
    kinds: bytes
    dates: list[bytes] | None = None
    headers: list[bytes] | None = None
    stamp: bytes = b""
    """The date of the messages that have none of their own."""

    def __len__(self) -> int:
        return len(self.keys)

    def measure(self) -> tuple[int, int]:
        """The size of the content, and the weight: about how much memory the whole batch takes."""
        size = sum(map(len, self.bodies))
        weight = size + len("".join(self.keys)) + OVERHEAD * len(self.keys)
        for column in (self.dates, self.headers):
            if column:
                weight += sum(map(len, column))
        return size, weight

    def all_dates(self) -> list[bytes]:
        if self.dates is None:
            return [self.stamp] * len(self)
        return [date or self.stamp for date in self.dates]

    def all_headers(self) -> list[bytes]:
        return self.headers or [b""] * len(self)

    def slice(self, start: int, end: int) -> "Batch":
        if start == 0 and end >= len(self.keys):
            return self
        return self._select(itemgetter(slice(start, end)))

    def pick(self, indices: Sequence[int]) -> "Batch":
        """The messages at these ascending positions."""
        if indices[-1] - indices[0] == len(indices) - 1:
            return self.slice(indices[0], indices[-1] + 1)
        getter = itemgetter(*indices)
        return self._select(lambda column: list(getter(column)))

    def split(self, most: int) -> Iterator["Batch"]:
        """Cut into batches that weigh about `most` at the most, or hold one message."""
        columns: list[list[Any]] = [column for column in (self.keys, self.bodies, self.headers) if column]
        weights = map(sum, zip(*(map(len, column) for column in columns)))
        totals = [0, *accumulate(map(OVERHEAD.__add__, weights))]
        start = 0
        while start < len(self):
            end = max(start + 1, bisect_right(totals, totals[start] + most) - 1)
            yield self.slice(start, end)
            start = end

    def _select(self, select: Callable[[Any], Any]) -> "Batch":
        return Batch(
            select(self.keys),
            select(self.bodies),
            bytes(select(self.kinds)),
            self.dates and select(self.dates),
            self.headers and select(self.headers),
            self.stamp,
        )


def join(parts: Sequence[Batch], stamp: bytes = b"") -> Batch:
    """One batch of all these messages. Those with neither a date nor a stamp get `stamp`."""
    if len(parts) == 1:
        return msgspec.structs.replace(parts[0], stamp=parts[0].stamp or stamp)
    joined = Batch([], [], b"".join([part.kinds for part in parts]), stamp=stamp)
    dated = headed = False
    for part in parts:
        joined.keys += part.keys
        joined.bodies += part.bodies
        dated = dated or bool(part.dates or part.stamp)
        headed = headed or bool(part.headers)
    if dated:
        joined.dates = list(chain.from_iterable(map(Batch.all_dates, parts)))
    if headed:
        joined.headers = list(chain.from_iterable(map(Batch.all_headers, parts)))
    return joined


def spans_of(ids: list[int]) -> list[Span]:
    """These ids as the fewest spans, in ascending order."""
    ids = sorted(ids)
    if not ids:
        return []
    if ids[-1] - ids[0] < len(ids) and ids == list(range(ids[0], ids[-1] + 1)):
        return [(ids[0], ids[-1] + 1)]
    spans = []
    start = last = ids[0]
    for current in ids:
        if current > last + 1:
            spans.append((start, last + 1))
            start = current
        last = current
    return [*spans, (start, last + 1)]


def count_of(spans: Iterable[Span]) -> int:
    return sum([end - start for start, end in spans])
