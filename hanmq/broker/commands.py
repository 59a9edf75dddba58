"""The commands. Each is a model of its arguments with a `run` method, and all but `auth` are for admins."""

import asyncio
import heapq
import time
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from pydantic import Field, ValidationError

from hanmq.broker import reports, triage
from hanmq.broker.registry import check_dead_letter_settings
from hanmq.core.exchanges import Kind
from hanmq.core.settings import DEAD_LETTER, Bindings, Count, QueueSettings, Strict, explain
from hanmq.protocol.errors import Refused, suggestion
from hanmq.protocol.messages import Command, Ok

if TYPE_CHECKING:
    from collections.abc import Coroutine

    from hanmq.broker.broker import Broker
    from hanmq.broker.session import Session


class Action(Strict):
    changes: ClassVar[bool] = True
    """Whether the answer waits until the store has what it did."""

    async def run(self, broker: "Broker") -> object:
        raise NotImplementedError


class QueueOrExchange(Action):
    queue: str | None = None
    exchange: str | None = None

    def name(self) -> str:
        if (self.queue is None) == (self.exchange is None):
            raise Refused("bad_frame", "Give either `queue` or `exchange`.")
        return self.queue or self.exchange or ""


class Declare(QueueOrExchange, QueueSettings):
    bindings: Bindings | None = None
    kind: Kind | None = None

    async def run(self, broker: "Broker") -> object:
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
            bindings = list(registry.default_bindings(name)) if bindings is None else bindings
            registry.create(name, {}, temporary=False)
        queue = registry.queue(name)
        registry.update(queue, self.given())
        if bindings is not None:
            registry.unbind(queue, queue.definition.bindings.keys() - set(bindings))
            registry.bind(queue, bindings, by_admin=True)
        return reports.describe_queue(queue, time.time())


class Bind(Action):
    queue: str
    bindings: Bindings

    async def run(self, broker: "Broker") -> object:
        queue, bindings = (broker.registry.queue(self.queue), broker.registry.resolve(self.queue, self.bindings))
        broker.registry.update(queue, {})
        broker.registry.bind(queue, bindings, by_admin=True)
        return None


class Unbind(Bind):
    async def run(self, broker: "Broker") -> object:
        registry = broker.registry
        bindings = [one for written in self.bindings for one in registry.exchange(written.exchange).normalised(written)]
        registry.unbind(registry.queue(self.queue), bindings)
        return None


class Delete(QueueOrExchange):
    async def run(self, broker: "Broker") -> object:
        name = self.name()
        if self.exchange is not None:
            broker.registry.delete_exchange(name)
            return None
        return broker.registry.delete(broker.registry.queue(name))


class Queues(Action):
    changes = False
    search: str = ""
    limit: Count | None = None

    async def run(self, broker: "Broker") -> object:
        queues = [queue for name, queue in broker.registry.queues.items() if self.search in name]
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

    async def run(self, broker: "Broker") -> object:
        return [{"name": name, "kind": exchange.kind} for name, exchange in sorted(broker.registry.exchanges.items())]


class Connections(Action):
    changes = False
    limit: Count | None = None

    async def run(self, broker: "Broker") -> object:
        rows = [reports.describe_session(session) for session in broker.sessions if not session.ended]
        return sorted(rows, key=lambda row: (-row["unacked"], row["name"], row["address"]))[: self.limit]


class Overview(Action):
    changes = False

    async def run(self, broker: "Broker") -> object:
        return reports.overview(broker)


class Peek(Action, triage.Filters):
    changes = False
    queue: str

    async def run(self, broker: "Broker") -> object:
        return await triage.peek(broker.registry.queue(self.queue), self)


class Purge(Action, triage.Filters):
    queue: str
    dry_run: bool = False

    async def run(self, broker: "Broker") -> object:
        return triage.purge(broker.registry.queue(self.queue), self, dry_run=self.dry_run)


class Replay(Purge):
    queue: str = DEAD_LETTER

    async def run(self, broker: "Broker") -> object:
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
    session.grant.check_admin("commands")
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
    result = await action.run(session.broker)
    if action.changes and not await journal.sync():
        raise Refused("storage_full", "The disk is full. The change is in effect, and is stored once there is room.")
    session.peer.reply(Ok(result, command.ref))
