"""A store that keeps nothing beyond the process."""

from hanmq.storage.base import Change, Snapshot, Store, StoreOptions


class MemoryStore(Store):
    durable = False

    def __init__(self, options: StoreOptions) -> None:
        super().__init__(options)
        self._definitions: dict[str, bytes] = {}
        self._entries: dict[int, bytes] = {}
        self._payloads: dict[int, bytes] = {}

    def open(self) -> Snapshot:
        return Snapshot(dict(self._definitions), dict(self._entries))

    def commit(self, change: Change) -> None:
        for name, definition in change.definitions.items():
            if definition is None:
                self._definitions.pop(name, None)
            else:
                self._definitions[name] = definition
        self._entries |= change.entries
        self._payloads |= change.payloads
        for number in change.removed:
            self._entries.pop(number, None)
            self._payloads.pop(number, None)

    def read(self, numbers: list[int]) -> dict[int, bytes]:
        return {number: self._payloads[number] for number in numbers if number in self._payloads}

    def close(self) -> None:
        pass
