"""What a start reads from the store: definitions, each queue's counts, and producers. No entry and no payload."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from hanmq.broker.persist import records
from hanmq.broker.persist.producers import Producer, read_producers
from hanmq.broker.persist.records import Counts, Damaged, ExchangeDefinition, Onward, QueueDefinition, Root
from hanmq.broker.persist.upgrade import upgrade
from hanmq.log import log
from hanmq.protocol.bindings import Binding
from hanmq.storage import StorageFull, Store
from hanmq.storage.base import StorageUnfit, rows_under


@dataclass
class StoredQueue:
    number: int
    definition: QueueDefinition
    counts: Counts = field(default_factory=Counts)
    bindings: dict[Binding, tuple[int, bool]] = field(default_factory=dict)
    """Each one's number, and whether an admin gave it."""


@dataclass
class Recovered:
    root: Root
    queues: list[StoredQueue] = field(default_factory=list)
    exchanges: dict[int, ExchangeDefinition | Onward] = field(default_factory=dict)
    producers: dict[bytes, Producer] = field(default_factory=dict)
    lost: int = 0
    """Messages in commits that the store no longer has."""


def open_store(store: Store) -> Recovered:
    try:
        store.open()
    except StorageFull as error:
        raise StorageUnfit(f"{error} Free some space and start again.") from None
    if any(rows_under(store, records.INCOMPLETE)):
        raise StorageUnfit("A `hanmq migrate` into this storage was interrupted. Run it again.")
    return recover(store)


def recover(store: Store) -> Recovered:
    try:
        lost = upgrade(store)
        recovered = _read(store)
    except Damaged:
        raise StorageUnfit("A stored definition, or a queue's counts, is damaged. Restore a backup.") from None
    recovered.lost = lost
    if mark := commits_lost(store):
        root, effect = recovered.root, "the last commits are gone, with their messages, acks and definitions"
        log.error(
            "commits_lost", commits=mark.commits - root.commits, messages=mark.messages - root.messages, effect=effect
        )
        recovered.lost += mark.messages - root.messages
        # Clients have seen ids from those commits.
        root.id_ceiling = max(root.id_ceiling, mark.id_ceiling)
    return recovered


def commits_lost(store: Store) -> Root | None:
    """The root as it last was, if the store has fallen back to an earlier one."""
    with suppress(Damaged):
        mark = records.unseal_root(records.ROOT, store.last_mark())
        if mark.commits > (_root(store) or Root()).commits:
            return mark
    return None


def _read(store: Store) -> Recovered:
    root = _root(store)
    if not root and (store.last_mark() or any(rows_under(store, records.SEGMENT))):
        raise StorageUnfit("The storage is damaged: its definitions are missing. Restore a backup.")
    recovered = Recovered(root or Root(), producers=read_producers(store))
    queues: dict[int, StoredQueue] = {}
    for number, row in _numbered(store, records.DEFINITION):
        if isinstance(definition := records.unseal_definition(*row), ExchangeDefinition | Onward):
            recovered.exchanges[number] = definition
        else:
            queues[number] = StoredQueue(number, definition)
    counts = {number: records.unseal_counts(*row) for number, row in _numbered(store, records.COUNTS)}
    bindings = [(number, records.unseal_binding(*row)) for number, row in _numbered(store, records.BINDING)]
    missing = recovered.root.definitions - len(queues) - len(recovered.exchanges) - len(bindings)
    if missing or counts.keys() != queues.keys() or any(bound.queue not in queues for _, bound in bindings):
        raise StorageUnfit("The storage is damaged: a definition, or a queue's counts, is missing. Restore a backup.")
    for number, bound in bindings:
        queues[bound.queue].bindings[bound.binding] = number, bound.by_admin
    for queue in queues.values():
        queue.counts = counts[queue.number]
    recovered.queues = list(queues.values())
    return recovered


def _numbered(store: Store, kind: bytes) -> Iterator[tuple[int, tuple[bytes, bytes]]]:
    return ((int.from_bytes(row[0][1:]), row) for row in rows_under(store, kind))


def _root(store: Store) -> Root | None:
    return next((records.unseal_root(*row) for row in rows_under(store, records.ROOT)), None)
