"""Picks from stored messages those that a reader of a stream asks for, and may read.

An index lists a segment under the *terms* of its keys: a hash of the first word, of the first two, and so on.
A pattern is looked up by the term of its words before any wildcard.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress, takewhile
from zlib import crc32

from hanmq.core.routing.topics import TopicTree
from hanmq.protocol.batch import Batch
from hanmq.protocol.reading import Keys

EVERY_TERM = 0
"""The term of no words, which every key has."""
_INDEXED_WORDS = 6


@lru_cache(16384)
def terms_of(key: str) -> list[int]:
    terms = [EVERY_TERM]
    for word in key.encode().split(b".", _INDEXED_WORDS)[:_INDEXED_WORDS] if key else ():
        terms.append(crc32(word + b".", terms[-1]))
    return terms


def permitted(batch: Batch, first: int, ids: Sequence[int], may_use: Callable[[str], bool]) -> Sequence[int]:
    """Those that came by an exchange which the reader may use. The batch begins at the id `first`."""
    if not (batch.extras and (exchanges := batch.extras.exchanges)):
        return ids
    closed = {name for name in set(exchanges) if not may_use(name)}
    return [id_ for id_ in ids if exchanges[id_ - first] not in closed] if closed else ids


class Selector:
    """It remembers the keys that it has seen, so one serves a bounded number of segments."""

    def __init__(self, keys: Keys, may_use: Callable[[str], bool]) -> None:
        self._may_use, self._every_key = may_use, "#" in keys
        self._tree: TopicTree[None] = TopicTree()
        self._matching, self._seen, self.terms = set[str](), set[str](), set[int]()
        beginnings = []
        for pattern in keys:
            beginning = ".".join(takewhile(lambda word: word not in ("*", "#"), pattern.split(".")))
            self.terms.add(terms_of(beginning)[-1])
            if beginning == pattern:
                self._matching.add(pattern)
            else:
                beginnings.append(beginning)
                self._tree.add(pattern, None)
        self._beginnings = tuple(beginnings)

    def select(self, batch: Batch, first: int, start: int, end: int) -> Sequence[int]:
        """Among the ids from `start` up to `end`, in a batch that begins at the id `first`."""
        ids: Sequence[int] = range(start, end)
        if not self._every_key:
            keys = batch.keys[start - first : end - first]
            if self._beginnings:
                self._seen |= (new := set(keys) - self._seen)
                self._matching |= {key for key in new if key.startswith(self._beginnings) and self._tree.match(key)}
            ids = list(compress(ids, map(self._matching.__contains__, keys)))
        return permitted(batch, first, ids, self._may_use)
