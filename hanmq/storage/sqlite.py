"""The default store: one SQLite database in a folder, synced at every commit.

One connection does every write and checkpoint, as SQLite up to 3.51.2 can corrupt a WAL database
otherwise. It is opened at the first commit, so a start that is refused leaves the files untouched.
"""

import errno
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from itertools import chain
from pathlib import Path

from hanmq.storage.base import (
    FORMAT_VERSION,
    Change,
    Snapshot,
    StorageError,
    StorageFull,
    StorageUnfit,
    Store,
    StoreOptions,
    check_format,
)
from hanmq.storage.folder import RESERVE_BYTES, Folder, sync_directory

PAGE = 16384
# Under load the same pages are used again and again, and a checkpoint copies only the last of each.
_BUSY_LOG_BYTES = 64 * 2**20
_IDLE_LOG_BYTES = 24 * 2**20
# Small commits go round a short log: overwriting a file syncs faster than extending it.
_COMMITS_IN_LOG = 200
_FREE_BYTES_KEPT = 16 * 2**20
_SHRINK_SECONDS = 0.2  # commits wait meanwhile

_SCHEMA = f"""
PRAGMA page_size = {PAGE};
PRAGMA auto_vacuum = INCREMENTAL;
CREATE TABLE definitions (name TEXT PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE entries (number INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE payloads (number INTEGER PRIMARY KEY, data BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
PRAGMA journal_mode = WAL;
"""

_WRITER_SETTINGS = f"""
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = OFF;
PRAGMA wal_autocheckpoint = {_BUSY_LOG_BYTES // PAGE};
PRAGMA cache_size = -16384;
PRAGMA temp_store = MEMORY;
"""


def _read_only(database: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True, isolation_level=None)


