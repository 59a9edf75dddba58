"""The store that a cluster shares. Each cluster has a row that holds its lease and its epoch.

Safety rests on the epoch alone. A broker raises it when it takes the lease, and every commit is one
statement that applies only if the epoch is still that broker's. Being one statement, it holds no
lock while waiting on a broker that has frozen.

A commit whose wait for the standby is cancelled succeeds with only a warning, so that warning is an
error here. The commit stays visible on the primary, but no broker builds on it too soon: taking the
lease is a later commit, and a standby that has that one has all before it.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from hanmq.storage.base import (
    FORMAT_VERSION,
    OLD_DEFINITION,
    OLD_ENTRY,
    Change,
    Row,
    StorageError,
    StorageFull,
    StorageUnfit,
    Store,
    StoreBusy,
    StoreOptions,
    check_format,
)

LEASE = 5.0
_SECOND_LOOK = 1.0
_VACUUM_AFTER_BYTES = 64 * 2**20
_VACUUM_AFTER_COMMITS = 5000

# The URL may override these. libpq applies the connect timeout to each host in turn.
_CONNECTION_DEFAULTS = {
    "application_name": "hanmq",
    "connect_timeout": "2",
    "keepalives_idle": "2",
    "keepalives_interval": "1",
    "target_session_attrs": "read-write",
    "tcp_user_timeout": "4000",
}

# It also runs on format 1, beside an active broker, so it must not lock a table that is there already.
_SCHEMA = f"""
SELECT pg_advisory_xact_lock(hashtext('hanmq schema'));
CREATE SCHEMA IF NOT EXISTS hanmq;
CREATE TABLE IF NOT EXISTS hanmq.clusters (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    epoch bigint NOT NULL DEFAULT 0,
    holder text,
    lease_ends timestamptz NOT NULL DEFAULT '-infinity',
    admin_token text);
CREATE TABLE IF NOT EXISTS hanmq.rows (
    cluster integer, key bytea, data bytea NOT NULL, PRIMARY KEY (cluster, key));
CREATE TABLE IF NOT EXISTS hanmq.payloads (
    cluster integer, number bigint, data bytea NOT NULL, PRIMARY KEY (cluster, number));
DO $$ BEGIN IF to_regclass('hanmq.format') IS NULL THEN
    ALTER TABLE hanmq.payloads ALTER data SET STORAGE EXTERNAL;
END IF; END $$;
CREATE TABLE IF NOT EXISTS hanmq.format AS SELECT {FORMAT_VERSION} AS version;
"""

_RENEWED = f"lease_ends = clock_timestamp() + interval '{LEASE} seconds'"
_MINE = "id = %(cluster)s AND epoch = %(epoch)s"

_COMMIT = f"""
WITH lease AS (UPDATE hanmq.clusters SET {_RENEWED} WHERE {_MINE} RETURNING id),
old_rows AS (DELETE FROM hanmq.rows
    WHERE cluster = (SELECT id FROM lease) AND key = ANY(%(old_keys)b::bytea[])),
new_rows AS (INSERT INTO hanmq.rows
    SELECT id, new.* FROM lease, unnest(%(keys)b::bytea[], %(rows)b::bytea[]) AS new
    ON CONFLICT (cluster, key) DO UPDATE SET data = excluded.data),
old_payloads AS (DELETE FROM hanmq.payloads
    WHERE cluster = (SELECT id FROM lease) AND number = ANY(%(old_numbers)s::bigint[])),
new_payloads AS (INSERT INTO hanmq.payloads
    SELECT id, new.* FROM lease, unnest(%(numbers)s::bigint[], %(payloads)b::bytea[]) AS new
    ON CONFLICT (cluster, number) DO UPDATE SET data = excluded.data)
