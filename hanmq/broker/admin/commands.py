"""The commands. Each is a model of its arguments, with a `check` of the grant and a `run`."""

import heapq
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import msgspec
from pydantic import Field, ValidationError

from hanmq.broker.admin import clearing, moving
from hanmq.broker.admin.history import history
from hanmq.broker.admin.reports import Reports
from hanmq.broker.admin.selection import Filters
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.runtime import in_steps
from hanmq.broker.streams.stream import Stream
from hanmq.broker.topology import streams
from hanmq.broker.topology.catalogue import Catalogue, check_dead_letter_settings, check_deletable
from hanmq.core.access import Grant
from hanmq.core.settings import DEAD_LETTER, Bindings, Count, QueueSettings, SourceSettings, Strict, explain
from hanmq.protocol.batch import Batch
from hanmq.protocol.bindings import Binding, Kind
from hanmq.protocol.errors import Refused, suggestion
from hanmq.protocol.limits import LONGEST_ID
from hanmq.protocol.reading import EVERY_KEY, parse_keys

_NOT_STORED = "The disk is full. The change is in effect, and is stored once there is room."


@dataclass
class Context:
    services: Services
    catalogue: Catalogue
    reports: Reports
    grant: Grant

    def check_manage(self, name: str, bindings: list[Binding]) -> None:
        self.catalogue.router.check_sizes(name, bindings)
        self.grant.check_manage(name)
        self.grant.check_bindings(name, bindings)

    async def resolve(self, name: str, written: list[Binding]) -> dict[Binding, bool]:
        resolve = self.catalogue.router.resolve
        if written and name in self.catalogue.queues and self.catalogue.queues[name].feed:
            raise streams.no_bindings(name)
        return {binding: self.grant.admin async for some in in_steps(written) for binding in resolve(name, some)}

    async def bind(self, queue: Queue, bindings: Mapping[Binding, bool]) -> None:
        async for some in in_steps(bindings.items()):
            if not queue.deleted:
                self.catalogue.router.bind(queue, dict(some))

    async def unbind(self, queue: Queue, bindings: Collection[Binding]) -> None:
        """Removing a binding that the user may not read through must not open what came by it."""
        router, grant = self.catalogue.router, self.grant
        links = {} if isinstance(queue, Stream) else router.links(queue)  # which is read by key, not through them
        if closed := [one for one in bindings if one in links and not (links[one].by_admin or grant.may_bind(one))]:
            router.set_routed(queue, closed, False)
            try:
                await self.services.journal.sync()
                queue.look()
                await clearing.dead_letter_matches(self.catalogue, queue, closed, grant)
                while queue.upkeep.moving:
                    await queue.worker.run(self.services.journal.sync)
                if queue.backlog.failures:
                    raise Refused("storage_full", "The disk is full, so the binding's messages cannot be moved.")
            except Refused:
                router.set_routed(queue, closed, True)
                raise
        async for some in in_steps(bindings):
            router.unbind(queue, some)


def check_unbinding(context: Context, queue: Queue, bindings: list[Binding]) -> None:
    grant, links = context.grant, context.catalogue.router.links(queue)
    if grant.manages(queue.name):
        return
    owner = context.catalogue.definition(queue).owner
    grant.check_subscribe(queue.name, () if owner in ("", grant.user) else bindings)
    for binding in bindings:
        if owner is None or (binding in links and links[binding].by_admin):
            raise grant.forbidden(f"unbind {binding} from {queue.name!r}", "That needs the grant `manage`.")


class Action(Strict):
    in_file: ClassVar[bool] = False
    changes: ClassVar[bool] = True
    """Whether the answer waits until the store has what it did."""

    def check(self, context: Context) -> None:
        """Called for a user who is no admin."""
        context.grant.check_admin(f"the command `{type(self).__name__.lower()}`")

    async def run(self, context: Context) -> object:
        raise NotImplementedError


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
        router = catalogue.router
        split = [one for written in self.bindings for one in router.exchanges[written.exchange].normalised(written)]
        # A queue's own name is bound whole, even if it holds `|`.
        return split + [whole for whole in self.bindings if whole in router.links(queue)]


class Delete(QueueOrExchange):
    async def run(self, context: Context) -> object:
        catalogue, router, name = context.catalogue, context.catalogue.router, self.name()
        if self.exchange is not None:
            bound = router.bound_to(name)
        else:
            check_deletable(name)
            streams.check_unfed(catalogue.queue(name), "deleted")
            bound = [(queue, binding) for queue in [catalogue.queue(name)] for binding in router.links(queue)]
        async for some in in_steps(bound):
            for queue, binding in some:
                router.unbind(queue, [binding])
        if self.exchange is None:
            return catalogue.delete(catalogue.queue(name))
        router.delete_exchange(name)
        return None


class Queues(Action):
    changes = False
    search: str = ""
    limit: Count | None = None

    def check(self, context: Context) -> None:
        if not context.grant.manages_any:
            super().check(context)

    async def run(self, context: Context) -> object:
        manages = context.grant.manages
        queues = [queue for name, queue in context.catalogue.queues.items() if self.search in name and manages(name)]
        if self.limit:
            queues = heapq.nsmallest(self.limit, queues, key=lambda queue: (-queue.count, queue.name))
        else:
            queues.sort(key=lambda queue: queue.name)
        rows = []
        async for some in in_steps(queues):
            rows += [msgspec.Raw(msgspec.json.encode(context.reports.queue(one))) for one in some if not one.deleted]
        return rows


