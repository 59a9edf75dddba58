"""The default store: one SQLite database in a folder, synced at every commit.

One connection does every write and checkpoint, as SQLite up to 3.51.2 can corrupt a WAL database
otherwise. It is opened at the first commit, so a start that is refused leaves the files untouched.
"""

import errno
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cache, cached_property
from itertools import chain

from hanmq.log import log
from hanmq.storage import database
from hanmq.storage.base import Change, Row, StorageError, StorageFull, StorageUnfit, Store, StoreOptions, check_format
from hanmq.storage.database import PAGE, Broken, is_damage, is_unreadable
from hanmq.storage.folder import RESERVE_BYTES, Folder

# Under load the same pages are used again and again, and a checkpoint copies only the last of each.
_BUSY_LOG_BYTES = 64 * 2**20
_IDLE_LOG_BYTES = 24 * 2**20
# Small commits go round a short log: overwriting a file syncs faster than extending it.
_COMMITS_IN_LOG = 200
_FREE_BYTES_KEPT = 16 * 2**20
# A disk that has this much to spare is not asked again for this long.
_AMPLE_BYTES, _AMPLE_SECONDS = 2**30, 0.02
_VALUES_AT_ONCE = 512
_SHRINK_SECONDS = 0.1  # commits wait meanwhile
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE)
_WAIT_FOR_LOCK = f"PRAGMA busy_timeout = {2**31 - 1}"  # another program has it; health tells if that lasts

_WRITER_SETTINGS = f"""
{_WAIT_FOR_LOCK};
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA secure_delete = OFF;
PRAGMA cell_size_check = ON;
PRAGMA wal_autocheckpoint = {_BUSY_LOG_BYTES // PAGE};
PRAGMA cache_size = -16384;
PRAGMA temp_store = MEMORY;
"""
# Around each statement this thread waits its turn for the GIL, so one statement does the whole of a small commit.
_CHANGES = """
CREATE TEMP VIEW changes (key, data) AS SELECT NULL, NULL;
CREATE TEMP TRIGGER put_row INSTEAD OF INSERT ON changes WHEN typeof(new.key) = 'blob' AND new.data NOTNULL
BEGIN REPLACE INTO rows VALUES (new.key, new.data); END;
CREATE TEMP TRIGGER delete_row INSTEAD OF INSERT ON changes WHEN typeof(new.key) = 'blob' AND new.data ISNULL
BEGIN DELETE FROM rows WHERE key = new.key; END;
CREATE TEMP TRIGGER put_payload INSTEAD OF INSERT ON changes WHEN typeof(new.key) = 'integer' AND new.data NOTNULL
BEGIN REPLACE INTO payloads VALUES (new.key, new.data); END;
CREATE TEMP TRIGGER delete_payload INSTEAD OF INSERT ON changes WHEN typeof(new.key) = 'integer' AND new.data ISNULL
BEGIN DELETE FROM payloads WHERE number = new.key; END;
"""
# Damage can give a value any type.
_SELECT_ROWS = "SELECT CASE typeof(key) WHEN 'blob' THEN key ELSE x'' END, ifnull(CAST(data AS BLOB), x'') FROM rows"


