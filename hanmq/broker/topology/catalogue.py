"""The queues that exist, their definitions, and their lifetimes."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from msgspec.structs import replace

from hanmq.broker.hooks import Hook
from hanmq.broker.persist.records import COUNTS, DEFINITION, Counts, QueueDefinition, Source, key_of
from hanmq.broker.persist.recovery import Recovered, StoredQueue
from hanmq.broker.queues.inlet import Inlet
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.queues.upkeep import Fate
from hanmq.broker.streams.feeder import Feeder
from hanmq.broker.streams.stream import Stream
from hanmq.broker.topology import forwarding, streams
from hanmq.broker.topology.exchanges import Exchanges
from hanmq.broker.topology.router import Router
from hanmq.config import QueueConfig
from hanmq.core.access import Grant
from hanmq.core.admission import Capacity
from hanmq.core.log.segment import Arrival
from hanmq.core.routing.topics import TopicTree, alternatives
from hanmq.core.settings import DEAD_LETTER, QueueSettings
from hanmq.core.stats import Totals
from hanmq.log import log
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Locked, Refused, suggestion
from hanmq.protocol.limits import check_new_name
from hanmq.protocol.reading import EVERY_KEY, Keys, Start
from hanmq.protocol.terms import AS_IN_RABBITMQ, Terms

TEMPORARY_EXPIRES = 60.0
_DEFAULTS = QueueSettings.model_construct()
_TEMPORARY = {"durable": False, "require_ack": False, "dead_letter": False}


class Catalogue:
    def __init__(self, services: Services, hooks: Mapping[str, Hook], recovered: Recovered, first_id: int) -> None:
        self._services, self._config, self._journal = services, services.config, services.journal
        self._hooks = dict(hooks)
        self.exchanges = Exchanges(services.config, services.journal, recovered.exchanges, self._reached_by_name)
        self.router = Router(services.config, services.journal, self.exchanges)
        self.queues: dict[str, Queue] = {}
        self.watching: set[Queue] = set()
        """Temporary queues that only watch: a message that matches no other is still unroutable."""
        self.retired, self.retired_temporary = Totals(corrupt=recovered.lost), Totals()
        """The totals of queues that have been deleted."""
        self._definitions: dict[Queue, QueueDefinition] = {}
        self._first_id, self._first_stream_id = first_id, 0
        self.load_templates({})
        for stored in sorted(recovered.queues, key=lambda stored: stored.definition.source is not None):
            self._add(stored, temporary=False)
        self._drop_transient()
        self.stopping = False
        """Consumers that leave now take no queue with them."""

    def load_templates(self, hooks: Mapping[str, Hook]) -> None:
        """From the config as it now is, with the hooks that it names."""
        self._hooks |= hooks
        self._templates = list(self._config.templates.values())
        self._template_tree: TopicTree[int] = TopicTree()
        for index, pattern in enumerate(self._config.templates):
            for part in alternatives(pattern):
                self._template_tree.add(part, index)

    @property
    def dead_letters(self) -> Queue:
        return self.queues[DEAD_LETTER]

    def queue(self, name: str) -> Queue:
        if name not in self.queues:
            raise Refused("not_found", f"There is no queue {name!r}. Declare it, or subscribe to create it.")
        self.queues[name].look()
        return self.queues[name]

    def stream(self, name: str, keys: Keys | None, grant: Grant, field: str) -> Stream:
        """For a user to read by these keys. `field` is what asks for a stream."""
        self.router.check_sizes(name, [Binding(key=key) for key in keys or ()])
        grant.check_keys(name, keys or EVERY_KEY)
        return streams.as_stream(self.queues.get(name), name, field)

    def lasting_queue(self, name: str) -> Queue | None:
        """One to which messages may be moved."""
        queue = self.queues.get(name)
        return None if queue is None or queue.fleeting or queue.expiring or isinstance(queue, Stream) else queue

    def is_stream(self, name: str) -> bool:
        """Or would be, by a template, if it were made."""
        if name in self.queues:
            return isinstance(self.queues[name], Stream)
        return bool((template := self._template(name)) and template.retain)

    def source_for(self, name: str, stream: str, keys: Keys | None, start: Start | None, grant: Grant) -> Source | None:
        """What a queue of this name is to be made with; None if it is there already, with that source."""
        if name in self.queues:
            streams.check_same_source(self._definitions[self.queues[name]], stream, keys)
            return None
        grant.check_manage(name)
        streams.check_stream_settings(name, None, {"retain": self.is_stream(name), "source": stream})
        return streams.new_source(self.stream(stream, keys, grant, "`source`"), keys, start, grant)

    def definition(self, queue: Queue) -> QueueDefinition:
        return self._definitions[queue]

    def hook_name(self, definition: QueueDefinition) -> str | None:
        name = definition.name
        source = self._config.queues.get(name) or (self._template(name) if definition.templated else None)
        return source.prepare if source and not definition.settings.get("retain") else None

    def has_its_hook(self, queue: Queue) -> bool:
        return (queue.preparer and queue.preparer.hook) is self._hooks.get(
            self.hook_name(self._definitions[queue]) or ""
        )

    def check_new(self, name: str, count: int = 1) -> None:
        """Refuse unless a queue with this name may be made, as the last of `count`."""
        check_new_name("a queue's name", name, self._config)
        if len(self.queues) - 1 + count > (limit := self._config.max_queues):
            raise Refused("limit_reached", f"The broker may have {limit} queues (max_queues). Delete some.")

    def default_bindings(self, name: str, grant: Grant) -> dict[Binding, bool]:
        """What a new queue is bound to if nobody says, and whether that is an admin's choice."""
        template = self._template(name)
        if template and template.bindings is not None:
            return dict.fromkeys(self.router.resolve(name, template.bindings), True)
        own = self.router.own_bindings(name)
        return {one: grant.admin for one in own if one.key != name or len(own) == 1 or grant.may_bind(one)}

    def create(
        self, name: str, grant: Grant, settings: dict[str, Any] | None, *, watching: bool = False,
        source: Source | None = None,
    ) -> Queue:  # fmt: skip
        """With no bindings. Without `settings` it is temporary."""
        template = self._template(name)
        given = (template.given() if template else {}) | (settings or {})
        owner = None if grant.admin else grant.user
        definition = QueueDefinition(name, given, owner, templated=bool(template), source=source)
        queue = self.create_from(definition, temporary=settings is None)
        if watching:
            self.watching.add(queue)
        return queue

    def create_on(self, name: str, grant: Grant, terms: Terms) -> Queue:
        """As AMQP declares one. What a template says comes first."""
        template = self._template(name)
        given = (terms.settings() | template.given()) if template else AS_IN_RABBITMQ | terms.settings()
        bindings = self.default_bindings(name, grant) if template and template.bindings else {}
        self.router.check_room(len(bindings))
        if template and "dead_letter" in template.given():
            terms = replace(terms, arguments={k: v for k, v in terms.arguments.items() if "dead-letter" not in k})
        terms = replace(terms, durable=given["durable"] or terms.durable)
        definition = QueueDefinition(name, given, None if grant.admin else grant.user, templated=bool(template))
        queue = self.create_from(replace(definition, terms=None if given.get("retain") else terms), temporary=False)
        self.router.bind(queue, bindings)
        return queue

    def create_from(self, definition: QueueDefinition, *, temporary: bool) -> Queue:
        queue = self._add(StoredQueue(self._journal.next_number(), definition), temporary=True)
        if not temporary:
            self.update(queue, {})
        log.debug("queue_created", queue=queue.name, temporary=temporary)
        return queue

    def update(self, queue: Queue, settings: dict[str, Any], *, by_admin: bool = False) -> None:
        """Replace some settings. A temporary queue becomes an ordinary one."""
        check_dead_letter_settings(queue.name, settings)
        definition = self._definitions[queue]
        given = definition.settings | settings
        if queue.temporary and given.get("durable", True) and not given.get("retain"):
            given.setdefault("require_ack", True)  # in stored settings, no value means false
        if definition.terms and settings.get("durable"):
            definition = replace(definition, terms=replace(definition.terms, durable=True))
        self.redefine(queue, replace(definition, settings=given, owner=None if by_admin else definition.owner))

    def redefine(self, queue: Queue, definition: QueueDefinition) -> None:
        number, new = queue.inlet.index.number, queue.temporary
        self.set_expiring(queue, False)
        if new or definition != self._definitions[queue]:
            self._definitions[queue] = definition
            if definition.source is None:
                queue.set_feed(None)
                self.exchanges.by_name.names_changed()
            self._journal.define(key_of(DEFINITION, number), definition, added=int(new))
        queue.configure(_settings(definition, temporary=False), definition.terms, temporary=False)
        if new:
            self._journal.define(key_of(COUNTS, number), Counts(gone=queue.log.gone), added=0)
            self.router.save(queue, self.router.links(queue))
            self.watching.discard(queue)
            self.retired_temporary.take_over(queue.totals)

    def warn_of_missing_target(self, name: str, target: object) -> None:
        if isinstance(target, str) and target not in self.queues:
            hint = f"There is no queue {target!r}{suggestion(target, islice(self.queues, 1000)) or '.'}"
            effect = f"its dead letters go to `{DEAD_LETTER}` until that queue is declared"
            log.warning("dead_letter_queue_missing", queue=name, reason=hint, effect=effect)
        elif isinstance(target, str) and self.is_stream(target):
            effect = f"its dead letters go to `{DEAD_LETTER}`"
            log.warning("dead_letter_queue_missing", queue=name, reason=f"{target!r} is a stream.", effect=effect)

    # What a queue asks.

    def fate_of(self, queue: Queue, letters: Arrival) -> Fate:
        origin, count = letters.origin, len(letters.batch)
        assert origin
        if origin.queue != queue.name:  # one that is a dead letter already is never discarded
            return {self._dead_letter_target(queue): letters}, 0
        if not (queue.forwards and origin.reason in forwarding.REASONS):
            return ({self._dead_letter_target(queue): letters}, 0) if queue.settings.dead_letter else ({}, count)
        now, capacity = self._services.runtime.now(), Capacity[Queue](self._services.memory.room)
        shares, dropped = forwarding.forward(self.exchanges, queue, letters.batch, origin.reason, now)
        fitting = {
            target.inlet: share
            for target, share in shares.items()
            if not capacity.reserve([target], len(share.batch), share.size, share.weight)
        }
        return fitting | ({self.dead_letters.inlet: letters} if len(fitting) < len(shares) else {}), dropped

    def abandoned(self, queue: Queue) -> None:
        if not self.stopping:
            self.delete(queue)

    def set_expiring(self, queue: Queue, expiring: bool) -> None:
        if queue.expiring != expiring:
            queue.set_expiring(expiring)
            self.exchanges.by_name.names_changed()
            self.router.set_routed(queue, self.router.links(queue), not expiring)

    def delete(self, queue: Queue) -> int:
        """Returns how many messages go with it."""
        check_deletable(queue.name)
        streams.check_unfed(queue, "deleted")
        count = queue.count
        self.router.unbind(queue, list(self.router.links(queue)))
        queue.close()
        del self.queues[queue.name]
        self.exchanges.by_name.names_changed()
        self.watching.discard(queue)
        (self.retired_temporary if queue.fleeting else self.retired).take_over(queue.totals)
        # One id is left out, so that a listener can tell a queue that is made anew.
        if isinstance(queue, Stream):
            self._first_stream_id = max(self._first_stream_id, queue.log.tail.next_id + 1)
        else:
            self._first_id = max(self._first_id, queue.log.tail.next_id + 1)
        definition = replace(self._definitions.pop(queue), deleted=True)
        if not queue.temporary:
            self._journal.define(key_of(DEFINITION, queue.inlet.index.number), definition, added=0)
        log.debug("queue_deleted", queue=queue.name, messages=count)
        return count

    def removed(self, queue: Queue) -> None:
        if not queue.temporary:
            self._journal.define(key_of(DEFINITION, queue.inlet.index.number), None, added=-1)
            self._journal.define(key_of(COUNTS, queue.inlet.index.number), None, added=0)

    def _dead_letter_target(self, queue: Queue) -> Inlet:
        target = self.lasting_queue(queue.settings.dead_letter)
        if target is None or target is queue:
            return self.dead_letters.inlet
        if queue.durable and not target.durable and self._services.memory.room <= 0:
            return self.dead_letters.inlet
        return target.inlet

    def _reached_by_name(self, name: str) -> Queue | None:
        queue = self.queues.get(name)
        return None if queue is None or queue.expiring or queue.feed or name == DEAD_LETTER else queue

    def _drop_transient(self) -> None:
        """What was declared over AMQP as not durable, or as exclusive, ends with its broker."""
        for queue in [queue for queue in self.queues.values() if queue.terms and not queue.terms.outlives_restart]:
            self.delete(queue)
        for name in [name for name, terms in self.exchanges.terms.items() if not terms.durable]:
            self.router.delete_exchange(name)

    def _template(self, name: str) -> QueueConfig | None:
        matches = (
            [index for node in self._template_tree.match(name) for index in node.targets] if self._templates else []
        )
        return self._templates[min(matches)] if matches else None

    def _add(self, stored: StoredQueue, *, temporary: bool) -> Queue:
        definition, settings = stored.definition, _settings(stored.definition, temporary=temporary)
        hook = self._hooks.get(self.hook_name(definition) or "")
        kind, first_id = (Stream, self._first_in_stream(stored.counts)) if settings.retain else (Queue, self._first_id)
        if not (settings.durable and self._journal.durable):
            stored.counts.gone = first_id - 1
        queue = kind(self._services, self, definition.name, stored.number, settings, stored.counts, first_id, hook)
        queue.configure(settings, definition.terms, temporary=temporary)
        self.exchanges.by_name.names_changed()
        if definition.deleted:
            queue.close()
        else:
            self.queues[queue.name], self._definitions[queue] = queue, definition
            self.router.restore(queue, stored.bindings)
            if source := definition.source:
                stream = streams.as_stream(self.queues[source.stream], source.stream, "`source`")
                queue.set_feed(Feeder(self._services, queue, stream, source))
        return queue

    def _first_in_stream(self, counts: Counts) -> int:
        """By the clock, so that no position means something else once the store has been lost or replaced."""
        return max(self._first_stream_id, counts.next_id, int(self._services.runtime.now() * 1e6))


