"""The SQLite file as a whole: its tables, and making, copying and rebuilding it."""

import os
import sqlite3
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from hanmq.storage.base import FORMAT_VERSION, OLD_DEFINITION, OLD_ENTRY, StorageError
from hanmq.storage.folder import Folder, sync_directory

PAGE = 16384
_ROWS = "TABLE rows (key BLOB PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID"
_PAYLOADS = "TABLE payloads (number INTEGER PRIMARY KEY, data BLOB NOT NULL)"

_FORMAT_1_AS_ROWS = f"""
INSERT INTO rows SELECT CAST('{OLD_DEFINITION.decode()}' || name AS BLOB), data FROM definitions;
INSERT INTO rows SELECT CAST('{OLD_ENTRY.decode()}' || printf('%020d', number) AS BLOB), data FROM entries;
"""
VIEW_FORMAT_1 = f"PRAGMA temp_store = MEMORY; CREATE TEMP {_ROWS}; {_FORMAT_1_AS_ROWS}"
LEAVE_FORMAT_1 = f"""
BEGIN IMMEDIATE;
CREATE {_ROWS};
{_FORMAT_1_AS_ROWS}
DROP TABLE definitions;
DROP TABLE entries;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

_SCHEMA = f"""
PRAGMA page_size = {PAGE};
PRAGMA auto_vacuum = INCREMENTAL;
CREATE {_ROWS};
CREATE {_PAYLOADS};
PRAGMA user_version = {FORMAT_VERSION};
"""
_KEY_BYTES = 65


class Broken(sqlite3.DatabaseError):
    """Damage that SQLite itself does not notice."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_CONSTRAINT)


def is_unreadable(error: BaseException) -> bool:
    """For a read, which needs no room: SQLite says "full" of a page number that is out of all range."""
    return is_damage(error) or getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL


def is_sound(database: Path) -> bool:
    try:
        with closing(read_only(database)) as connection:
            return connection.execute("PRAGMA quick_check(1)").fetchall() == [("ok",)]
    except sqlite3.DatabaseError as error:
        return not is_unreadable(error)


def read_only(database: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True, isolation_level=None)


def check_header(database: Path) -> None:
    """Before any connection is made, since closing a file drops the process's locks on it."""
    with database.open("rb") as file:
        if file.read(19)[18:] > b"\2":  # SQLite would take it for a later version's, and only refuse to write
            raise Broken("its header is not SQLite's")


def check_tables(connection: sqlite3.Connection) -> None:
    try:
        found = {sql for (sql,) in connection.execute("SELECT CAST(sql AS BLOB) FROM sqlite_master")}
    except UnicodeDecodeError:  # SQLite's message quotes the damage
        found = set()
    if not {f"CREATE {table}".encode() for table in (_ROWS, _PAYLOADS)} <= found:
        raise Broken("its tables are not HanMQ's")


@contextmanager
def _drafted(folder: Folder) -> Iterator[sqlite3.Connection]:
    """A database under another name, which takes the folder's place only once it is whole."""
    draft = folder.database.with_suffix(".new")
    try:
        for leftover in folder.path.glob(f"{draft.name}*"):
            leftover.unlink()
        with closing(sqlite3.connect(draft)) as connection:
            yield connection
            connection.commit()
            connection.execute("PRAGMA journal_mode = WAL")
        draft.rename(folder.database)
        sync_directory(folder.path)
    finally:
        draft.unlink(missing_ok=True)


def create(folder: Folder) -> None:
    folder.write_mark(b"")
    with _drafted(folder) as connection:
        connection.executescript(_SCHEMA)


def back_up(source: Folder, target: Folder) -> None:
    """Copy a folder's database as it is at one moment, while its broker runs."""
    if not source.database.exists():
        raise StorageError(f"There is no HanMQ storage in {source.path}.")
    if target.database.exists():
        raise StorageError(f"{target.path} already holds HanMQ storage. Choose an empty folder.")
    try:
        target.create()
        # Read first, so that it is not ahead of the copy unless the original has lost commits too.
        target.write_mark(source.read_mark())
        with closing(read_only(source.database)) as original, _drafted(target) as copy:
            original.backup(copy)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"Cannot copy {source.path} to {target.path}: {error}.") from None
    finally:
        target.unlock()


def rebuild(folder: Folder) -> Path:
    """Put all that can be read of a damaged database into a new one. Returns where the old one is kept."""
    kept = folder.database.with_suffix(".damaged")
    with _drafted(folder) as new:
        new.executescript(_SCHEMA)
        with closing(sqlite3.connect(folder.database)) as old:
            check_tables(old)
            _salvage(old, new, "rows", "key")
            _salvage(old, new, "payloads", "number")
        if not new.execute("SELECT 1 FROM rows LIMIT 1").fetchall():
            raise Broken("none of its rows can be read")
        new.commit()
        kept.unlink(missing_ok=True)
        os.link(folder.database, kept)
        # Closing has normally emptied the log. One that is left would be applied to the new file.
        for ending in ("-wal", "-shm"):
            with suppress(FileNotFoundError):
                Path(f"{folder.database}{ending}").replace(f"{kept}{ending}")
    return kept


def _salvage(old: sqlite3.Connection, new: sqlite3.Connection, table: str, column: str) -> None:
    """Copy up to the damage, leap ever further until past it, copy back to it from there, and go on.

    So that it can leap, a key is taken as a number. No upper bound is given, since one damaged key
    could pass it, and end the copy early without an error.
    """
    numbered = column == "number"
    last = 2**63 - 1 if numbered else 256**_KEY_BYTES - 1
    reached, leap = 0, 1

    def keep(key: Any, data: bytes | None) -> None:
        nonlocal reached
        if key is not None:
            new.execute(f"REPLACE INTO {table} VALUES (?, ?)", (key, data or b""))
            reached = max(reached, key if numbered else int.from_bytes(key[:_KEY_BYTES].ljust(_KEY_BYTES, b"\0")))

    def copy(condition: str, *places: int) -> bool:
        keys = places if numbered else [place.to_bytes(_KEY_BYTES).rstrip(b"\0") for place in places]
        selected = f"keep({column if numbered else f'CAST({column} AS BLOB)'}, CAST(data AS BLOB))"
        try:
            deque(old.execute(f"SELECT {selected} FROM {table} WHERE {condition}", keys), 0)
        except sqlite3.DatabaseError as error:
            if not is_unreadable(error):
                raise
            return False
        return True

    # A cursor reads a row ahead, so it would keep back the last sound one. A function sees them all.
    old.create_function("keep", 2, keep)
    ended = copy(f"1 ORDER BY {column}")
    while not ended:
        before = reached
        place = min(last, reached + leap)
        ended = copy(f"{column} >= ? ORDER BY {column}", place) or place == last
        if ended or reached > before:
            copy(f"{column} > ? AND {column} < ? ORDER BY {column} DESC", before, place)
        leap = 1 if reached > before else 2 * leap
