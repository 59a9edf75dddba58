"""The commands. Each is a model of its arguments with a `check` of the grant and a `run`."""

import asyncio
import heapq
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from pydantic import Field, ValidationError

from hanmq.broker import reports, triage
from hanmq.broker.registry import check_dead_letter_settings
from hanmq.core.exchanges import Kind
from hanmq.core.grants import Grant
from hanmq.core.settings import DEAD_LETTER, Bindings, Count, QueueSettings, Strict, explain
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused, suggestion
from hanmq.protocol.messages import Command, Ok

if TYPE_CHECKING:
    from collections.abc import Coroutine

    from hanmq.broker.broker import Broker
    from hanmq.broker.queue import Queue
    from hanmq.broker.session import Session


class Action(Strict):
    in_file: ClassVar[bool] = False
    changes: ClassVar[bool] = True
    """Whether the answer waits until the store has what it did."""

    def check(self, broker: "Broker", grant: Grant) -> None:
        """Called for a user who is no admin."""
        grant.check_admin(f"the command `{type(self).__name__.lower()}`")

    async def run(self, broker: "Broker", grant: Grant) -> object:
        raise NotImplementedError


def _check_manage(broker: "Broker", grant: Grant, name: str, bindings: list[Binding]) -> None:
    broker.registry.check_sizes(name, bindings)
    grant.check_manage(name)
    grant.check_bindings(name, bindings)


class QueueOrExchange(Action):
    queue: str | None = None
    exchange: str | None = None

    def name(self) -> str:
        if (self.queue is None) == (self.exchange is None):
            raise Refused("bad_frame", "Give either `queue` or `exchange`.")
        return self.queue or self.exchange or ""

    def check(self, broker: "Broker", grant: Grant) -> None:
        _check_manage(broker, grant, self.name(), [])


class Declare(QueueOrExchange, QueueSettings):
    bindings: Bindings | None = None
    kind: Kind | None = None

    def check(self, broker: "Broker", grant: Grant) -> None:
        registry, name = broker.registry, self.name()
        _check_manage(broker, grant, name, self.bindings or [])
        present = registry.queues.get(name)
        if self.queue is not None and not present and self.bindings is None:
            defaults = registry.default_bindings(name, grant)
            grant.check_bindings(name, [binding for binding, by_admin in defaults.items() if not by_admin])
        target = self.dead_letter
        if target not in (False, DEAD_LETTER) and not (present and present.settings.dead_letter == target):
            registry.check_sizes(target, [])
            if not grant.may_publish(target):
                raise grant.forbidden(f"send dead letters to {target!r}", "That needs the right to publish there.")
            # They could be read there.
            grant.check_reading(name, present.definition.bindings if present else {})

    async def run(self, broker: "Broker", grant: Grant) -> object:
        registry, name = broker.registry, self.name()
        if self.exchange is not None:
            if self.given() or self.bindings is not None:
                raise Refused("bad_frame", "An exchange has only a `kind`; settings and bindings are a queue's.")
            registry.declare_exchange(name, self.kind)
            return {"name": name, "kind": registry.exchanges[name].kind}
        if self.kind:
            raise Refused("bad_frame", "`kind` is an exchange's, not a queue's.")
        check_dead_letter_settings(name, self.given())
        bindings = None if self.bindings is None else registry.resolve(name, self.bindings)
        if name not in registry.queues:
            registry.check_new([name])
            registry.create(
                name, registry.default_bindings(name, grant) if bindings is None else {}, grant, self.given()
            )
        queue = registry.queue(name)
        if grant.admin:
            queue.definition.owner = None
        registry.update(queue, self.given())
        if bindings is not None:
            await _unbind(queue, grant, queue.definition.bindings.keys() - set(bindings))
            registry.bind(queue, bindings, by_admin=grant.admin)
        if "dead_letter" in self.model_fields_set:
            registry.warn_of_missing_target(name, self.dead_letter)
        return reports.describe_queue(queue, time.time())


class Bind(Action):
    queue: str
    bindings: Bindings

    def check(self, broker: "Broker", grant: Grant) -> None:
        _check_manage(broker, grant, self.queue, self.bindings)

    async def run(self, broker: "Broker", grant: Grant) -> object:
        queue, bindings = (broker.registry.queue(self.queue), broker.registry.resolve(self.queue, self.bindings))
        broker.registry.update(queue, {})
        broker.registry.bind(queue, bindings, by_admin=grant.admin)
        return None


class Unbind(Bind):
    def check(self, broker: "Broker", grant: Grant) -> None:
        broker.registry.check_sizes(self.queue, self.bindings)
        if grant.manages(self.queue):
            return
        grant.check_subscribe(self.queue, ())
        definition = broker.registry.queue(self.queue).definition
        if definition.owner not in ("", grant.user):
            grant.check_bindings(self.queue, self.bindings)
        for binding in self._meant(broker):
            if definition.bindings.get(binding, definition.owner is None):
                raise grant.forbidden(f"unbind {binding} from {self.queue!r}", "That needs the grant `manage`.")

    async def run(self, broker: "Broker", grant: Grant) -> object:
        await _unbind(broker.registry.queue(self.queue), grant, self._meant(broker))
        return None

    def _meant(self, broker: "Broker") -> list[Binding]:
        registry = broker.registry
        split = [one for written in self.bindings for one in registry.exchange(written.exchange).normalised(written)]
        # A queue's own name is bound whole, even if it holds `|`.
        return split + [whole for whole in self.bindings if whole in registry.queue(self.queue).definition.bindings]


