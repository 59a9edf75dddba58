"""The commands that change queues, exchanges and bindings."""

from typing import ClassVar

from hanmq.broker.admin.commands.base import Action, Context, check_unbinding
from hanmq.broker.queues.queue import Queue
from hanmq.broker.topology import streams
from hanmq.broker.topology.catalogue import Catalogue, check_dead_letter_settings, check_deletable
from hanmq.core.settings import DEAD_LETTER, Bindings, QueueSettings, SourceSettings
from hanmq.protocol.bindings import Binding, Kind
from hanmq.protocol.errors import Refused


class QueueOrExchange(Action):
    queue: str | None = None
    exchange: str | None = None

    def name(self) -> str:
        if (self.queue is None) == (self.exchange is None):
            raise Refused("bad_frame", "Give either `queue` or `exchange`.")
        return self.queue or self.exchange or ""

    def check(self, context: Context) -> None:
        context.check_manage(self.name(), [])


class Declare(QueueOrExchange, QueueSettings, SourceSettings):
    bindings: Bindings | None = None
    kind: Kind | None = None

    def check(self, context: Context) -> None:
        catalogue, grant, name, target = context.catalogue, context.grant, self.name(), self.dead_letter
        context.check_manage(name, self.bindings or [])
        present = catalogue.queues.get(name)
        if self.queue is not None and not present and self.bindings is None and self.source is None:
            defaults = catalogue.default_bindings(name, grant)
            grant.check_bindings(name, [binding for binding, by_admin in defaults.items() if not by_admin])
        if target not in (False, DEAD_LETTER) and not (present and present.settings.dead_letter == target):
            catalogue.router.check_sizes(target, [])
            if not grant.may_publish(target):
                raise grant.forbidden(f"send dead letters to {target!r}", "That needs the right to publish there.")
            # They could be read there.
            grant.check_reading(name, catalogue.router.given_by_users(present) if present else ())

    async def run(self, context: Context) -> object:
        catalogue, router, grant, name = context.catalogue, context.catalogue.router, context.grant, self.name()
        keys, start = self.reading()
        if self.exchange is not None:
            if self.given() or self.bindings is not None or self.source is not None:
                raise Refused("bad_frame", "An exchange has only a `kind`; settings and bindings are a queue's.")
            router.exchanges.declare(name, self.kind)
            router.exchanges.keep(name)
            return {"name": name, "kind": router.exchanges[name].kind}
        if self.kind:
            raise Refused("bad_frame", "`kind` is an exchange's, not a queue's.")
        check_dead_letter_settings(name, self.given())
        bindings, queue = await context.resolve(name, self.bindings or []), catalogue.queues.get(name)
        catalogue.check_new(name, int(queue is None))
        streams.check_stream_settings(name, queue, self.given() | {"source": self.source})
        source = None if self.source is None else catalogue.source_for(name, self.source, keys, start, grant)
        if source and bindings:
            raise streams.no_bindings(name)
        if queue is None and self.bindings is None and source is None:
            bindings = catalogue.default_bindings(name, grant)
        router.check_room(router.count_new(queue, bindings))
        queue = queue or catalogue.create(name, grant, self.given(), source=source)
        catalogue.update(queue, self.given(), by_admin=grant.admin)
        if "dead_letter" in self.model_fields_set:
            catalogue.warn_of_missing_target(name, self.dead_letter)
        await context.bind(queue, bindings)
        if self.bindings is not None:
            await context.unbind(queue, router.links(queue).keys() - bindings.keys())
        return context.reports.queue(catalogue.queue(name))


class Bind(Action):
    queue: str
    bindings: Bindings

    def check(self, context: Context) -> None:
        context.check_manage(self.queue, self.bindings)

    async def run(self, context: Context) -> object:
        catalogue, router = context.catalogue, context.catalogue.router
        bindings, queue = await context.resolve(self.queue, self.bindings), catalogue.queue(self.queue)
        router.check_room(router.count_new(queue, bindings))
        catalogue.update(queue, {})
        await context.bind(queue, bindings)
        return None


class Unbind(Bind):
    def check(self, context: Context) -> None:
        catalogue, grant = context.catalogue, context.grant
        catalogue.router.check_sizes(self.queue, self.bindings)
        if not grant.manages(self.queue):
            grant.check_subscribe(self.queue, ())
            check_unbinding(context, queue := catalogue.queue(self.queue), self._meant(catalogue, queue))

    async def run(self, context: Context) -> object:
        queue = context.catalogue.queue(self.queue)
        present = context.catalogue.router.links(queue).keys() & self._meant(context.catalogue, queue)
        await context.unbind(queue, present)
        return len(present)

    def _meant(self, catalogue: Catalogue, queue: Queue) -> list[Binding]:
        """A queue's own name, and what an AMQP client gives, are bound as they are written."""
        exchanges, links, meant = catalogue.router.exchanges, catalogue.router.links(queue), list[Binding]()
        for written in self.bindings:
            try:
                meant += exchanges[written.exchange].normalised(written)
            except Refused:
                if written not in links:
                    raise
        return meant + [written for written in self.bindings if written in links]


class Delete(QueueOrExchange):
    async def run(self, context: Context) -> object:
        catalogue, name = context.catalogue, self.name()
        if self.exchange is not None:
            await context.delete_exchange(name)
            return None
        check_deletable(name)
        streams.check_unfed(queue := catalogue.queue(name), "deleted")
        await context.remove_bindings([(queue, binding) for binding in catalogue.router.links(queue)])
        return catalogue.delete(catalogue.queue(name))


class Pause(Action):
    paused: ClassVar[bool] = True
    queue: str

    def check(self, context: Context) -> None:
        context.check_manage(self.queue, [])

    async def run(self, context: Context) -> object:
        context.catalogue.update(context.catalogue.queue(self.queue), {"paused": self.paused})
        return None


class Resume(Pause):
    paused = False


class Reload(Action):
    async def run(self, context: Context) -> object:
        return await context.reload()
