"""Copies a stopped broker's folder into a cluster, whole or not at all."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import batched
from pathlib import Path

from hanmq.broker.persist import records
from hanmq.broker.persist.records import INCOMPLETE, Damaged
from hanmq.broker.persist.recovery import commits_lost, recover
from hanmq.cluster.node import store_options
from hanmq.config import Config
from hanmq.core.settings import DEAD_LETTER
from hanmq.storage import Change, StorageError, Store, make_store
from hanmq.storage.base import OLD_DEFINITION, OLD_ENTRY, rows_under
from hanmq.storage.sqlite import SQLiteStore

_STEP_BYTES = 16 * 2**20
_STEP_ROWS = 4096
_READ_AT_ONCE = 8


def migrate_folder(folder: Path, config: Config, on_progress: Callable[[int], None]) -> tuple[int, int]:
    """The folder may be in either format. Returns how many queues and messages were copied."""
    options = store_options(config)
    source = SQLiteStore(replace(options, location=str(folder)))
    if options.kind != "postgres":
        raise StorageError("Give the cluster's postgresql:// URL as --storage.")
    if not source.folder.database.exists():
        raise StorageError(f"There is no HanMQ storage in {folder}.")
    with closing(source), closing(make_store(replace(options, may_convert=False))) as target:
        source.may_rebuild = False
        source.open()
        if commits_lost(source):
            raise StorageError(f"{folder} has lost its last commits. Run a broker on it once, to learn how much.")
        target.open()
        _clear(target)
        change, size, done = Change(), 0, 0
        for some in batched(rows_under(source, b""), _READ_AT_ONCE):
            payloads = source.read([record for key, _ in some for record in _records_of(key)])
            change.rows.update(some)
            change.payloads.update(payloads)
            size, done = size + sum(map(len, payloads.values())), done + len(payloads)
            if size >= _STEP_BYTES or len(change.rows) >= _STEP_ROWS:
                target.commit(change)
                on_progress(done)
                change, size = Change(), 0
        target.commit(change)
        if token := source.folder.kept_admin_token():
            target.admin_token(token)
        queues = [queue for queue in recover(target).queues if not queue.definition.deleted]
        target.commit(Change({INCOMPLETE: None}))
    names = {queue.definition.name for queue in queues} - {DEAD_LETTER}
    return len(names), sum(tally.count for queue in queues for tally in queue.counts.lanes)


def _records_of(key: bytes) -> list[int]:
    """The payload that a row stands for, if any."""
    if key.startswith(OLD_ENTRY):
        return [int(key.removeprefix(OLD_ENTRY))]
    with suppress(Damaged):
        return [records.read_segment_key(key)[1]]
    return []


def _clear(target: Store) -> None:
    """Remove what an interrupted copy left, and mark the cluster as unusable until this one ends."""
    if not any(rows_under(target, INCOMPLETE)) and not any(rows_under(target, OLD_DEFINITION + INCOMPLETE)):
        present = recover(target)
        used = [q for q in present.queues if q.definition.name != DEAD_LETTER or any(t.count for t in q.counts.lanes)]
        if used or present.exchanges:
            raise StorageError("The cluster has queues or messages already. Choose another name with --cluster.")
    target.commit(Change({INCOMPLETE: b"1"}))
    keys = (key for key, _ in rows_under(target, b"") if key != INCOMPLETE)
    for some in batched(keys, _STEP_ROWS):
        target.commit(Change(dict.fromkeys(some), {record: None for key in some for record in _records_of(key)}))