SELECT id FROM lease
"""

# Clusters that share a database leave format 1 one by one, each under its own lease. A broker that knows
# only that format takes the definition that is left for a damaged one, and stops, quoting its name.
_GUARD = f"'this cluster is in storage format {FORMAT_VERSION}, so upgrade HanMQ'::bytea"
_LEAVE_FORMAT_1 = f"""
WITH lease AS (UPDATE hanmq.clusters SET {_RENEWED} WHERE {_MINE} RETURNING id),
definitions AS (DELETE FROM hanmq.definitions WHERE cluster = (SELECT id FROM lease) AND name <> {_GUARD} RETURNING *),
entries AS (DELETE FROM hanmq.entries WHERE cluster = (SELECT id FROM lease) RETURNING *),
moved AS (INSERT INTO hanmq.rows
    SELECT cluster, %(definition)b::bytea || name, data FROM definitions UNION ALL
    SELECT cluster, %(entry)b::bytea || lpad(number::text, 20, '0')::bytea, data FROM entries),
guard AS (INSERT INTO hanmq.definitions SELECT id, {_GUARD}, '' FROM lease ON CONFLICT DO NOTHING)
SELECT id FROM lease
"""
_IN_FORMAT_1 = f"SELECT 1 FROM hanmq.definitions WHERE cluster = %(cluster)s AND name <> {_GUARD} LIMIT 1"
_RAISE_FORMAT = f"""
UPDATE hanmq.format SET version = {FORMAT_VERSION}
WHERE NOT EXISTS (SELECT FROM hanmq.definitions WHERE name <> {_GUARD})
"""

# Who copies the whole server's log, and whether each is a standby: one that replays it. That is hidden
# from a user without pg_read_all_stats, for whom all are standbys but those known to be backup tools.
_SENDERS = """
SELECT sender.application_name, sync_state, CASE
    WHEN sender.state IS NOT NULL THEN replay_lsn IS NOT NULL
    ELSE sender.application_name NOT IN (
        SELECT unnest('{pg_basebackup,pg_receivewal,barman_receive_wal,barman_streaming_backup}'::text[])
        UNION SELECT application_name FROM pg_stat_replication JOIN pg_stat_progress_basebackup USING (pid)) END