class Exchanges(Action):
    changes = False

    async def run(self, context: Context) -> object:
        return [
            {"name": name, "kind": context.catalogue.exchanges[name].kind}
            for name in sorted(context.catalogue.exchanges)
        ]


class Connections(Action):
    changes = False
    limit: Count | None = None

    async def run(self, context: Context) -> object:
        return context.reports.connections()[: self.limit]


class Overview(Action):
    changes = False

    async def run(self, context: Context) -> object:
        return context.reports.overview()


class Peek(Action, Filters):
    changes = False
    queue: str

    async def run(self, context: Context) -> object:
        return await clearing.peek(context.services, context.catalogue.queue(self.queue), self)


class History(Action):
    changes = False
    queue: str
    keys: Any = None
    before: Annotated[int, Field(ge=0)] | None = None
    limit: Count | None = None

    def check(self, context: Context) -> None:
        """Its keys are checked as the stream is looked up."""

    async def run(self, context: Context) -> object:
        keys, grant, room = parse_keys(self.keys), context.grant, context.services.config.max_buffer
        stream = context.catalogue.stream(self.queue, keys, grant, "`history`")
        before, limit = stream.end if self.before is None else self.before, self.limit or clearing.PEEK_LIMIT
        return await history(stream, keys or EVERY_KEY, grant.may_use, before, limit, room)


class Purge(Action, Filters):
    queue: str
    dry_run: bool = False

    def check(self, context: Context) -> None:
        context.check_manage(self.queue, [])

    async def run(self, context: Context) -> object:
        queue = context.catalogue.queue(self.queue)
        streams.check_unfed(queue, "purged")
        if isinstance(queue, Stream) and (self.ids is not None or self.after or self.key is not None):
            raise Refused("conflict", "A stream lets go only of its oldest. Purge all of it, or by `limit` or `up_to`.")
        return await clearing.purge(context.services, queue, self, dry_run=self.dry_run)


class Replay(Action, Filters):
    queue: str = DEAD_LETTER
    dry_run: bool = False

    async def run(self, context: Context) -> object:
        queue = context.catalogue.queue(self.queue)
        return await clearing.replay(context.services, context.catalogue, queue, self, dry_run=self.dry_run)


class Move(Action, Filters):
    queue: str
    to: str
    dry_run: bool = False

    async def run(self, context: Context) -> object:
        queue, target = context.catalogue.queue(self.queue), context.catalogue.queue(self.to)
        if target is queue:
            raise Refused("conflict", f"`to` is the queue {self.queue!r} itself. Name another.")
        if isinstance(queue, Stream) or isinstance(target, Stream):
            raise Refused("conflict", "Messages cannot be moved out of a stream or into one. Use `source`, or publish.")
        if target.fleeting or target.expiring:
            raise Refused("conflict", f"The queue {self.to!r} is temporary, and would lose them. Declare it first.")
        return await moving.move(context.services, queue, target, self, dry_run=self.dry_run)


class Cancel(Action):
    changes = False  # it waits for its own commit
    dedup_id: Annotated[str, Field(min_length=1, max_length=LONGEST_ID)]
    key: str = ""
    exchange: str = ""
    headers: dict[str, Any] | None = None

    def check(self, context: Context) -> None:
        context.catalogue.router.check_sizes(self.key, [])
        if forbidden := context.grant.find_forbidden(self.exchange, [self.key], ()):
            raise forbidden[0]

    async def run(self, context: Context) -> object:
        context.catalogue.router.check_sizes(self.key, [])
        message = Batch([self.key], [b""], b"\0", None, [msgspec.json.encode(self.headers or {})])
        [route] = context.catalogue.exchanges.route(self.exchange, message)
        return sum([await moving.cancel(context.services, queue, self.dedup_id) for queue in route])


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


class Auth(Strict):
    token: Annotated[str, Field(repr=False)]


ACTIONS: dict[str, type[Action]] = {
    action.__name__.lower(): action
    for action in (
        Declare, Bind, Unbind, Delete, Queues, Exchanges, Connections, Overview, Peek, History, Purge, Replay,
        Move, Cancel, Pause, Resume,
    )
}  # fmt: skip


async def run(context: Context, name: str, arguments: dict[str, Any]) -> object:
    if name not in ACTIONS:
        known = [*ACTIONS, "auth"]
        hint = suggestion(name, known) or f". The commands are: {', '.join(known)}."
        raise Refused("bad_frame", f"Unknown command {name[:100]!r}{hint}")
    if name == "declare" and "prepare" in arguments:
        raise Refused("bad_frame", "`prepare` can be set only in the config file.")
    action: Action = parse(ACTIONS[name], name, arguments)
    if not context.grant.admin:
        action.check(context)
    result = await action.run(context)
    if action.changes and not await context.services.journal.sync():
        raise Refused("storage_full", _NOT_STORED)
    return result


def parse(model: type[Strict], name: str, arguments: dict[str, Any]) -> Any:
    try:
        return model.model_validate(arguments)
    except ValidationError as error:
        raise Refused("bad_frame", f"Bad arguments for `{name}`: {explain(error)}") from None
