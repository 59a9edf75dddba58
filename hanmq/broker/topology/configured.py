"""Applies the config file to the catalogue. A queue's table is applied when it is new or has changed."""

from collections.abc import Collection
from hashlib import sha256
from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from hanmq.broker.persist.records import Counts, ExchangeDefinition, QueueDefinition, Root, Source
from hanmq.broker.persist.recovery import Recovered, StoredQueue
from hanmq.broker.topology.catalogue import Catalogue, check_dead_letter_settings
from hanmq.broker.topology.streams import check_same_source, check_stream_settings, no_bindings
from hanmq.config import Config, ConfigError, QueueConfig
from hanmq.core.access import Grant
from hanmq.core.settings import DEAD_LETTER
from hanmq.log import log
from hanmq.protocol.errors import Refused
from hanmq.protocol.reading import EVERY_KEY


def apply_config(catalogue: Catalogue, config: Config, log: Any = log) -> None:
    router, key, made = catalogue.router, "", set[str]()
    for name, queue in catalogue.queues.items():
        if (definition := catalogue.definition(queue)).configured and name not in config.queues and name != DEAD_LETTER:
            settings = {setting: value for setting, value in definition.settings.items() if setting != "expires"}
            catalogue.redefine(queue, replace(definition, settings=settings, configured=False, table=b"", source=None))
            router.unbind(queue, list(router.links(queue)))
            log.warning(
                "queue_left_config", queue=name, effect="it keeps its messages and loses its bindings or source"
            )
    try:
        for name, exchange in config.exchanges.items():
            key = f"exchanges.{name}"
            if name in router.exchanges and router.exchanges[name].kind != exchange.kind:
                # A binding means something else to another kind of exchange, so none is carried over.
                router.delete_exchange(name)
                log.warning("exchange_kind_changed", exchange=name, effect="it loses its bindings")
            made |= set() if name in router.exchanges else {name}
            router.exchanges.declare(name, exchange.kind)
            router.exchanges.keep(name)
        for name, template in config.templates.items():
            key = f"templates.{name}"
            router.resolve(name, template.bindings or [])
            check_stream_settings(name, None, template.given() | {"prepare": template.prepare})
            if template.source is not None or any(template.reading()):
                raise Refused("conflict", "A template has no `source`. Give it to each queue.")
        tables = sorted(config.queues.items(), key=lambda item: item[1].source is not None)
        for name, table in ({DEAD_LETTER: None} | dict(tables)).items():
            key = f"queues.{name}"
            _apply_table(catalogue, name, table, made, log)
    except Refused as error:
        undo = " For that, the broker must be running without this change." * ("Delete it first" in error.reason)
        raise ConfigError(f"Bad configuration: `{key}`: {error.reason}{undo}") from None


def warn_of_missing_targets(catalogue: Catalogue, config: Config) -> None:
    for name, table in (config.templates | config.queues).items():
        catalogue.warn_of_missing_target(name, table.dead_letter)


def outline(catalogue: Catalogue, names: Collection[str]) -> Recovered:
    """The exchanges and some queues, with no messages, on which a config can be tried."""
    queues = {name: catalogue.queues[name] for name in (*names, DEAD_LETTER) if name in catalogue.queues}
    sources = [source.stream for queue in queues.values() if (source := catalogue.definition(queue).source)]
    outlined, numbers = Recovered(Root()), count(1)
    for queue in {*queues.values(), *map(catalogue.queues.__getitem__, sources)}:
        counts = Counts(next_id=queue.log.tail.next_id, gone=queue.log.gone, gone_at=queue.log.gone_at)
        bindings = {binding: (link.number, link.by_admin) for binding, link in catalogue.router.links(queue).items()}
        definition = replace(catalogue.definition(queue), terms=None)
        outlined.queues.append(StoredQueue(queue.inlet.index.number, definition, counts, bindings))
    for name in filter(catalogue.exchanges.is_declared, catalogue.exchanges):
        terms = catalogue.exchanges.terms.get(name)
        outlined.exchanges[next(numbers)] = ExchangeDefinition(
            name, catalogue.exchanges[name].kind, terms and replace(terms, durable=True)
        )
    return outlined


def remake(catalogue: Catalogue, name: str, table: QueueConfig) -> None:
    """A queue of the file's that has been deleted."""
    _apply_table(catalogue, name, table, set(), log)


def _apply_table(catalogue: Catalogue, name: str, table: QueueConfig | None, new_exchanges: set[str], log: Any) -> None:
    router, queue = catalogue.router, catalogue.queues.get(name)
    settings, written = (table.given(), table.bindings) if table else ({}, None)
    check_dead_letter_settings(name, settings)
    catalogue.check_new(name, int(queue is None and name != DEAD_LETTER))
    source = _source_of(catalogue, name, table) if table else None
    own = written is None and name != DEAD_LETTER and source is None
    bindings = dict.fromkeys(router.own_bindings(name) if own else router.resolve(name, written or []), True)
    digest = sha256(msgspec.json.encode([settings, sorted(bindings)], order="sorted")).digest()
    definition = QueueDefinition(name, settings, configured=bool(table), table=digest, source=source)
    if queue is None:
        queue = catalogue.create_from(definition, temporary=False)
    elif not table or catalogue.definition(queue).table == digest:
        bindings = {binding: True for binding in bindings if binding.exchange in new_exchanges}
    else:
        if queue.settings.require_ack:
            settings.setdefault("require_ack", True)
        if queue.settings.paused:
            settings.setdefault("paused", True)
        before = catalogue.definition(queue).settings
        dropped = [*before.keys() - settings.keys(), *(one.written() for one in router.links(queue).keys() - bindings)]
        log.info("queue_table_applied", queue=name, dropped=[str(item) for item in dropped[:20]])
        catalogue.redefine(queue, definition)
        router.unbind(queue, list(router.links(queue)))
    router.check_room(router.count_new(queue, bindings))
    router.bind(queue, bindings)


def _source_of(catalogue: Catalogue, name: str, table: QueueConfig) -> Source | None:
    """Checks all that a table says about streams."""
    queue, (keys, start) = catalogue.queues.get(name), table.reading()
    unsaid = {"retain": None, "durable": True, "prepare": table.prepare, "source": table.source}
    check_stream_settings(name, queue, unsaid | table.given())
    if table.source is not None and (table.bindings or name == DEAD_LETTER):
        raise no_bindings(name) if table.bindings else Refused("conflict", f"`{DEAD_LETTER}` takes no `source`.")
    if queue:
        check_same_source(catalogue.definition(queue), table.source, keys or EVERY_KEY)
        return catalogue.definition(queue).source
    if table.source is None:
        return None
    return catalogue.source_for(name, table.source, keys, start, Grant("the file", admin=True))
