"""Dead letters by cause: the queue that they left, the reason and the error.

A queue's letters are read once, when somebody first asks. After that only new ones are, and each costs two bytes.
"""

import asyncio
import re
from array import array
from collections import Counter
from hashlib import blake2b
from typing import Any, NamedTuple

from hanmq.broker.admin.selection import Found, Selection, walk
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.core.log.segment import FRONT, MAIN, Origin
from hanmq.protocol.batch import NO_EXTRAS
from hanmq.protocol.errors import Refused

_EXACT, _ALIKE, _MOST_CAUSES = 20, 50, 2000
"""Past so many errors for one queue and reason, their numbers are ignored; and then all of their text."""
_BLOCK = 256
_LONGEST_ERROR = 200
_RECOUNT_PERIOD = 5.0
_NUMBERS = re.compile(r"\b[0-9a-fA-F-]*\d[0-9a-fA-F-]*\b|\d+")
_OTHERS = "…"


Cause = tuple[str, str, str]
_NO_LETTER = ("", "", "")


def _key_of(cause: Cause) -> str:
    return blake2b(repr(cause).encode(), digest_size=8).hexdigest()


def _gist(error: str) -> str:
    """A traceback ends with its cause."""
    return (error.rstrip().rpartition("\n")[2].strip() if "\n" in error else error)[:_LONGEST_ERROR]


class Census:
    def __init__(self, services: Services, queue: Queue) -> None:
        self._services, self._runtime, self._queue = services, services.runtime, queue
        self._counting: asyncio.Task[None] | None = None
        self._start_over()
        queue.log.on_remove = self._remove

    def _start_over(self) -> None:
        self._next_id, self._began = 0, self._runtime.tick()
        self._numbers: dict[Cause, int] = {_NO_LETTER: 1}
        self._kinds: Counter[Origin] = Counter()
        self._counts: Counter[int] = Counter()
        self._blocks: dict[int, array[int]] = {}
        """The number of each id's cause, or 0."""

    @property
    def counting(self) -> bool:
        return self._counting is not None and not self._counting.done()

    async def catch_up(self, timeout: float | None) -> None:
        if not self.counting:
            self._counting = self._runtime.spawn(self._count())
        assert self._counting
        await asyncio.wait([self._counting], timeout=timeout)

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"queue": self._queue.name, **dict(zip(("from", "reason", "error"), cause))}
            | {"count": self._counts[number], "cause": _key_of(cause)}
            for cause, number in sorted(self._numbers.items())
            if self._counts[number] and cause != _NO_LETTER
        ]

    def members(self, key: str) -> Members:
        return Members(
            self._blocks, next((number for cause, number in self._numbers.items() if _key_of(cause) == key), -1)
        )

    async def _count(self) -> None:
        log = self._queue.log
        # One that a consumer has had retried has left MAIN, and is found again only by a new count.
        astray = self._next_id == log.tail.next_id and self._counts.total() != log.count
        if not log.count or (astray and self._runtime.tick() - self._began > _RECOUNT_PERIOD):
            self._start_over()
        end = log.tail.next_id
        if self._queue.inlet.expected:  # ids are given as a commit begins, and their messages enter as it ends
            await self._services.journal.sync()
        try:
            await walk(Selection(self._queue, log.present.within, self._next_id, end), self._visit, payloads_from=MAIN)
        except Refused:  # it has been deleted
            return
        self._next_id = end

    async def _visit(self, found: Found) -> None:
        for segment, spans in found:
            for span in spans:
                errors = (segment.messages(*span).extras or NO_EXTRAS).errors or [""] * (span[1] - span[0])
                known = {error: self._number(segment.origin, error) for error in dict.fromkeys(errors)}
                numbers = array("H", map(known.__getitem__, errors))
                if segment.first < FRONT:
                    self._set(span[0], numbers)
                else:
                    for id_, number in zip(segment.ids(*span), numbers):
                        self._set(id_, array("H", [number]))

    def _number(self, origin: Origin | None, error: str) -> int:
        if origin is None:
            return self._numbers[_NO_LETTER]
        numbers, kinds, where = self._numbers, self._kinds[origin], (origin.queue, origin.reason)
        exact = (*where, error := _gist(error))
        cause = exact if kinds < _EXACT or exact in numbers else (*where, _NUMBERS.sub("…", error))
        if cause not in numbers and kinds >= _ALIKE:
            cause = (*where, _OTHERS)
        if cause not in numbers and len(numbers) >= _MOST_CAUSES:
            cause = (_OTHERS, origin.reason, _OTHERS)
        if cause not in numbers:
            self._kinds[origin] += 1
            numbers[cause] = len(numbers) + 1
        return numbers[cause]

    def _remove(self, start: int, end: int) -> None:
        if start < FRONT:
            self._set(start, array("H", bytes(2 * (end - start))))

    def _set(self, first: int, numbers: array[int]) -> None:
        for index in range(first // _BLOCK, (first + len(numbers) - 1) // _BLOCK + 1):
            low, high = max(first, index * _BLOCK), min(first + len(numbers), (index + 1) * _BLOCK)
            block, place = self._blocks.setdefault(index, _EMPTY[:]), slice(low % _BLOCK, (high - 1) % _BLOCK + 1)
            old, block[place] = Counter(block[place]), numbers[low - first : high - first]
            self._counts.subtract(old)
            self._counts.update(block[place])
            if block == _EMPTY:
                del self._blocks[index]
        del self._counts[0]


_EMPTY = array("H", bytes(2 * _BLOCK))


class Members(NamedTuple):
    """The ids of one cause's letters."""

    blocks: dict[int, array[int]]
    number: int

    def has(self, id_: int) -> bool:
        return self.blocks.get(id_ // _BLOCK, _EMPTY)[id_ % _BLOCK] == self.number

    def may_overlap(self, start: int, end: int) -> bool:
        indices = range(start // _BLOCK, (end - 1) // _BLOCK + 1)
        return len(indices) > len(self.blocks) or any(self.number in self.blocks.get(index, ()) for index in indices)


class Causes:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._censuses: dict[Queue, Census] = {}

    def of(self, queue: Queue) -> Census:
        if queue not in self._censuses:
            self._censuses = {other: census for other, census in self._censuses.items() if not other.deleted}
            self._censuses[queue] = Census(self._services, queue)
        return self._censuses[queue]
