"""Applies the config file to the catalogue. A queue's table is applied when it is new or has changed."""

from hashlib import sha256

import msgspec
from msgspec.structs import replace

from hanmq.broker.persist.records import QueueDefinition
from hanmq.broker.topology.catalogue import Catalogue, check_dead_letter_settings
from hanmq.config import Config, ConfigError, QueueConfig
from hanmq.core.settings import DEAD_LETTER
from hanmq.log import log
from hanmq.protocol.errors import Refused


def apply_config(catalogue: Catalogue, config: Config) -> None:
    router, key, made = catalogue.router, "", set[str]()
    for name, queue in catalogue.queues.items():
        if (definition := catalogue.definition(queue)).configured and name not in config.queues and name != DEAD_LETTER:
            settings = {setting: value for setting, value in definition.settings.items() if setting != "expires"}
            catalogue.redefine(queue, replace(definition, settings=settings, configured=False, table=b""))
            router.unbind(queue, list(router.links(queue)))
            log.warning("queue_left_config", queue=name, effect="it keeps its messages and loses its bindings")
    try:
        for name, exchange in config.exchanges.items():
            key = f"exchanges.{name}"
            if name in router.exchanges and router.exchanges[name].kind != exchange.kind:
                # A binding means something else to another kind of exchange, so none is carried over.
                router.delete_exchange(name)
                log.warning("exchange_kind_changed", exchange=name, effect="it loses its bindings")
            made |= {name} - router.exchanges.keys()
            router.declare_exchange(name, exchange.kind)
        for name, template in config.templates.items():
            key = f"templates.{name}"
            router.resolve(name, template.bindings or [])
        for name, table in ({DEAD_LETTER: None} | config.queues).items():
            key = f"queues.{name}"
            _apply_table(catalogue, name, table, made)
    except Refused as error:
        raise ConfigError(f"Bad configuration: `{key}`: {error.reason}") from None
    for name, table in (config.templates | config.queues).items():
        catalogue.warn_of_missing_target(name, table.dead_letter)


def _apply_table(catalogue: Catalogue, name: str, table: QueueConfig | None, new_exchanges: set[str]) -> None:
    router, queue = catalogue.router, catalogue.queues.get(name)
    settings, written = (table.given(), table.bindings) if table else ({}, None)
    check_dead_letter_settings(name, settings)
    catalogue.check_new(name, int(queue is None and name != DEAD_LETTER))
    own = written is None and name != DEAD_LETTER
    bindings = dict.fromkeys(router.own_bindings(name) if own else router.resolve(name, written or []), True)
    digest = sha256(msgspec.json.encode([settings, sorted(bindings)], order="sorted")).digest()
    definition = QueueDefinition(name, settings, configured=bool(table), table=digest)
    if queue is None:
        queue = catalogue.create_from(definition, temporary=False)
    elif not table or catalogue.definition(queue).table == digest:
        bindings = {binding: True for binding in bindings if binding.exchange in new_exchanges}
    else:
        if queue.settings.require_ack:
            settings.setdefault("require_ack", True)
        before = catalogue.definition(queue).settings
        dropped = [*before.keys() - settings.keys(), *(one.written() for one in router.links(queue).keys() - bindings)]
        log.info("queue_table_applied", queue=name, dropped=[str(item) for item in dropped[:20]])
        catalogue.redefine(queue, definition)
        router.unbind(queue, list(router.links(queue)))
    router.check_room(router.count_new(queue, bindings))
    router.bind(queue, bindings)