async def _unbind(queue: "Queue", grant: Grant, bindings: Collection[Binding]) -> None:
    """Removing a binding that the user may not read through must not open what came by it."""
    given = queue.definition.bindings
    if closed := [binding for binding in bindings if given.get(binding) is False and not grant.may_bind(binding)]:
        await triage.dead_letter_matches(queue, closed, grant)
    if not queue.deleted:
        queue.broker.registry.unbind(queue, bindings)


class Delete(QueueOrExchange):
    async def run(self, broker: "Broker", grant: Grant) -> object:
        name = self.name()
        if self.exchange is not None:
            broker.registry.delete_exchange(name)
            return None
        return broker.registry.delete(broker.registry.queue(name))


class Queues(Action):
    changes = False
    search: str = ""
    limit: Count | None = None

    def check(self, broker: "Broker", grant: Grant) -> None:
        if not grant.manages_any:
            super().check(broker, grant)

    async def run(self, broker: "Broker", grant: Grant) -> object:
        queues = [
            queue for name, queue in broker.registry.queues.items() if self.search in name and grant.manages(name)
        ]
        if self.limit:
            queues = heapq.nsmallest(self.limit, queues, key=lambda queue: (-queue.state.backlog.count, queue.name))
        else:
            queues.sort(key=lambda queue: queue.name)
        rows = []
        for index, queue in enumerate(queues, 1):
            rows.append(msgspec.Raw(msgspec.json.encode(reports.describe_queue(queue, time.time()))))
            if index % 500 == 0:
                await asyncio.sleep(0)
        return rows


class Exchanges(Action):
    changes = False

    async def run(self, broker: "Broker", grant: Grant) -> object:
        return [{"name": name, "kind": exchange.kind} for name, exchange in sorted(broker.registry.exchanges.items())]


class Connections(Action):
    changes = False
    limit: Count | None = None

    async def run(self, broker: "Broker", grant: Grant) -> object:
        rows = [reports.describe_session(session) for session in broker.sessions if not session.ended]
        return sorted(rows, key=lambda row: (-row["unacked"], row["name"], row["address"]))[: self.limit]


class Overview(Action):
    changes = False

    async def run(self, broker: "Broker", grant: Grant) -> object:
        return reports.overview(broker)


class Peek(Action, triage.Filters):
    changes = False
    queue: str

    async def run(self, broker: "Broker", grant: Grant) -> object:
        return await triage.peek(broker.registry.queue(self.queue), self)


class Purge(Action, triage.Filters):
    queue: str
    dry_run: bool = False

    def check(self, broker: "Broker", grant: Grant) -> None:
        _check_manage(broker, grant, self.queue, [])

    async def run(self, broker: "Broker", grant: Grant) -> object:
        return triage.purge(broker.registry.queue(self.queue), self, dry_run=self.dry_run)


class Replay(Action, triage.Filters):
    queue: str = DEAD_LETTER
    dry_run: bool = False

    async def run(self, broker: "Broker", grant: Grant) -> object:
        return await triage.replay(broker.registry.queue(self.queue), self, dry_run=self.dry_run)


class Auth(Strict):
    token: Annotated[str, Field(repr=False)]


ACTIONS: dict[str, type[Action]] = {
    action.__name__.lower(): action
    for action in (Declare, Bind, Unbind, Delete, Queues, Exchanges, Connections, Overview, Peek, Purge, Replay)
}


def run(session: "Session", command: Command) -> "Coroutine[None, None, None] | None":
    if command.name == "auth":
        session.authenticate(_parse(Auth, command).token)
        session.peer.reply(Ok({"user": session.grant.user, "admin": session.grant.admin}, command.ref))
        return None
    session.grant  # noqa: B018 - refuses a caller who has none
    if command.name not in ACTIONS:
        known = [*ACTIONS, "auth"]
        hint = suggestion(command.name, known) or f". The commands are: {', '.join(known)}."
        raise Refused("bad_frame", f"Unknown command {command.name[:100]!r}{hint}")
    if command.name == "declare" and "prepare" in command.arguments:
        raise Refused("bad_frame", "`prepare` can be set only in the config file.")
    return _run(session, _parse(ACTIONS[command.name], command), command)


def _parse(model: type[Strict], command: Command) -> Any:
    try:
        return model.model_validate(command.arguments)
    except ValidationError as error:
        raise Refused("bad_frame", f"Bad arguments for `{command.name}`: {explain(error)}") from None


async def _run(session: "Session", action: Action, command: Command) -> None:
    journal = session.broker.journal
    if session.unconfirmed:
        await journal.sync()
    if not session.grant.admin:
        action.check(session.broker, session.grant)
    result = await action.run(session.broker, session.grant)
    if action.changes and not await journal.sync():
        raise Refused("storage_full", "The disk is full. The change is in effect, and is stored once there is room.")
    session.peer.reply(Ok(result, command.ref))
