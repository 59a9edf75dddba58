"""The store interface: definitions by name, and records by number.

A record has a payload, written once, and a small entry that is replaced as its messages are acked.
The broker calls a store from one thread, one call at a time.
"""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from hanmq.protocol.errors import HanMQError

FORMAT_VERSION = 1
"""Covers the stores' tables and the bytes in them. docs/storage.md says how to change it."""


class StorageError(HanMQError):
    """The store cannot be trusted any further. The broker confirms nothing more."""


class StorageUnfit(StorageError):
    """Trying again cannot help: the data or the settings need a person."""


class StoreBusy(StorageError):
    """Another broker has the store."""

    def __init__(self, message: str, holder: str | None = None) -> None:
        super().__init__(message)
        self.holder = holder
        """In a cluster, that broker's `StoreOptions.holder`."""


class StorageFull(HanMQError):
    """There is no room, and the whole change was rolled back. The store is still usable."""


def check_format(found: int, where: str) -> None:
    if found > FORMAT_VERSION:
        raise StorageUnfit(
            f"{where} is in storage format {found}, and this HanMQ reads up to {FORMAT_VERSION}. Upgrade HanMQ."
        )


def kind_of(location: str) -> Literal["memory", "postgres", "class", "folder"]:
    if location == "memory":
        return "memory"
    if location.startswith(("postgresql://", "postgres://")):
        return "postgres"
    return "class" if re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_]\w*", location) else "folder"


@dataclass(frozen=True)
class StoreOptions:
    location: str = field(repr=False)
    """The `storage` setting. It may hold a password."""
    min_free_disk: int = 0
    cluster: str = "hanmq"
    holder: str = ""
    """How the other brokers of a cluster find this one."""
    allow_async_standby: bool = False

    @property
    def kind(self) -> Literal["memory", "postgres", "class", "folder"]:
        return kind_of(self.location)


@dataclass
class Snapshot:
    """Everything but the payloads."""

    definitions: dict[str, bytes]
    entries: dict[int, bytes]


@dataclass
class Change:
    definitions: dict[str, bytes | None] = field(default_factory=dict)
    """To add or replace; None deletes."""
    entries: dict[int, bytes] = field(default_factory=dict)
    """To add or replace."""
    payloads: dict[int, bytes] = field(default_factory=dict)
    """Those of new records, whose entries are in the same change."""
    removed: list[int] = field(default_factory=list)
    """Records to delete, entry and payload. None of them is also in `entries`."""

    def __bool__(self) -> bool:
        return bool(self.definitions or self.entries or self.removed)


class Store(ABC):
    durable = True
    """If false, every queue keeps its messages in memory and commits none."""
    lease: float | None = None
    """For a store that a cluster shares: seconds without a call after which another broker may take it."""
    epoch = 0
    """For a store that a cluster shares: how many times a broker has taken it."""

    def __init__(self, options: StoreOptions) -> None:
        self.options = options

    @abstractmethod
    def open(self) -> Snapshot:
        """Take the store for this broker alone, or raise `StoreBusy`."""

    @abstractmethod
    def commit(self, change: Change) -> None:
        """Apply all of a change or none, and return only once it would survive a power cut."""

    @abstractmethod
    def read(self, numbers: list[int]) -> dict[int, bytes]:
        """The payloads of these records. One that is missing or unreadable is left out."""

    @abstractmethod
    def close(self) -> None:
        """Let another broker have the store. It is also called after a failure, of `open` too."""

    def maintain(self) -> int:
        """Called every second, to give space back or renew a lease. Returns the bytes in use."""
        return 0

    def has_room(self) -> bool:
        """Asked every second after a `StorageFull`, until a small commit would fit again."""
        return True

    def admin_token(self, candidate: str) -> str:
        """The generated admin token; `candidate` is kept as it if there is none. Works unopened."""
        return candidate
