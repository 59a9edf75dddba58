"""The store interface: small rows in the order of their keys, and payloads by number.

The broker calls a store from one thread, one call at a time.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from hanmq.protocol.errors import HanMQError

FORMAT_VERSION = 2
"""Covers the stores' tables and the bytes in them. docs/storage.md says how to change it."""

# A store shows what it holds in format 1 as rows, which the broker then converts: a definition
# under this and its name, and an entry under that and its number in 20 digits.
OLD_DEFINITION, OLD_ENTRY = b"1d", b"1e"

Row = tuple[bytes, bytes]
_PAGE_ROWS = 4096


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
            " If no later release has used it, it is damaged: restore a backup."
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
    may_convert: bool = True
    """Whether a cluster may be taken from format 1, which shuts out the brokers that know no other."""

    @property
    def kind(self) -> Literal["memory", "postgres", "class", "folder"]:
        return kind_of(self.location)


@dataclass(slots=True)
class Change:
    rows: dict[bytes, bytes | None] = field(default_factory=dict)
    """To add or replace; None deletes. A key has 1 to 64 bytes."""
    payloads: dict[int, bytes | None] = field(default_factory=dict)
    """The same, by a number below 2^63."""
    grows: bool = False
    """It brings new messages, and does not only move or remove some, so `min_free_disk` applies."""
    mark: bytes = b""
    """Up to 64 bytes for `last_mark`."""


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
    def open(self) -> None:
        """Take the store for this broker alone, or raise `StoreBusy`."""

    @abstractmethod
    def commit(self, change: Change) -> None:
        """Apply all of a change or none, and return only once it would survive a power cut."""

    @abstractmethod
    def scan(self, start: bytes, end: bytes, limit: int) -> list[Row]:
        """The first `limit` rows with keys from `start` up to, but without, `end`, compared byte by byte."""

    @abstractmethod
    def read(self, numbers: list[int]) -> dict[int, bytes]:
        """These payloads. One that is missing or unreadable is left out."""

    @abstractmethod
    def close(self) -> None:
        """Let another broker have the store. It is also called after a failure, of `open` too."""

    def last_mark(self) -> bytes:
        """The `mark` of a commit that has returned, as late a one as is known, kept apart from the data.

        It shows the broker if the data has fallen back to an earlier commit.
        """
        return b""

    def maintain(self) -> int:
        """Called every second, to give space back or renew a lease. Returns the bytes in use."""
        return 0

    def has_room(self) -> bool:
        """Asked every second after a `StorageFull`, until a small commit would fit again."""
        return True

    def admin_token(self, candidate: str) -> str:
        """The generated admin token; `candidate` is kept as it if there is none. Works unopened."""
        return candidate


def rows_under(store: Store, prefix: bytes) -> Iterator[Row]:
    """Every row whose key begins with some bytes, read a page at a time."""
    start, end = prefix, prefix + b"\xff" * 64
    while rows := store.scan(start, end, _PAGE_ROWS):
        yield from rows
        if len(rows) < _PAGE_ROWS:
            return
        start = rows[-1][0] + b"\0"
