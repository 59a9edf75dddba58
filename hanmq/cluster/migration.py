"""Copies a stopped broker's folder into a cluster, whole or not at all."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from hanmq.broker.records import ID_CEILING, INCOMPLETE, QUEUE
from hanmq.broker.recovery import decode_snapshot
from hanmq.cluster.node import store_options
from hanmq.config import Config
from hanmq.core.settings import DEAD_LETTER
from hanmq.protocol.batch import count_of
from hanmq.storage import Change, Snapshot, StorageError, Store, make_store
from hanmq.storage.sqlite import SQLiteStore

_STEP_WEIGHT = 16 * 2**20
_STEP_RECORDS = 4096


def migrate_folder(folder: Path, config: Config, on_progress: Callable[[int, int], None]) -> tuple[int, int]:
    """Returns how many queues and messages were copied."""
    options = store_options(config)
    source = SQLiteStore(replace(options, location=str(folder)))
    if options.kind != "postgres":
        raise StorageError("Give the cluster's postgresql:// URL as --storage.")
    if not source.folder.database.exists():
        raise StorageError(f"There is no HanMQ storage in {folder}.")
    with closing(source), closing(make_store(options)) as target:
        snapshot = source.open()
        stored = decode_snapshot(source, snapshot)
        _clear(target, target.open())
        weights = {number: entry.weight for number, entry in stored.entries}
        step: list[int] = []
        weight = 0
        for done, number in enumerate(snapshot.entries, 1):
            step.append(number)
            weight += weights.get(number, 0)
            if weight >= _STEP_WEIGHT or len(step) == _STEP_RECORDS or done == len(snapshot.entries):
                target.commit(Change(entries={n: snapshot.entries[n] for n in step}, payloads=source.read(step)))
                on_progress(done, len(snapshot.entries))
                step, weight = [], 0
        if token := source.folder.kept_admin_token():
            target.admin_token(token)
        target.commit(Change(definitions={**snapshot.definitions, INCOMPLETE: None}))
    return len(stored.queues.keys() - {DEAD_LETTER}), sum(count_of(entry.left) for _, entry in stored.entries)


def _clear(target: Store, present: Snapshot) -> None:
    """Remove what an interrupted copy left, and mark the cluster as unusable until this one ends."""
    unused = present.definitions.keys() <= {ID_CEILING, QUEUE + DEAD_LETTER} and not present.entries
    if not unused and INCOMPLETE not in present.definitions:
        raise StorageError("The cluster has queues or messages already. Choose another name with --cluster.")
    target.commit(Change({INCOMPLETE: b"1"}, removed=list(present.entries)))