FROM pg_stat_replication AS sender JOIN pg_stat_activity USING (pid) WHERE datid IS NULL ORDER BY pid
"""


def _array(numbers: Any) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


class PostgresStore(Store):
    lease = LEASE

    def __init__(self, options: StoreOptions) -> None:
        super().__init__(options)
        try:
            self._settings: dict[str, Any] = _CONNECTION_DEFAULTS | conninfo_to_dict(options.location)
        except psycopg.Error:
            # The driver's message quotes the URL, password and all.
            raise StorageUnfit("`storage` is not a valid PostgreSQL URL.") from None
        # The server converts. Left to the database's encoding, the driver may give bytes for text.
        self._settings["client_encoding"] = "UTF8"
        self._connection: psycopg.Connection[Any] | None = None
        self._wait_cancelled = False
        self._cluster = 0
        self._holds_lease = False
        self._loaded = threading.Event()
        self._vacuum = threading.Thread()
        self._bytes_written = self._commits = 0

    def open(self) -> None:
        with self._explained():
            self._check_replication()
            taken = self._execute(
                f"UPDATE hanmq.clusters SET epoch = epoch + 1, holder = %(holder)s, {_RENEWED}"
                " WHERE id = %(cluster)s AND lease_ends < clock_timestamp() RETURNING epoch",
                holder=self.options.holder,
            )
            if not taken:
                [(holder, self.epoch)] = self._execute(
                    "SELECT holder, epoch FROM hanmq.clusters WHERE id = %(cluster)s"
                )
                raise StoreBusy(f"Another broker is active in the cluster {self.options.cluster!r}.", holder)
            [(self.epoch,)] = taken
            self._holds_lease = True
            self._loaded = threading.Event()
            threading.Thread(target=self._renew_while_loading, name="hanmq-lease", daemon=True).start()
            if self._execute("SELECT to_regclass('hanmq.entries') IS NOT NULL") == [(True,)]:
                if not self.options.may_convert and self._execute(_IN_FORMAT_1):
                    raise StorageUnfit("The cluster is in storage format 1. Upgrade its brokers first.")
                self._check_lease(self._execute(_LEAVE_FORMAT_1, definition=OLD_DEFINITION, entry=OLD_ENTRY))
                self._execute(_RAISE_FORMAT)

    def commit(self, change: Change) -> None:
        rows = {key: data for key, data in change.rows.items() if data is not None}
        payloads = {number: data for number, data in change.payloads.items() if data is not None}
        with self._explained():
            applied = self._execute(
                _COMMIT,
                old_keys=list(change.rows.keys() - rows.keys()),
                keys=list(rows),
                rows=list(rows.values()),
                old_numbers=_array(change.payloads.keys() - payloads.keys()),
                numbers=_array(payloads),
                payloads=list(payloads.values()),
            )
        self._check_lease(applied)
        self._commits += 1
        self._bytes_written += sum(map(len, payloads.values())) + 256 * len(change.rows)

    def scan(self, start: bytes, end: bytes, limit: int) -> list[Row]:
        with self._explained():
            rows = self._execute(
                "SELECT key, data FROM hanmq.rows WHERE cluster = %(cluster)s AND key >= %(start)b AND key < %(end)b"
                " ORDER BY key LIMIT %(limit)s",
                start=start,
                end=end,
                limit=limit,
            )
            # A successor may have changed them.
            self._check_lease(self._execute(f"SELECT id FROM hanmq.clusters WHERE {_MINE}"))
        return rows

    def read(self, numbers: list[int]) -> dict[int, bytes]:
        with self._explained():
            rows = self._execute(
                "SELECT number, data FROM hanmq.payloads"
                " WHERE cluster = %(cluster)s AND number = ANY(%(numbers)s::bigint[])",
                numbers=_array(numbers),
            )
            if len(rows) < len(numbers):
                # A successor may have deleted them, which is no damage.
                self._check_lease(self._execute(f"SELECT id FROM hanmq.clusters WHERE {_MINE}"))
        return dict(rows)

    def maintain(self) -> int:
        self._loaded.set()
        self.commit(Change())
        # Autovacuum comes once a minute, by when a busy broker has left gigabytes of dead rows.
        due = self._bytes_written > _VACUUM_AFTER_BYTES or self._commits > _VACUUM_AFTER_COMMITS
        if due and not self._vacuum.is_alive():
            self._bytes_written = self._commits = 0
            self._vacuum = threading.Thread(target=self._run_vacuum, name="hanmq-vacuum", daemon=True)
            self._vacuum.start()
        with self._explained():
            self._check_replication()
            [(size,)] = self._execute("SELECT pg_total_relation_size('hanmq.payloads')")
        return int(size)

    def admin_token(self, candidate: str) -> str:
        with self._explained():
            [(token,)] = self._execute(
                "UPDATE hanmq.clusters SET admin_token = coalesce(admin_token, %(candidate)s)"
                " WHERE id = %(cluster)s RETURNING admin_token",
                candidate=candidate,
            )
        return str(token)

    def close(self) -> None:
        self._loaded.set()
        if self._connection:
            with suppress(psycopg.Error, StorageError):
                if self._holds_lease:
                    self._execute(f"UPDATE hanmq.clusters SET lease_ends = '-infinity' WHERE {_MINE}")
            self._connection.close()
            self._connection = None
        self._holds_lease = False

    def _execute(self, statement: str, **values: object) -> list[Any]:
        connection = self._connection or self._connect()
        cursor = connection.execute(statement, {"cluster": self._cluster, "epoch": self.epoch, **values}, binary=True)
        if self._wait_cancelled:
            raise StorageError("A commit's wait for the database's standby was cancelled, so a failover could lose it.")
        return cursor.fetchall() if cursor.description else []

    def _connect(self) -> psycopg.Connection[Any]:
        self._connection = connection = psycopg.connect(autocommit=True, **self._settings)
        self._wait_cancelled = False
        connection.add_notice_handler(self._notice)
        # Whatever the database's defaults: wait for the standby, never give up, and say if another ends the wait.
        connection.execute(
            "SET synchronous_commit = on; SET statement_timeout = 0; SET jit = off;"
            " SET enable_seqscan = off; SET enable_bitmapscan = off;"
            " SET default_transaction_isolation = 'read committed'; SET client_min_messages = warning"
        )
        if connection.execute("SELECT to_regclass('hanmq.rows')").fetchall() == [(None,)]:
            connection.execute(_SCHEMA)
        check_format(connection.execute("SELECT version FROM hanmq.format").fetchall()[0][0], "The database")
        name = (self.options.cluster,)
        find = "SELECT id FROM hanmq.clusters WHERE name = %s"
        if not connection.execute(find, name).fetchall():
            connection.execute("INSERT INTO hanmq.clusters (name) VALUES (%s) ON CONFLICT DO NOTHING", name)
        [(self._cluster,)] = connection.execute(find, name).fetchall()
        return connection

    def _notice(self, notice: psycopg.errors.Diagnostic) -> None:
        # Its text may be translated, and its code is that of any warning.
        if notice.severity_nonlocalized == "WARNING" and notice.source_file in ("syncrep.c", None):
            self._wait_cancelled = True

    def _check_replication(self) -> None:
        if not self.options.allow_async_standby and self._replication_risk():
            # As it starts and as it ends, a base backup can look like a standby.
            time.sleep(_SECOND_LOOK)
            if risk := self._replication_risk():
                raise StorageError(f"A failover of the database could lose messages: {risk}")

    def _replication_risk(self) -> str | None:
        senders = self._execute(_SENDERS)
        standbys = [(name, state) for name, state, is_standby in senders if is_standby]
        if not standbys or any(state == "sync" for _, state in standbys):
            return None
        for name, state, is_standby in senders:
            if not is_standby and state in ("sync", "quorum"):
                return (
                    f"the backup tool {name!r} confirms commits in place of a standby."
                    " List only standbys in synchronous_standby_names."
                )
        if self._execute("SHOW synchronous_standby_names") != [("",)]:
            return None
        name, state = standbys[0]
        hint = "" if state else " If it is a backup tool, grant this user pg_read_all_stats, which shows that."
        return (
            f"its standby {name!r} is not synchronous. Turn on synchronous replication,"
            f" or set allow_async_standby = true if it is a read replica that is never promoted.{hint}"
        )

    def _check_lease(self, rows: list[Any]) -> None:
        if not rows:
            raise StorageError("Another broker has taken over the lease.")

    def _renew_while_loading(self) -> None:
        """Many definitions may take longer than the lease to load, and `maintain` comes only after that."""
        connection, mine = self._connection, {"cluster": self._cluster, "epoch": self.epoch}
        with suppress(psycopg.Error):
            while connection and not self._loaded.wait(1):
                connection.execute(f"UPDATE hanmq.clusters SET {_RENEWED} WHERE {_MINE} AND lease_ends > now()", mine)

    def _run_vacuum(self) -> None:
        # Truncating locks the table, and the space is about to be used again.
        with suppress(psycopg.Error), psycopg.connect(autocommit=True, **self._settings) as connection:
            connection.execute("VACUUM (SKIP_LOCKED, TRUNCATE false) hanmq.payloads, hanmq.rows, hanmq.clusters")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except psycopg.errors.DiskFull:
            raise StorageFull("The database's disk is full.") from None
        except psycopg.errors.UntranslatableCharacter:
            raise StorageUnfit(
                f"The database's encoding cannot hold the name of the `cluster`, {self.options.cluster!r},"
                " or its `advertise` host. Keep to ASCII, or use a UTF8 database."
            ) from None
        except psycopg.Error as error:
            raise StorageError(f"PostgreSQL: {' '.join(str(error).split())}") from None