def _settings(definition: QueueDefinition, *, temporary: bool) -> QueueSettings:
    given = {"expires": TEMPORARY_EXPIRES, **definition.settings, **_TEMPORARY} if temporary else definition.settings
    return _settings_from(tuple((given | streams.STREAM_SETTINGS if given.get("retain") else given).items()))


@lru_cache(256)
def _settings_from(given: tuple[tuple[str, Any], ...]) -> QueueSettings:
    """Most queues have the same, and can share them."""
    return _DEFAULTS.model_copy(update=dict(given))


def check_unlocked(queue: Queue | None, holder: object) -> None:
    if queue and queue.terms and queue.terms.exclusive and queue.holder is not holder:
        raise Locked("conflict", f"The queue {queue.name!r} is exclusive, and belongs to another connection.")


def check_deletable(name: str) -> None:
    if name == DEAD_LETTER:
        raise Refused("conflict", f"The queue `{DEAD_LETTER}` always exists. Purge it instead.")


def check_dead_letter_settings(name: str, settings: dict[str, Any]) -> None:
    if name == DEAD_LETTER:
        for key in ("durable", "require_ack", "expires", "ttl", "max_messages", "max_bytes", "overflow", "retain"):
            if key in settings and settings[key] != (key == "require_ack" or getattr(_DEFAULTS, key)):
                raise Refused("conflict", f"`{key}` cannot be changed for the queue `{DEAD_LETTER}`.")
