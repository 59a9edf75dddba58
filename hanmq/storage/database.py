"""The SQLite file as a whole: its tables, and making, copying and rebuilding it."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from hanmq.storage.base import FORMAT_VERSION, OLD_DEFINITION, OLD_ENTRY, StorageError
from hanmq.storage.folder import Folder, sync_directory

PAGE = 16384
ROWS = "TABLE rows (key BLOB PRIMARY KEY, data BLOB NOT NULL) WITHOUT ROWID"
_PAYLOADS = "TABLE payloads (number INTEGER PRIMARY KEY, data BLOB NOT NULL)"

FORMAT_1_AS_ROWS = f"""
INSERT INTO rows SELECT CAST('{OLD_DEFINITION.decode()}' || name AS BLOB), data FROM definitions;
INSERT INTO rows SELECT CAST('{OLD_ENTRY.decode()}' || printf('%020d', number) AS BLOB), data FROM entries;
"""
LEAVE_FORMAT_1 = f"""
BEGIN IMMEDIATE;
CREATE {ROWS};
{FORMAT_1_AS_ROWS}
DROP TABLE definitions;
DROP TABLE entries;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

_SCHEMA = f"""
PRAGMA page_size = {PAGE};
PRAGMA auto_vacuum = INCREMENTAL;
CREATE {ROWS};
CREATE {_PAYLOADS};
PRAGMA user_version = {FORMAT_VERSION};
"""
_KEY_BYTES = 65
_MOST_PROBES = 4096


class Broken(sqlite3.DatabaseError):
    """Damage that SQLite itself does not notice."""

    sqlite_errorcode = sqlite3.SQLITE_CORRUPT


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_CONSTRAINT)


def read_only(database: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True, isolation_level=None)


def check_tables(connection: sqlite3.Connection) -> None:
    found = {sql for (sql,) in connection.execute("SELECT CAST(sql AS BLOB) FROM sqlite_master")}
    if not {f"CREATE {table}".encode() for table in (ROWS, _PAYLOADS)} <= found:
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
        with closing(read_only(source.database)) as original, _drafted(target) as copy:
            original.backup(copy)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"Cannot copy {source.path} to {target.path}: {error}.") from None


def rebuild(folder: Folder) -> Path:
    """Put all that can be read of a damaged database into a new one. Returns where the old one is kept."""
    kept = folder.database.with_suffix(".damaged")
    with _drafted(folder) as new:
        new.executescript(_SCHEMA)
        with closing(sqlite3.connect(folder.database)) as old:
            check_tables(old)
            new.executemany("REPLACE INTO rows VALUES (?, ?)", _readable(old, "rows", "key", 256**_KEY_BYTES - 1))
            new.executemany("REPLACE INTO payloads VALUES (?, ?)", _readable(old, "payloads", "number", 2**63 - 1))
        new.commit()
        kept.unlink(missing_ok=True)
        os.link(folder.database, kept)
        # Closing has normally emptied the log. One that is left would be applied to the new file.
        for ending in ("-wal", "-shm"):
            with suppress(FileNotFoundError):
                Path(f"{folder.database}{ending}").replace(f"{kept}{ending}")
    return kept


def _readable(old: sqlite3.Connection, table: str, column: str, highest: int) -> Iterator[tuple[Any, bytes]]:
    """Reads each stretch of keys from both ends up to the damage, and then tries the halves of what lies between."""
    numbered = column == "number"
    stretches = [(0, highest)]
    for _ in range(_MOST_PROBES):
        if not stretches:
            return
        bounds = list(stretches.pop(0))
        for side, order in enumerate(("ASC", "DESC")):
            query = f"SELECT {column} FROM {table} WHERE {column} BETWEEN ? AND ? ORDER BY {column} {order}"
            low, high = bounds if numbered else (bounds[0].to_bytes(_KEY_BYTES).rstrip(b"\0"), _as_key(bounds[1]))
            with _skipping_damage():
                for (key,) in old.execute(query, (low, high)):
                    if type(key) is type(low):
                        yield from _row(old, table, column, key)
                        place = (
                            key if isinstance(key, int) else int.from_bytes(key.ljust(_KEY_BYTES, b"\0")[:_KEY_BYTES])
                        )
                        bounds[side] = place if bounds[0] <= place <= bounds[1] else bounds[side]
                # A key that is out of order ends a scan early, and without an error.
                if side:
                    bounds[1] = bounds[0]
        if bounds[1] - bounds[0] > 1:
            middle = (bounds[0] + bounds[1]) // 2
            stretches += [(bounds[0] + 1, middle), (middle, bounds[1] - 1)]


def _as_key(place: int) -> bytes:
    return place.to_bytes(_KEY_BYTES)


def _row(old: sqlite3.Connection, table: str, column: str, key: object) -> Iterator[tuple[Any, bytes]]:
    with _skipping_damage():
        for (data,) in old.execute(f"SELECT CAST(data AS BLOB) FROM {table} WHERE {column} = ?", (key,)).fetchall():
            yield key, data or b""


@contextmanager
def _skipping_damage() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
