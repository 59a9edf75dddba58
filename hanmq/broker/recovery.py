"""Rebuilds a broker from its store's snapshot and its configuration. No payload is read for it."""

import time
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING

import msgspec

from hanmq.broker import records
from hanmq.broker.records import EXCHANGE, QUEUE, Damaged, Entry, ExchangeDefinition, IdCeiling, QueueDefinition
from hanmq.broker.registry import check_dead_letter_settings, fix_require_ack
from hanmq.config import ConfigError, QueueConfig
from hanmq.core.exchanges import EXCHANGES, Kind
from hanmq.core.settings import DEAD_LETTER
from hanmq.log import log
from hanmq.protocol.errors import Refused
from hanmq.storage import Snapshot, Store
from hanmq.storage.base import StorageUnfit

if TYPE_CHECKING:
    from hanmq.broker.broker import Broker


@dataclass
class Stored:
    """A snapshot, checked and decoded."""

    queues: dict[str, QueueDefinition] = field(default_factory=dict)
    exchanges: dict[str, Kind] = field(default_factory=dict)
    entries: list[tuple[int, Entry]] = field(default_factory=list)
    id_ceiling: int = 1
    last_record: int = 0
    unreadable: list[int] = field(default_factory=list)


def read_store(store: Store) -> Stored:
    return decode_snapshot(store, store.open())


def decode_snapshot(store: Store, snapshot: Snapshot) -> Stored:
    if records.INCOMPLETE in snapshot.definitions:
        raise StorageUnfit("A `hanmq migrate` into this storage was interrupted. Run it again.")
    stored = Stored(last_record=max(snapshot.entries, default=0))
    for name, sealed in snapshot.definitions.items():
        try:
            definition = records.unseal_definition(name, sealed)
        except Damaged:
            raise StorageUnfit(f"The stored definition {name!r} is damaged. Restore a backup.") from None
        match definition:
            case QueueDefinition():
                stored.queues[name.removeprefix(QUEUE)] = definition
            case ExchangeDefinition():
                stored.exchanges[name.removeprefix(EXCHANGE)] = definition.kind
            case IdCeiling():
                stored.id_ceiling = definition.above_every_id
    for number, sealed in snapshot.entries.items():
        if entry := _read_entry(store, number, sealed):
            if not entry.damaged:
                stored.entries.append((number, entry))
        else:
            stored.unreadable.append(number)
    for _, entry in stored.entries:
        if entry.queue not in stored.queues:
            raise StorageUnfit(f"The stored definition of the queue {entry.queue!r} is missing. Restore a backup.")
    stored.entries.sort(key=lambda pair: pair[1].first)
    return stored


def _read_entry(store: Store, number: int, sealed: bytes) -> Entry | None:
    try:
        return records.unseal_entry(number, sealed)
    except Damaged:
        pass
    try:
        entry = records.unseal_payload(number, store.read([number]).get(number)).entry
    except Damaged:
        log.error("corrupt_record", queue=None, messages=None, record=number)
        return None
    # The messages are sound. Only their acks are lost, so some may be delivered again.
    log.error("corrupt_entry_rebuilt", queue=entry.queue, messages=entry.end - entry.first, record=number)
    return entry


def restore(broker: "Broker", stored: Stored) -> None:
    registry, config = broker.registry, broker.config
    for name, kind in stored.exchanges.items():
        registry.exchanges[name] = EXCHANGES[kind]()
    for name, definition in stored.queues.items():
        given_by_admin = any(definition.bindings.values()) and not definition.templated
        if definition.owner == "" and (definition.configured or given_by_admin):
            definition.owner = None
        if definition.configured and name not in config.queues:
            definition.configured, definition.bindings, definition.table = False, {}, b""
            definition.settings.pop("expires", None)
            broker.journal.define(QUEUE + name, definition)
            log.warning("queue_left_config", queue=name, effect="it keeps its messages and loses its bindings")

    key, made = "", set[str]()
    try:
        for name, exchange in config.exchanges.items():
            key = f"exchanges.{name}"
            if stored.exchanges.get(name, exchange.kind) != exchange.kind:
                _retype_exchange(broker, stored, name)
            if name not in registry.exchanges:
                made.add(name)
            registry.declare_exchange(name, exchange.kind)
        for name, template in config.templates.items():
            key = f"templates.{name}"
            registry.resolve(name, template.bindings or [])
        for name, queue in ({DEAD_LETTER: QueueConfig()} | config.queues).items():
            key = f"queues.{name}"
            stored.queues[name] = definition = _configured(broker, name, queue, stored.queues.get(name), made)
            broker.journal.define(QUEUE + name, definition)
    except Refused as error:
        raise ConfigError(f"Bad configuration: `{key}`: {error.reason}") from None

    for name, definition in stored.queues.items():
        registry.add(name, definition)
    for name, table in (config.templates | config.queues).items():
        registry.warn_of_missing_target(name, table.dead_letter)
    now = time.time()
    for number, entry in stored.entries:
        owner, segment = registry.queues[entry.queue], entry.segment(number)
        if entry.left:
            owner.state.add(segment, entry.left, now)
        else:
            owner.changed(segment)  # it was kept only for a listener, so this removes it
    registry.retired.corrupt += len(stored.unreadable)


def _retype_exchange(broker: "Broker", stored: Stored, name: str) -> None:
    """A binding means something else to another kind of exchange, so none is carried over."""
    log.warning("exchange_kind_changed", exchange=name, effect="it loses its bindings")
    del broker.registry.exchanges[name]
    for queue, definition in stored.queues.items():
        if any(binding.exchange == name for binding in definition.bindings):
            definition.bindings = {b: admin for b, admin in definition.bindings.items() if b.exchange != name}
            broker.journal.define(QUEUE + queue, definition)


def _configured(
    broker: "Broker", name: str, queue: QueueConfig, before: QueueDefinition | None, new_exchanges: set[str]
) -> QueueDefinition:
    """A table is applied when it is new or has changed, so that what commands did outlasts a restart."""
    registry, settings = broker.registry, queue.given()
    check_dead_letter_settings(name, settings)
    configured = name in broker.config.queues
    if name != DEAD_LETTER:
        registry.check_new([name])
    if queue.bindings is None and name != DEAD_LETTER:
        bindings = dict.fromkeys(registry.own_bindings(name), True)
    else:
        bindings = dict.fromkeys(registry.resolve(name, queue.bindings or []), True)
    table = sha256(msgspec.json.encode([settings, sorted(bindings)], order="sorted")).digest()
    if before and (before.table == table or not (configured or before.configured)):
        before.bindings |= {binding: True for binding in bindings if binding.exchange in new_exchanges}
        return before
    if name == DEAD_LETTER or (before and before.settings.get("require_ack")):
        settings.setdefault("require_ack", True)
    elif before is None:
        fix_require_ack(settings)
    return QueueDefinition(settings, bindings, configured=configured, table=table, owner=None)