class SQLiteStore(Store):
    may_rebuild = True

    def __init__(self, options: StoreOptions) -> None:
        super().__init__(options)
        self.folder = Folder(options.location)
        self._log = self.folder.database.with_suffix(".db-wal")
        self._has_reserve = self._idle = self._in_format_1 = False
        self._written_since_check = self._commits_in_log = self._spare = 0
        self._spare_until = 0.0
        self._reader: sqlite3.Connection | None = None

    def open(self) -> None:
        with self._explained():
            self.folder.lock()
            if self.folder.free_bytes() < RESERVE_BYTES // 8:
                self.folder.spend_reserve()  # even reading needs room, for the index of the log
            if not self.folder.database.exists():
                database.create(self.folder)
            database.check_header(self.folder.database)
            self._reader = reader = database.read_only(self.folder.database)
            [(version,)] = reader.execute("PRAGMA user_version")
            check_format(version, str(self.folder.path))
            self._in_format_1 = version == 1
            if self._in_format_1:
                reader.executescript(database.VIEW_FORMAT_1)
            else:
                database.check_tables(reader)

    def commit(self, change: Change) -> None:
        self._mending(self._commit, change)
        self.folder.write_mark(change.mark)

    def scan(self, start: bytes, end: bytes, limit: int) -> list[Row]:
        return self._mending(self._scan, start, end, limit)

    def read(self, numbers: list[int]) -> dict[int, bytes]:
        query = f"SELECT number, CAST(data AS BLOB) FROM payloads WHERE number IN ({','.join(map(str, numbers))})"
        with self._explained():
            try:
                return {
                    number: data for number, data in (self._reader or self._writer).execute(query) if data is not None
                }
            except sqlite3.DatabaseError as error:
                if not is_unreadable(error):
                    raise
        # A broken page must cost only the records on it.
        return {} if len(numbers) == 1 else {n: data for one in numbers for n, data in self.read([one]).items()}

    def last_mark(self) -> bytes:
        with self._explained():
            return self.folder.read_mark()

    def maintain(self) -> int:
        return self._mending(self._maintain)

    def has_room(self) -> bool:
        with suppress(StorageFull), self._explained():
            self._check_room(0, grows=True)
            return True
        return False

    def admin_token(self, candidate: str) -> str:
        with self._explained():
            return self.folder.admin_token(candidate)

    def close(self) -> None:
        self._disconnect()
        self.folder.unlock()

    def _disconnect(self) -> None:
        for connection in filter(None, (self._reader, self.__dict__.pop("_writer", None))):
            connection.close()
        self._reader = None

    @cached_property
    def _writer(self) -> sqlite3.Connection:
        writer = sqlite3.connect(self.folder.database, isolation_level=None)
        try:
            writer.executescript(_WRITER_SETTINGS)
            if self._in_format_1:
                writer.executescript(database.LEAVE_FORMAT_1)
            writer.executescript(_CHANGES)
        except BaseException:
            writer.close()
            raise
        self._in_format_1 = False
        self._disconnect()
        return writer

    def _mending[Result](self, call: Callable[..., Result], *arguments: object) -> Result:
        """Broken pages would fail the same call after every start, so the database is rebuilt without them."""
        try:
            return call(*arguments)
        except (OSError, sqlite3.Error) as error:
            with self._explained():
                if not self._is_broken(error):
                    raise
                if self._in_format_1 or not self.may_rebuild:
                    raise Broken(error) from None
                self._disconnect()
                if (size := self.folder.database.stat().st_size) > self.folder.free_bytes():
                    raise Broken(f"{error}; with {size} bytes free it would be rebuilt") from None
                log.error("database_rebuilt", reason=str(error), original=str(database.rebuild(self.folder)))
                return call(*arguments)

    def _is_broken(self, error: Exception) -> bool:
        """Damage can pass for a full disk, so that is looked into if the disk has room."""
        suspect = is_unreadable(error) and self.folder.free_bytes() > 2 * RESERVE_BYTES
        return is_damage(error) or (suspect and not database.is_sound(self.folder.database))

    def _commit(self, change: Change) -> None:
        if size := sum(map(len, filter(None, change.payloads.values()))):
            self._check_room(size, grows=change.grows)
        self._write([*chain.from_iterable(change.rows.items()), *chain.from_iterable(change.payloads.items())])
        self._idle = False
        self._written_since_check += size + 64 * len(change.rows)
        self._commits_in_log += 1
        if self._commits_in_log >= _COMMITS_IN_LOG:
            self._checkpoint()
        elif self._written_since_check > RESERVE_BYTES // 4:
            self._written_since_check = 0
            self._checkpoint_if_grown()

    def _write(self, values: list[object]) -> None:
        """Each key is followed by its data."""
        writer = self._writer
        if len(values) <= _VALUES_AT_ONCE:
            writer.execute(*_insert(values))
            return
        writer.execute("BEGIN IMMEDIATE")
        with writer:
            for start in range(0, len(values), _VALUES_AT_ONCE):
                writer.execute(*_insert(values[start : start + _VALUES_AT_ONCE]))

    def _scan(self, start: bytes, end: bytes, limit: int) -> list[Row]:
        """A damaged key can hide any number of rows from a search, so the neighbours of those found are checked."""
        connection = self._reader or self._writer
        earlier = connection.execute(f"{_SELECT_ROWS} WHERE key < ? ORDER BY key DESC LIMIT 2", (start,)).fetchall()
        rows: list[Row] = []
        with closing(connection.execute(f"{_SELECT_ROWS} WHERE key >= ? ORDER BY key", (start,))) as cursor:
            for row in cursor:
                rows.append(row)
                if row[0] >= end or len(rows) > limit:
                    break
            keys = [*(key for key, _ in reversed(earlier)), start, *(key for key, _ in rows + cursor.fetchmany(1))]
        if keys != sorted(keys):
            raise Broken("its rows are out of order")
        return [row for row in rows[:limit] if row[0] < end]

    def _maintain(self) -> int:
        pages, free = self._pragma("page_count"), self._pragma("freelist_count")
        # Shrinking moves pages from the end of the file, so it waits until few are in use.
        if free > _FREE_BYTES_KEPT // PAGE and free * 2 > pages:
            deadline = time.monotonic() + _SHRINK_SECONDS
            while free > _FREE_BYTES_KEPT // PAGE and time.monotonic() < deadline:
                self._writer.executescript("PRAGMA incremental_vacuum(512)")
                free = self._pragma("freelist_count")
            self._checkpoint()
        self._checkpoint_if_grown()
        if self._idle and self._log.exists() and self._log.stat().st_size > _IDLE_LOG_BYTES:
            self._writer.execute("PRAGMA busy_timeout = 0")  # or it would wait for a backup to end
            self._checkpoint("TRUNCATE")
            self._writer.execute(_WAIT_FOR_LOCK)
        self._idle = True
        return self._pragma("page_count") * PAGE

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

    def _check_room(self, size: int, *, grows: bool) -> None:
        self._spare -= 2 * size
        if self._spare > 0 and self._has_reserve and time.monotonic() < self._spare_until:
            return
        # New pages are written twice: to the log, and then to the database unless it has free ones.
        for_log = size + (RESERVE_BYTES if grows and not self._has_reserve else 0)
        wanted = max(self.options.min_free_disk, for_log + size + RESERVE_BYTES) if grows else 2 * size
        free = self.folder.free_bytes()
        self._spare, self._spare_until = (
            free - wanted - self.options.min_free_disk - _AMPLE_BYTES,
            time.monotonic() + _AMPLE_SECONDS,
        )
        if free < wanted and (free < for_log or free + self._pragma("freelist_count") * PAGE < wanted):
            raise StorageFull(f"The disk has {free} bytes free, and {wanted} are needed (min_free_disk).")
        if grows and not self._has_reserve:
            self.folder.keep_reserve()
            self._has_reserve = True

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            code = getattr(error, "sqlite_errorcode", 0)
            if code in _NO_ROOM or getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT):
                self._has_reserve = False
                self.folder.spend_reserve()
                if "_writer" in self.__dict__:
                    self._checkpoint()
                raise StorageFull("The disk is full.") from None
            if is_damage(error):
                raise StorageUnfit(f"{self.folder.database} is damaged ({error}). Restore a backup.") from None
            mend = " If its files are sound and may be written, this SQLite may be too old; if not, restore a backup."
            suspect = code & 0xFF in (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_READONLY)
            raise StorageError(f"Cannot use {self.folder.path}: {error}.{mend * suspect}") from None


def _insert(values: list[object]) -> tuple[str, list[object]]:
    """Blanks round the number of changes up, so that few statements are compiled."""
    count = len(values) // 2
    padded = count if 0 < count <= 16 else 1 << (count - 1).bit_length()
    return _statement(padded), values + [None] * (2 * (padded - count))


@cache
def _statement(count: int) -> str:
    return f"INSERT INTO changes VALUES {','.join(['(?,?)'] * count)}"
