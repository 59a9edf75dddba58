"""The broker's commands as methods."""

from typing import Any, TypedDict, Unpack

from hanmq.protocol.content import decode_json
from hanmq.protocol.messages import COMMAND
from hanmq_client.session.base import Session
from hanmq_client.session.durations import plain_number
from hanmq_client.session.steps import Steps

# Sending any of these a second time could remove messages that came in between.
_NOT_REPEATABLE = ("purge", "replay", "delete", "move", "cancel")


class Filters(TypedDict, total=False):
    ids: list[int] | None
    from_: str | None
    reason: str | None
    limit: int | None
    after: int | None
    up_to: int | None
    key: str | None
    cause: str | None


class AdminSession(Session):
    def command(self, name: str, /, **arguments: object) -> Steps[Any]:
        """Run any command. A trailing underscore is dropped from a name, so `from_` is `from`."""
        content = {key.removesuffix("_"): plain_number(value) for key, value in arguments.items()}
        envelope = {"type": COMMAND, "extend": name, "content": content}
        decode = self.settings.decode if name in ("peek", "history") else decode_json
        return self._request(envelope, repeatable=name not in _NOT_REPEATABLE, decode=decode)

    def declare(self, /, queue: str | None = None, **settings: object) -> Steps[dict[str, Any]]:
        """Make or change a queue, or with `exchange=` and `kind=` an exchange."""
        return dict((yield from self.command("declare", queue=queue, **settings)))

    def bind(self, queue: str, bindings: object) -> Steps[None]:
        yield from self.command("bind", queue=queue, bindings=bindings)

    def unbind(self, queue: str, bindings: object) -> Steps[None]:
        yield from self.command("unbind", queue=queue, bindings=bindings)

    def delete(self, queue: str | None = None, *, exchange: str | None = None) -> Steps[int]:
        """Returns how many messages were deleted with it."""
        return int((yield from self.command("delete", queue=queue, exchange=exchange)) or 0)

    def queues(self, *, search: str = "", limit: int | None = None) -> Steps[list[dict[str, Any]]]:
        """By name; or with `limit`, the deepest first."""
        return list((yield from self.command("queues", search=search, limit=limit)))

    def exchanges(self) -> Steps[list[dict[str, Any]]]:
        return list((yield from self.command("exchanges")))

    def connections(self) -> Steps[list[dict[str, Any]]]:
        return list((yield from self.command("connections")))

    def overview(self) -> Steps[dict[str, Any]]:
        return dict((yield from self.command("overview")))

    def peek(self, queue: str, **filters: Unpack[Filters]) -> Steps[list[dict[str, Any]]]:
        """Messages as delivery envelopes. Nothing is consumed."""
        return list((yield from self.command("peek", queue=queue, **filters)))

    def purge(self, queue: str, *, dry_run: bool = False, **filters: Unpack[Filters]) -> Steps[int]:
        return int((yield from self.command("purge", queue=queue, dry_run=dry_run, **filters)))

    def replay(
        self, queue: str = "dead-letter", *, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> Steps[dict[str, Any]]:
        """Returns how many were `replayed`, how many are `remaining`, and the `reasons` for those."""
        return dict((yield from self.command("replay", queue=queue, dry_run=dry_run, **filters)))

    def move(self, queue: str, to: str, *, dry_run: bool = False, **filters: Unpack[Filters]) -> Steps[int]:
        """Returns how many. What consumers hold stays."""
        return int((yield from self.command("move", queue=queue, to=to, dry_run=dry_run, **filters)))

    def pause(self, queue: str) -> Steps[None]:
        yield from self.command("pause", queue=queue)

    def resume(self, queue: str) -> Steps[None]:
        yield from self.command("resume", queue=queue)

    def reload(self) -> Steps[dict[str, list[str]]]:
        """Have the broker read its config again. Returns the settings `applied`, and those that need a `restart`."""
        return dict((yield from self.command("reload")))
