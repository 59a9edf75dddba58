"""The batch: messages as columns. Codecs, queues, the store and clients all pass it whole."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from math import inf
from operator import attrgetter, itemgetter
from typing import Any

import msgspec
from msgspec.structs import replace

# Kinds of content. A text body is UTF-8, and a JSON body is its source text, unparsed.
BYTES, TEXT, JSON = 0, 1, 2

# What a message costs in memory beside its content: two objects and their list slots.
OVERHEAD = 128

Span = tuple[int, int]
"""Ids, or positions in a log, from the first up to, but without, the second."""


class Extras(msgspec.Struct, omit_defaults=True, gc=False):
    """The columns that most batches lack. Each is None, or has a value for every message."""

    ttls: list[float] | None = None
    delays: list[float] | None = None
    ats: list[float] | None = None
    """When it is to be ready, in place of a delay."""
    dedup_ids: list[str] | None = None
    groups: list[str] | None = None
    # The broker adds the rest.
    expiries: list[float] | None = None
    dues: list[float] | None = None
    ids: list[int] | None = None
    failures: list[int] | None = None
    last_listeners: list[int] | None = None
    """Of a retry: the listeners up to this serial number have had the message."""
    errors: list[str] | None = None
    attempts: list[int] | None = None
    """Of a dead letter, as `errors` is: how many attempts failed where it came from."""
    users: list[str] | None = None
    """The `sub` of the publisher's JWT."""
    exchanges: list[str] | None = None
    """The named exchange that it came by."""
    reply_tos: list[str] | None = None
    """A batch that has these holds requests only."""
    properties: list[bytes] | None = None
    """As they came over AMQP."""
    deaths: list[int] | None = None
    """1 if the `x-death` among those was written here."""

    def columns(self) -> tuple[list[Any] | None, ...]:
        return msgspec.structs.astuple(self)

    def texts(self) -> list[list[Any]]:
        """The columns of text and bytes."""
        return [column for column in _TEXTS_OF(self) if column]


_TEXTS = ("dedup_ids", "groups", "errors", "users", "exchanges", "reply_tos", "properties")
_TEXTS_OF = attrgetter(*_TEXTS)
_BLANK: dict[str, object] = dict.fromkeys(_TEXTS, "") | {"properties": b"", "ttls": inf, "expiries": inf}
_BLANKS = [_BLANK.get(name, 0) for name in Extras.__struct_fields__]
_CELL_WEIGHT = 40
NO_EXTRAS = Extras()


class Batch(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """Never changed once it is shared. Dates and headers are JSON source text, empty for none."""

    keys: list[str]
    bodies: list[bytes]
    kinds: bytes
    dates: list[bytes] | None = None
    headers: list[bytes] | None = None
    stamp: bytes = b""
    """The date of the messages that have none of their own."""
    extras: Extras | None = None

    def __len__(self) -> int:
        return len(self.keys)

    def measure(self) -> tuple[int, int]:
        """The size of the content, and the weight: about how much memory the whole batch takes."""
        size = sum(map(len, self.bodies))
        weight = size + len("".join(self.keys)) + OVERHEAD * len(self.keys)
        if self.dates:
            weight += sum(map(len, self.dates))
        if self.headers:
            weight += sum(map(len, self.headers))
        if extras := self.extras:
            weight += _CELL_WEIGHT * sum(map(len, filter(None, extras.columns())))
            weight += sum(map(len, chain.from_iterable(extras.texts())))
        return size, weight

    def all_dates(self) -> list[bytes]:
        if self.dates is None:
            return [self.stamp] * len(self)
        return [date or self.stamp for date in self.dates]

    def all_headers(self) -> list[bytes]:
        return self.headers or [b""] * len(self)

    def with_extras(self, **columns: list[Any] | None) -> Batch:
        extras = replace(self.extras or NO_EXTRAS, **columns)
        return replace(self, extras=extras if any(extras.columns()) else None)

    def slice(self, start: int, end: int) -> Batch:
        if start == 0 and end >= len(self.keys):
            return self
        dates, headers, extras = self.dates, self.headers, self.extras
        return Batch(
            self.keys[start:end],
            self.bodies[start:end],
            self.kinds[start:end],
            dates and dates[start:end],
            headers and headers[start:end],
            self.stamp,
            extras and Extras(*[column and column[start:end] for column in extras.columns()]),
        )

    def pick(self, indices: Sequence[int]) -> Batch:
        """The messages at these ascending positions."""
        if indices[-1] - indices[0] == len(indices) - 1:
            return self.slice(indices[0], indices[-1] + 1)
        return self.reordered(indices)

    def reordered(self, indices: Sequence[int]) -> Batch:
        """The messages at two or more positions."""
        get, extras = itemgetter(*indices), self.extras
        return Batch(
            list(get(self.keys)),
            list(get(self.bodies)),
            bytes(get(self.kinds)),
            self.dates and list(get(self.dates)),
            self.headers and list(get(self.headers)),
            self.stamp,
            extras and Extras(*[column and list(get(column)) for column in extras.columns()]),
        )

    def split(self, most: int) -> Iterator[Batch]:
        """Cut into batches that weigh about `most` at the most, or hold one message."""
        columns: list[Any] = [column for column in (self.keys, self.bodies, self.headers) if column]
        columns += (self.extras or NO_EXTRAS).texts()
        weights = map(sum, zip(*(map(len, column) for column in columns)))
        totals = [0, *accumulate(map(OVERHEAD.__add__, weights))]
        start = 0
        while start < len(self):
            end = max(start + 1, bisect_right(totals, totals[start] + most) - 1)
            yield self.slice(start, end)
            start = end


def join(parts: Sequence[Batch], stamp: bytes = b"") -> Batch:
    """One batch of all these messages. Those with neither a date nor a stamp get `stamp`."""
    if len(parts) == 1:
        return parts[0] if parts[0].stamp or not stamp else replace(parts[0], stamp=stamp)
    joined = Batch([], [], b"".join([part.kinds for part in parts]), stamp=stamp or parts[0].stamp)
    dated = headed = extended = False
    for part in parts:
        joined.keys += part.keys
        joined.bodies += part.bodies
        if part.dates or (part.stamp and part.stamp != joined.stamp):
            dated = True
        if part.headers:
            headed = True
        if part.extras:
            extended = True
    if dated:
        joined.dates = list(chain.from_iterable(map(Batch.all_dates, parts)))
    if headed:
        joined.headers = list(chain.from_iterable(map(Batch.all_headers, parts)))
    if extended:
        counts, each = [len(part.keys) for part in parts], [(part.extras or NO_EXTRAS).columns() for part in parts]
        joined.extras = Extras(*[joined_column(columns, counts, blank) for columns, blank in zip(zip(*each), _BLANKS)])
    return joined


def joined_column(columns: Sequence[list[Any] | None], counts: Sequence[int], blank: object) -> list[Any] | None:
    if not any(columns):
        return None
    return list(chain.from_iterable([column or [blank] * count for column, count in zip(columns, counts)]))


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
    count = 0
    for start, end in spans:
        count += end - start
    return count
