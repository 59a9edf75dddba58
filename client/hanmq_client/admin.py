"""`AsyncAdmin` and `Admin`: the broker's commands as methods."""

from functools import partial
from typing import Any, TypedDict, Unpack

from hanmq.protocol.messages import COMMAND
from hanmq_client.background import BlockingClient, blocking
from hanmq_client.client import AsyncClient, Options, Urls

# Sending any of these a second time could remove messages that came in between.
_NOT_REPEATABLE = ("purge", "replay", "delete")


class Filters(TypedDict, total=False):
    ids: list[int] | None
    from_: str | None
    reason: str | None
    limit: int | None


class AsyncAdmin(AsyncClient):
    async def command(self, name: str, /, **arguments: object) -> Any:
        """Run any command. A trailing underscore is dropped from a name, so `from_` is `from`."""
        content = {key.removesuffix("_"): value for key, value in arguments.items()}
        envelope = {"type": COMMAND, "extend": name, "content": content}
        return await self._request(envelope, repeatable=name not in _NOT_REPEATABLE)

    async def declare(self, /, queue: str | None = None, **settings: object) -> dict[str, Any]:
        """Make or change a queue, or with `exchange=` and `kind=` an exchange."""
        return dict(await self.command("declare", queue=queue, **settings))

    async def bind(self, queue: str, bindings: object) -> None:
        await self.command("bind", queue=queue, bindings=bindings)

    async def unbind(self, queue: str, bindings: object) -> None:
        await self.command("unbind", queue=queue, bindings=bindings)

    async def delete(self, queue: str | None = None, *, exchange: str | None = None) -> int:
        """Returns how many messages were deleted with it."""
        return int(await self.command("delete", queue=queue, exchange=exchange) or 0)

    async def queues(self, *, search: str = "", limit: int | None = None) -> list[dict[str, Any]]:
        """By name; or with `limit`, the deepest first."""
        return list(await self.command("queues", search=search, limit=limit))

    async def exchanges(self) -> list[dict[str, Any]]:
        return list(await self.command("exchanges"))

    async def connections(self) -> list[dict[str, Any]]:
        return list(await self.command("connections"))

    async def overview(self) -> dict[str, Any]:
        return dict(await self.command("overview"))

    async def peek(self, queue: str, **filters: Unpack[Filters]) -> list[dict[str, Any]]:
        """Messages as delivery envelopes. Nothing is consumed."""
        return list(await self.command("peek", queue=queue, **filters))

    async def purge(self, queue: str, *, dry_run: bool = False, **filters: Unpack[Filters]) -> int:
        return int(await self.command("purge", queue=queue, dry_run=dry_run, **filters))

    async def replay(
        self, queue: str = "dead-letter", *, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> dict[str, Any]:
        """Returns how many were `replayed`, how many are `remaining`, and the `reasons` for those."""
        return dict(await self.command("replay", queue=queue, dry_run=dry_run, **filters))


class Admin(BlockingClient[AsyncAdmin]):
    def __init__(self, url: Urls = None, name: str | None = None, **options: Unpack[Options]) -> None:
        super().__init__(partial(AsyncAdmin, url, name, **options))

    command = blocking(AsyncAdmin.command)
    declare = blocking(AsyncAdmin.declare)
    bind = blocking(AsyncAdmin.bind)
    unbind = blocking(AsyncAdmin.unbind)
    delete = blocking(AsyncAdmin.delete)
    queues = blocking(AsyncAdmin.queues)
    exchanges = blocking(AsyncAdmin.exchanges)
    connections = blocking(AsyncAdmin.connections)
    overview = blocking(AsyncAdmin.overview)
    peek = blocking(AsyncAdmin.peek)
    purge = blocking(AsyncAdmin.purge)
    replay = blocking(AsyncAdmin.replay)