class SQLiteStore(Store):
    def __init__(self, options: StoreOptions) -> None:
        super().__init__(options)
        self.folder = Folder(options.location)
        self._log = self.folder.database.with_suffix(".db-wal")
        self._has_reserve = self._idle = False
        self._written_since_check = self._commits_in_log = 0
        self._reader: sqlite3.Connection | None = None

    def open(self) -> Snapshot:
        with self._explained():
            self.folder.lock()
            if not self.folder.database.exists():
                self._create()
            self._reader = reader = _read_only(self.folder.database)
            check_format(reader.execute("PRAGMA user_version").fetchone()[0], str(self.folder.path))
            return Snapshot(
                dict(reader.execute("SELECT name, CAST(data AS BLOB) FROM definitions")),
                dict(reader.execute("SELECT number, CAST(data AS BLOB) FROM entries")),
            )

    def commit(self, change: Change) -> None:
        with self._explained():
            writer = self._writer
            if size := sum(map(len, change.payloads.values())):
                self._check_room(size)
            writer.execute("BEGIN")
            try:
                for name, data in change.definitions.items():
                    if data is None:
                        writer.execute("DELETE FROM definitions WHERE name = ?", (name,))
                    else:
                        writer.execute("REPLACE INTO definitions VALUES (?, ?)", (name, data))
                if change.removed:
                    numbers = ",".join(map(str, change.removed))
                    writer.execute(f"DELETE FROM entries WHERE number IN ({numbers})")
                    writer.execute(f"DELETE FROM payloads WHERE number IN ({numbers})")
                self._put("entries", change.entries)
                self._put("payloads", change.payloads)
                writer.execute("COMMIT")
            except BaseException:
                writer.rollback()
                raise
            self._idle = False
            self._written_since_check += size
            self._commits_in_log += 1
            if self._commits_in_log >= _COMMITS_IN_LOG:
                self._checkpoint()
            elif self._written_since_check > RESERVE_BYTES // 4:
                self._written_since_check = 0
                self._checkpoint_if_grown()

    def read(self, numbers: list[int]) -> dict[int, bytes]:
        connection = self._reader or self._writer
        query = f"SELECT number, CAST(data AS BLOB) FROM payloads WHERE number IN ({','.join(map(str, numbers))})"
        with self._explained():
            try:
                return dict(connection.execute(query))
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_CORRUPT:
                    raise
        # A broken page must cost only the records on it.
        return {} if len(numbers) == 1 else {n: data for one in numbers for n, data in self.read([one]).items()}

    def maintain(self) -> int:
        with self._explained():
            pages, free = self._pragma("page_count"), self._pragma("freelist_count")
            # Shrinking moves pages from the end of the file, so it waits until few are in use.
            if free > _FREE_BYTES_KEPT // PAGE and free * 2 > pages:
                deadline = time.monotonic() + _SHRINK_SECONDS
                while free > _FREE_BYTES_KEPT // PAGE and time.monotonic() < deadline:
                    self._writer.executescript("PRAGMA incremental_vacuum(512)")
                    free = self._pragma("freelist_count")
                self._checkpoint()
            self._checkpoint_if_grown()
            if self._idle and self._log.stat().st_size > _IDLE_LOG_BYTES:
                self._checkpoint("TRUNCATE")
            self._idle = True
            return self._pragma("page_count") * PAGE

    def has_room(self) -> bool:
        with suppress(StorageFull), self._explained():
            self._check_room(0)
            return True
        return False

    def admin_token(self, candidate: str) -> str:
        with self._explained():
            return self.folder.admin_token(candidate)

    def close(self) -> None:
        for connection in (self._reader, self.__dict__.pop("_writer", None)):
            if connection:
                connection.close()
        self._reader = None
        self.folder.unlock()

    @cached_property
    def _writer(self) -> sqlite3.Connection:
        writer = sqlite3.connect(self.folder.database, timeout=0.5, isolation_level=None)
        writer.executescript(_WRITER_SETTINGS)
        if self._reader:
            self._reader.close()
            self._reader = None
        return writer

    def _create(self) -> None:
        # Made under another name, so that a crash cannot leave half a schema.
        draft = self.folder.database.with_suffix(".new")
        for leftover in self.folder.path.glob(f"{draft.name}*"):
            leftover.unlink()
        with closing(sqlite3.connect(draft)) as connection:
            connection.executescript(_SCHEMA)
        draft.rename(self.folder.database)
        sync_directory(self.folder.path)

    def _put(self, table: str, rows: dict[int, bytes]) -> None:
        # Many rows to a statement: after each statement this thread waits its turn for the GIL.
        values = list(chain.from_iterable(rows.items()))
        done = 0
        for count in _powers_of_two(len(rows)):
            statement = f"REPLACE INTO {table} VALUES " + ",".join(["(?,?)"] * count)
            self._writer.execute(statement, values[done : done + 2 * count])
            done += 2 * count

    def _checkpoint_if_grown(self) -> None:
        """Never owe the database more new pages than the reserve could pay for on a full disk."""
        if self._pragma("page_count") * PAGE - self.folder.database.stat().st_size > RESERVE_BYTES // 2:
            self._checkpoint()

    def _checkpoint(self, mode: str = "PASSIVE") -> None:
        # What is committed is safe in the log, so a checkpoint that finds no room fails no commit.
        self._commits_in_log = 0
        try:
            self._writer.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()
        except sqlite3.Error as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL:
                raise

    def _pragma(self, name: str) -> int:
        return int(self._writer.execute(f"PRAGMA {name}").fetchone()[0])

    def _check_room(self, size: int) -> None:
        # New pages are written twice: to the log, and then to the database unless it has free ones.
        for_log = size + (0 if self._has_reserve else RESERVE_BYTES)
        wanted = max(self.options.min_free_disk, for_log + size + RESERVE_BYTES)
        free = self.folder.free_bytes()
        if free < wanted and (free < for_log or free + self._pragma("freelist_count") * PAGE < wanted):
            raise StorageFull(f"The disk has {free} bytes free, and {wanted} are needed (min_free_disk).")
        if not self._has_reserve:
            self.folder.keep_reserve()
            self._has_reserve = True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_FULL or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
                self._has_reserve = False
                self.folder.spend_reserve()
                if "_writer" in self.__dict__:
                    self._checkpoint()
                raise StorageFull("The disk is full.") from None
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise StorageUnfit(f"{self.folder.database} is damaged ({error}). Restore a backup.") from None
            raise StorageError(f"Cannot use {self.folder.path}: {error}.") from None


def _powers_of_two(total: int) -> Iterable[int]:
    """Few distinct statement sizes, so that their compiled forms stay cached."""
    return [4096] * (total // 4096) + [1 << bit for bit in range(12) if total >> bit & 1]


def back_up(source: Folder, target: Folder) -> None:
    """Copy a folder's database as it is at one moment, while its broker runs."""
    if not source.database.exists():
        raise StorageError(f"There is no HanMQ storage in {source.path}.")
    if target.database.exists():
        raise StorageError(f"{target.path} already holds HanMQ storage. Choose an empty folder.")
    draft = target.database.with_suffix(".new")
    try:
        target.create()
        with closing(_read_only(source.database)) as original, closing(sqlite3.connect(draft)) as copy:
            original.backup(copy)
        draft.rename(target.database)
        sync_directory(target.path)
    except (OSError, sqlite3.Error) as error:
        draft.unlink(missing_ok=True)
        raise StorageError(f"Cannot copy {source.path} to {target.path}: {error}.") from None
