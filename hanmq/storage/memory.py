"""A store that keeps nothing beyond the process."""

from heapq import nsmallest
from typing import Any

from hanmq.storage.base import Change, Row, Store, StoreOptions


class MemoryStore(Store):
    durable = False

    def __init__(self, options: StoreOptions) -> None:
        super().__init__(options)
        self.rows: dict[bytes, bytes] = {}
        self.payloads: dict[int, bytes] = {}

    def open(self) -> None:
        pass

    def commit(self, change: Change) -> None:
        _apply(change.rows, self.rows)
        _apply(change.payloads, self.payloads)

    def scan(self, start: bytes, end: bytes, limit: int) -> list[Row]:
        return nsmallest(limit, [row for row in self.rows.items() if start <= row[0] < end])

    def read(self, numbers: list[int]) -> dict[int, bytes]:
        return {number: self.payloads[number] for number in numbers if number in self.payloads}

    def close(self) -> None:
        pass


def _apply(changes: dict[Any, bytes | None], table: dict[Any, bytes]) -> None:
    for key, data in changes.items():
        if data is None:
            table.pop(key, None)
        else:
            table[key] = data
