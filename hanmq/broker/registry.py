"""The queues and exchanges that exist, the bindings between them, and every change to those."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from hanmq.broker.queue import Queue
from hanmq.broker.records import EXCHANGE, QUEUE, ExchangeDefinition, QueueDefinition
from hanmq.broker.stats import Totals
from hanmq.config import QueueConfig
from hanmq.core.exchanges import EXCHANGES, Exchange, Kind, TopicExchange
from hanmq.core.grants import Grant
from hanmq.core.ranges import NO_ID
from hanmq.core.settings import DEAD_LETTER, QueueSettings
from hanmq.core.topics import TopicTree, alternatives
from hanmq.log import log
from hanmq.protocol.bindings import DEFAULT_EXCHANGE, Binding
from hanmq.protocol.errors import Refused, suggestion
from hanmq.protocol.limits import check_name, too_large

if TYPE_CHECKING:
    from hanmq.broker.broker import Broker

TEMPORARY_EXPIRES = 60.0


class Registry:
    dead_letters: Queue
    unroutable_route: frozenset[Queue]

    def __init__(self, broker: "Broker") -> None:
        self._broker, self._config = broker, broker.config
        self.queues: dict[str, Queue] = {}
        self.exchanges: dict[str, Exchange[Queue]] = {DEFAULT_EXCHANGE: TopicExchange()}
        self.watching: set[Queue] = set()
        """Temporary queues that only watch: a message that matches no other is still unroutable."""
        self.retired = Totals()
        """The totals of queues that have been deleted."""
        self.retired_temporary = Totals()
        self._binding_count = 0
        self._templates = list(self._config.templates.values())
        self._template_tree: TopicTree[int] = TopicTree()
        for index, pattern in enumerate(self._config.templates):
            for part in alternatives(pattern):
                self._template_tree.add(part, index)

    def queue(self, name: str) -> Queue:
        if name not in self.queues:
            raise Refused("not_found", f"There is no queue {name!r}. Declare it, or subscribe to create it.")
        self.queues[name].absorb()
        return self.queues[name]

    def exchange(self, name: str) -> Exchange[Queue]:
        if name not in self.exchanges:
            raise Refused("not_found", f"There is no exchange {name!r}. Declare it first.")
        return self.exchanges[name]

    def template_for(self, name: str) -> QueueConfig | None:
        matches = [index for node in self._template_tree.match(name) for index in node.targets]
        return self._templates[min(matches)] if matches else None

    def check_new(self, names: list[str]) -> None:
        """Refuse unless queues with these names may be made."""
        for name in names:
            self._check_name("a queue's name", name)
        if names and len(self.queues) - 1 + len(names) > (limit := self._config.max_queues):
            raise Refused("limit_reached", f"The broker may have {limit} queues (max_queues). Delete some.")

    def check_sizes(self, name: str, written: Iterable[Binding]) -> None:
        """Before a grant is asked, as matching takes time."""
        check_name("a name", name, self._config)
        for binding in written:
            check_name("an exchange's name", binding.exchange, self._config)
            for pattern in alternatives(binding.key):
                check_name("a pattern", pattern, self._config)

    def resolve(self, name: str, written: Iterable[Binding]) -> list[Binding]:
        """The bindings that written ones stand for, if the queue may have them."""
        bindings = [one for binding in written for one in self.exchange(binding.exchange).normalised(binding)]
        if bindings and name == DEAD_LETTER:
            raise Refused("conflict", f"The queue `{DEAD_LETTER}` takes no bindings.")
        for binding in bindings:
            check_name("a pattern", binding.key, self._config)
            if (size := sum(len(n) + len(v) for n, v in binding.headers)) > self._config.max_headers:
                raise too_large("The size of a binding's headers", size, "max_headers", self._config.max_headers)
        self.check_binding_count({name: bindings})
        return bindings

    def check_binding_count(self, wanted: Mapping[str, Iterable[Binding]]) -> None:
        count = self._binding_count
        for name, bindings in wanted.items():
            present = self.queues[name].definition.bindings if name in self.queues else {}
            count += sum(binding not in present for binding in bindings)
        if count > max(self._binding_count, limit := self._config.max_bindings):
            raise Refused("limit_reached", f"The broker may have {limit} bindings (max_bindings). Unbind some.")

    def default_bindings(self, name: str, grant: Grant) -> dict[Binding, bool]:
        """What a new queue is bound to if nobody says, and whether that is an admin's choice."""
        template = self.template_for(name)
        if template and template.bindings is not None:
            return dict.fromkeys(self.resolve(name, template.bindings), True)
        own = self.own_bindings(name)
        return {
            binding: grant.admin for binding in own if binding.key != name or len(own) == 1 or grant.may_bind(binding)
        }

    def own_bindings(self, name: str) -> list[Binding]:
        """The name as a pattern, and as a key too if `|` makes those differ."""
        return [*dict.fromkeys([*self.resolve(name, [Binding(key=name)]), Binding(key=name)])]

    def create(self, name: str, bindings: dict[Binding, bool], grant: Grant, settings: dict[str, Any] | None) -> Queue:
        """Without `settings` it is temporary."""
        template, temporary = self.template_for(name), settings is None
        given = (template.given() if template else {}) | (settings or {})
        owner = None if grant.admin else grant.user
        definition = QueueDefinition(given, bindings, templated=bool(template), owner=owner)
        if not temporary:
            fix_require_ack(given)
        queue = self.add(name, definition, temporary=temporary)
        self._save(queue)
        log.debug("queue_created", queue=name, temporary=temporary)
        return queue

    def add(self, name: str, definition: QueueDefinition, *, temporary: bool = False) -> Queue:
        """Bring a queue to life, without storing its definition."""
        source = self._config.queues.get(name) or (self.template_for(name) if definition.templated else None)
        hook = source.prepare if source else None
        queue = Queue(self._broker, name, definition, _settings(definition, temporary=temporary), hook)
        queue.temporary = temporary
        self.queues[name] = queue
        self._route(queue, definition.bindings, on=True)
        if name == DEAD_LETTER:
            self.dead_letters, self.unroutable_route = queue, frozenset([queue])
        queue.poke()
        return queue

    def update(self, queue: Queue, settings: dict[str, Any]) -> None:
        """Replace some settings. A temporary queue becomes an ordinary one."""
        check_dead_letter_settings(queue.name, settings)
        self.keep(queue)
        queue.definition.settings |= settings
        if queue.temporary:
            fix_require_ack(queue.definition.settings)
            self.watching.discard(queue)
            self.retired_temporary.add(queue.totals)
            queue.totals, queue.temporary = Totals(), False
        queue.configure(_settings(queue.definition, temporary=False))
        self._save(queue)

    def bind(self, queue: Queue, bindings: Iterable[Binding], *, by_admin: bool) -> bool:
        """Returns whether any binding was new."""
        self.keep(queue)
        new = {binding: by_admin for binding in bindings if binding not in queue.definition.bindings}
        if new:
            queue.definition.bindings |= new
            self._route(queue, new, on=True)
            self._save(queue)
            for subscription in list(queue.subscribers.all):
                subscription.outbox.session.recheck(queue)
        return bool(new)

    def unbind(self, queue: Queue, bindings: Iterable[Binding]) -> None:
        if present := {binding for binding in bindings if binding in queue.definition.bindings}:
            if not queue.expiring:
                self._route(queue, present, on=False)
            for binding in present:
                del queue.definition.bindings[binding]
            self._save(queue)

    def warn_of_missing_target(self, name: str, target: object) -> None:
        if isinstance(target, str) and target not in self.queues:
            hint = f"There is no queue {target!r}{suggestion(target, islice(self.queues, 1000)) or '.'}"
            effect = f"its dead letters go to `{DEAD_LETTER}` until that queue is declared"
            log.warning("dead_letter_queue_missing", queue=name, reason=hint, effect=effect)

    def expire(self, queue: Queue) -> None:
        """Let nothing more in, move out what is left, and delete the queue once it is empty."""
        if not queue.expiring:
            self._route(queue, queue.definition.bindings, on=False)
            queue.expiring = True
        queue.state.doom_waiting(0, NO_ID, "queue_expired")
        if not queue.state.backlog.count and not queue.expected:
            self.delete(queue)

    def keep(self, queue: Queue) -> None:
        """Call off a queue's expiry, if it has begun."""
        if queue.expiring:
            queue.expiring = False
            self._route(queue, queue.definition.bindings, on=True)

    def delete(self, queue: Queue) -> int:
        """Returns how many messages went with it."""
        if queue is self.dead_letters:
            raise Refused("conflict", f"The queue `{DEAD_LETTER}` always exists. Purge it instead.")
        error = Refused("queue_deleted", f"The queue {queue.name!r} was deleted.")
        for subscription in list(queue.subscribers.all):
            subscription.outbox.session.cancel(queue.name, error)
        queue.absorb()
        count = queue.state.backlog.count
        queue.state.discard(0, NO_ID)
        if not queue.expiring:
            self._route(queue, queue.definition.bindings, on=False)
        queue.deleted = True
        queue.stop()
        del self.queues[queue.name]
        self.watching.discard(queue)
        (self.retired_temporary if queue.temporary else self.retired).add(queue.totals)
        self._broker.first_free_id = max(self._broker.first_free_id, queue.next_id)
        self._broker.intake.room_freed()
        if not queue.temporary:
            self._broker.journal.define(QUEUE + queue.name, None)
        log.debug("queue_deleted", queue=queue.name, messages=count)
        return count

    def declare_exchange(self, name: str, kind: Kind | None) -> None:
        if name in self.exchanges:
            if kind and kind != (present := self.exchanges[name].kind):
                raise Refused("conflict", f"The exchange {name!r} is a {present} exchange. Delete it first.")
            return
        self._check_name("an exchange's name", name)
        if len(self.exchanges) > (limit := self._config.max_queues):
            raise Refused("limit_reached", f"The broker may have {limit} exchanges (max_queues). Delete some.")
        self.exchanges[name] = EXCHANGES[kind or "topic"]()
        self._broker.journal.define(EXCHANGE + name, ExchangeDefinition(kind or "topic"))

    def delete_exchange(self, name: str) -> None:
        self.exchange(name)
        if name == DEFAULT_EXCHANGE:
            raise Refused("conflict", "The default exchange always exists.")
        for queue in self.queues.values():
            self.unbind(queue, [binding for binding in queue.definition.bindings if binding.exchange == name])
        del self.exchanges[name]
        self._broker.journal.define(EXCHANGE + name, None)

    def _check_name(self, what: str, name: str) -> None:
        if not name:
            raise Refused("bad_frame", f"{what.capitalize()} must not be empty.")
        check_name(what, name, self._config)

    def _route(self, queue: Queue, bindings: Iterable[Binding], *, on: bool) -> None:
        for binding in bindings:
            exchange = self.exchanges[binding.exchange]
            (exchange.bind if on else exchange.unbind)(binding, queue)
            self._binding_count += 1 if on else -1

    def _save(self, queue: Queue) -> None:
        if not queue.temporary:
            self._broker.journal.define(QUEUE + queue.name, queue.definition)


_DEFAULTS = QueueSettings.model_construct()
_TEMPORARY = {"durable": False, "require_ack": False, "dead_letter": False}


def _settings(definition: QueueDefinition, *, temporary: bool) -> QueueSettings:
    given = {"expires": TEMPORARY_EXPIRES, **definition.settings, **_TEMPORARY} if temporary else definition.settings
    return _DEFAULTS.model_copy(update=given) if given else _DEFAULTS


def fix_require_ack(settings: dict[str, Any]) -> None:
    """Store the default for a new queue. In stored settings, no value means false."""
    if settings.get("durable", True):
        settings.setdefault("require_ack", True)


def check_dead_letter_settings(name: str, settings: dict[str, Any]) -> None:
    if name == DEAD_LETTER:
        for key in ("durable", "require_ack", "expires", "ttl", "max_messages", "max_bytes", "overflow"):
            if key in settings and settings[key] != (key == "require_ack" or getattr(_DEFAULTS, key)):
                raise Refused("conflict", f"`{key}` cannot be changed for the queue `{DEAD_LETTER}`.")
