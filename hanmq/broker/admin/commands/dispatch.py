"""Finds a command by its name, checks it and runs it."""

from typing import Annotated, Any

from pydantic import Field, ValidationError

from hanmq.broker.admin.commands import defining, looking, removing
from hanmq.broker.admin.commands.base import Action, Context
from hanmq.core.settings import Strict, explain
from hanmq.protocol.errors import Refused, suggestion

_NOT_STORED = "The disk is full. The change is in effect, and is stored once there is room."


class Auth(Strict):
    token: Annotated[str, Field(repr=False)]


ACTIONS: dict[str, type[Action]] = {
    action.__name__.lower(): action
    for action in (
        defining.Declare, defining.Bind, defining.Unbind, defining.Delete, defining.Pause, defining.Resume,
        defining.Reload, looking.Queues, looking.Browse, looking.Inspect, looking.Chart, looking.Causes, looking.Route,
        looking.Schedules, looking.Exchanges, looking.Connections, looking.Overview, looking.Peek, looking.History,
        removing.Purge, removing.Replay, removing.Move, removing.Cancel,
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
