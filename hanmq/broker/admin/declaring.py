"""Queues, exchanges and bindings as AMQP has them declared: the same again is fine, and anything else a conflict."""

from collections.abc import Callable
from secrets import token_urlsafe
from typing import NamedTuple

from msgspec.structs import asdict, replace

from hanmq.broker.admin import clearing
from hanmq.broker.admin.commands.base import Context, check_unbinding
from hanmq.broker.admin.selection import Filters
from hanmq.broker.persist.records import Onward
from hanmq.broker.queues.queue import Queue
from hanmq.broker.topology import streams
from hanmq.broker.topology.catalogue import Catalogue, check_unlocked
from hanmq.broker.topology.configured import remake
from hanmq.log import log
from hanmq.protocol.bindings import BY_NAME, DEFAULT_EXCHANGE, Binding, Kind
from hanmq.protocol.errors import Locked, Refused
from hanmq.protocol.terms import ExchangeTerms, Terms, amqp_name

_RESERVED, _GENERATED = "amq.", "amq.gen-"
_MOST_UNCOVERED = 1000


class Tally(NamedTuple):
    queue: str
    ready: int
    consumers: int


class Declarer:
    """One connection's. It holds that connection's exclusive and server-named queues."""

    def __init__(self, catalogue: Catalogue, context: Callable[[], Context]) -> None:
        self._catalogue, self._exchanges, self._router = catalogue, catalogue.exchanges, catalogue.router
        self._context = context
        self._ending: set[Queue] = set()
        """Those that end with the connection."""
        self._prune_at, self._warned_of = 64, ""

    def __contains__(self, name: object) -> bool:
        """Whether a queue was named for this connection, so that no grant need cover it."""
        queue = self._catalogue.queues.get(str(name))
        return queue is not None and queue.holder is self and queue.name.startswith(_GENERATED)

    def leave(self) -> None:
        while self._ending:
            if not (queue := self._ending.pop()).deleted and queue.terms:
                self._catalogue.delete(queue)

    # Queues.

    async def look_at_queue(self, name: str) -> Tally:
        queue = self.queue(name)
        queue.subscribers.expect(0)  # which puts off its expiry
        if queue.inlet.expected:
            await self._sync()
        return Tally(name, self.ready_in(queue), len(queue.subscribers))

    async def declare_queue(self, name: str, terms: Terms) -> Tally:
        """With no name it gets one."""
        catalogue, grant, generated = self._catalogue, self._context().grant, not name
        self._router.check_sizes(name := name or _GENERATED + token_urlsafe(16), [])
        if not (generated or grant.reads(name)):
            grant.check_manage(name)
        if name not in catalogue.queues and (table := self._context().services.config.queues.get(name)):
            remake(catalogue, name, table)
            await self._sync()
        if name in catalogue.queues:
            definition = catalogue.definition(queue := self.queue(name))
            if definition.terms and not definition.templated:
                _check_same_queue(name, definition.terms, terms)
            if terms.arguments and not definition.terms and name != self._warned_of:
                self._warned_of = name
                effect = "it was not made over AMQP, and keeps its own settings"
                log.warning("arguments_ignored", queue=name, arguments=sorted(terms.arguments), effect=effect)
            catalogue.set_expiring(queue, False)
            return await self.look_at_queue(name)
        if name.startswith(_RESERVED) and not generated:
            raise Refused("forbidden", f"queue name '{name}' contains the reserved prefix 'amq.'.")
        if terms.dead_letter_exchange is not None:
            grant.check_sending(terms.dead_letter_exchange, terms.dead_letter_key)
            if not generated:
                grant.check_subscribe(name, ())  # they could be read where they go
        catalogue.check_new(name)
        if guest := generated and not (grant.reads(name) or grant.manages(name)):
            terms = replace(terms, durable=False)  # no grant covers it, so it must end with its connection
            self._prune()
            if len(self._ending) >= _MOST_UNCOVERED:
                raise Refused("limit_reached", f"A connection may have {_MOST_UNCOVERED} queues that no grant covers.")
        queue = catalogue.create_on(name, grant, terms)
        queue.holder = self if generated or terms.exclusive else None
        if queue.terms and (guest or terms.exclusive):
            self._ending.add(queue)
            if len(self._ending) >= self._prune_at:
                self._prune()
        await self._store(queue)
        return Tally(name, 0, 0)

    async def bind(self, name: str, binding: Binding) -> None:
        grant = self._context().grant
        self._check_binding(name, binding)
        if not grant.manages(name):
            grant.check_subscribe(name, ())
        if binding in self._router.links(queue := self.queue(name)):
            return
        if self._catalogue.definition(queue).owner is None:
            grant.check_manage(name)
        if queue.feed:
            raise streams.no_bindings(name)
        self._router.check_room(1)
        self._catalogue.set_expiring(queue, False)
        self._router.bind(queue, {binding: grant.admin})
        await self._store(queue)

    async def unbind(self, name: str, binding: Binding) -> None:
        _check_not_by_name(binding.exchange)
        if queue := self._catalogue.queues.get(name):
            check_unbinding(context := self._context(), queue, [binding])
            if binding in self._router.links(queue):
                await context.unbind(self.queue(name), [binding])
                await self._store(queue)

    async def purge(self, name: str) -> int:
        context = self._context()
        context.check_manage(name, [])
        await self.look_at_queue(name)
        streams.check_unfed(queue := self.queue(name), "purged")
        return await clearing.purge(context.services, queue, Filters(), dry_run=False)

    async def delete_queue(self, name: str, *, if_unused: bool, if_empty: bool) -> int:
        """Returns how many messages waited in it. One that is not there counts as deleted."""
        context = self._context()
        if self._catalogue.queues.get(name) not in self._ending:
            context.check_manage(name, [])
        if (queue := self._catalogue.queues.get(name)) and queue.inlet.expected:
            await self._sync()
        if name not in self._catalogue.queues:
            return 0
        ready = self.ready_in(queue := self.queue(name))
        if if_empty and (ready or queue.log.delayed):
            raise Refused("conflict", f"queue '{name}' in vhost '/' not empty")
        if if_unused and queue.subscribers:
            raise Refused("conflict", f"queue '{name}' in vhost '/' in use")
        self._catalogue.delete(queue)
        await self._store(queue)
        return ready

    def check_exists(self, queue: str) -> None:
        if queue not in self._catalogue.queues:
            raise Refused("not_found", f"no queue '{queue}' in vhost '/'")

    def queue(self, name: str) -> Queue:
        self.check_exists(name)
        check_unlocked(queue := self._catalogue.queue(name), self)
        return queue

    def ready_in(self, queue: Queue) -> int:
        return min(queue.backlog.waiting, 2**32 - 1)

    # Exchanges.

    def kind_of(self, exchange: str) -> Kind:
        if exchange not in self._exchanges:
            raise Refused("not_found", f"no exchange '{exchange}' in vhost '/'")
        return self._exchanges[exchange].kind

    def entrance_delays(self, exchange: str) -> bool:
        """Whether it heeds `x-delay`. Raises unless a client may publish there."""
        self.kind_of(exchange)
        self._exchanges.check_entrance(exchange)
        return exchange in self._exchanges.terms and self._exchanges.terms[exchange].delays

    def look_at_exchange(self, name: str) -> None:
        _check_not_by_name(name)
        self.kind_of(name)

    async def declare_exchange(self, name: str, kind: Kind, terms: ExchangeTerms) -> None:
        context, exchanges = self._context(), self._exchanges
        _check_not_by_name(name)
        context.check_manage(amqp_name(name), [])
        if name in exchanges:
            present = exchanges.terms.get(name, terms if exchanges.is_declared(name) else ExchangeTerms(durable=True))
            what = f"exchange '{amqp_name(name)}'"
            _check_same(what, {"type": exchanges[name].kind, **asdict(present)}, {"type": kind, **asdict(terms)})
            return
        if name.startswith(_RESERVED):
            raise Refused("forbidden", f"exchange name '{name}' contains the reserved prefix 'amq.'.")
        if terms.alternate is not None:
            context.grant.check_sending(terms.alternate, None)
            context.grant.check_bindings(name, [Binding(name)])
        exchanges.declare(name, kind, terms)
        if terms.durable:
            await self._sync()

    async def delete_exchange(self, name: str, *, if_unused: bool) -> None:
        if name in (BY_NAME, DEFAULT_EXCHANGE) or name.startswith(_RESERVED):
            raise Refused("forbidden", f"The exchange '{amqp_name(name)}' is the broker's, and cannot be deleted.")
        self._context().check_manage(name, [])
        if name not in self._exchanges:
            return
        if if_unused and self._exchanges.bindings[name]:
            raise Refused("conflict", f"exchange '{name}' in vhost '/' in use")
        await self._context().delete_exchange(name)
        await self._sync()

    async def bind_exchange(self, destination: str, binding: Binding) -> None:
        self._check_onward(destination, binding)
        self.kind_of(destination)
        self._exchanges.bind(Onward(destination, binding))
        await self._sync()

    async def unbind_exchange(self, destination: str, binding: Binding) -> None:
        self._check_onward(destination, binding)
        self._exchanges.unbind(Onward(destination, binding))
        await self._sync()

    # The rest.

    def _check_onward(self, destination: str, binding: Binding) -> None:
        _check_not_by_name(destination)
        self._check_binding(amqp_name(destination), binding)
        self._context().check_manage(amqp_name(destination), [])
        self._context().grant.check_sending(destination, None)

    def _check_binding(self, name: str, binding: Binding) -> None:
        _check_not_by_name(binding.exchange)
        self._router.check_bindable(name, [binding])
        if not (grant := self._context().grant).may_bind(binding):
            mend = "`exchanges` must name it exactly." if binding.exchange else "`subscribe` must cover that key."
            raise grant.forbidden(f"bind {name!r} to {binding}", mend)

    def _prune(self) -> None:
        self._ending = {queue for queue in self._ending if not queue.deleted}
        self._prune_at = 2 * len(self._ending) + 64

    async def _store(self, queue: Queue) -> None:
        if not queue.terms or queue.terms.outlives_restart:
            await self._sync()

    async def _sync(self) -> None:
        # A full disk does not stop it: consuming is what frees room, and the change is kept to store later.
        await self._context().services.journal.sync()


def _check_not_by_name(exchange: str) -> None:
    if exchange == BY_NAME:
        raise Refused("forbidden", "operation not permitted on the default exchange")


def _check_same_queue(name: str, present: Terms, given: Terms) -> None:
    if given.exclusive and not present.exclusive:
        raise Locked("conflict", f"The queue {name!r} exists already, and is not exclusive.")
    if present.exclusive and not given.exclusive:
        raise Locked("conflict", f"The queue {name!r} is exclusive, and must be declared so.")
    flags = [{"durable": terms.durable, "auto_delete": terms.auto_delete} for terms in (present, given)]
    _check_same(f"queue '{name}'", flags[0] | present.arguments, flags[1] | given.arguments)


def _check_same(what: str, present: dict[str, object], given: dict[str, object]) -> None:
    for name in present | given:
        if (old := present.get(name)) != (new := given.get(name)):
            raise Refused("conflict", f"inequivalent arg '{name}' for {what}: received {new!r} but current is {old!r}")
