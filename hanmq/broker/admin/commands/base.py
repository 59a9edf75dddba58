"""What a command is, and what it works on."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

from hanmq.broker.admin import clearing
from hanmq.broker.admin.reports import Reports
from hanmq.broker.admin.selection import Filters
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.runtime import in_steps
from hanmq.broker.streams.stream import Stream
from hanmq.broker.topology import streams
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.core.access import Grant
from hanmq.core.settings import Strict
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused


@dataclass
class Context:
    services: Services
    catalogue: Catalogue
    reports: Reports
    grant: Grant
    reload: Callable[[], Awaitable[object]]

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

    async def delete_exchange(self, name: str) -> None:
        await self.remove_bindings(self.catalogue.router.bound_to(name))
        self.catalogue.router.delete_exchange(name)

    async def remove_bindings(self, bound: list[tuple[Queue, Binding]]) -> None:
        async for some in in_steps(bound):
            for queue, binding in some:
                self.catalogue.router.unbind(queue, [binding])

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


class Selecting(Action, Filters):
    """A command on some of a queue's messages."""

    queue: str

    async def selected_in(self, context: Context) -> Queue:
        queue = context.catalogue.queue(self.queue)
        if self.cause is not None:
            await (census := context.reports.causes.of(queue)).catch_up(None)
            self.resolve_cause(census.members(self.cause))
        return queue
