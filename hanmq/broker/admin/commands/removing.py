"""The commands that take messages out of a queue."""

from typing import Annotated, Any

import msgspec
from pydantic import Field

from hanmq.broker.admin import clearing, moving
from hanmq.broker.admin.commands.base import Action, Context, Selecting
from hanmq.broker.streams.stream import Stream
from hanmq.broker.topology import streams
from hanmq.core.settings import DEAD_LETTER
from hanmq.protocol.batch import Batch
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import LONGEST_ID


class Purge(Selecting):
    dry_run: bool = False

    def check(self, context: Context) -> None:
        context.check_manage(self.queue, [])

    async def run(self, context: Context) -> object:
        queue = await self.selected_in(context)
        streams.check_unfed(queue, "purged")
        if isinstance(queue, Stream) and (self.ids is not None or self.after or self.key is not None or self.cause):
            raise Refused("conflict", "A stream lets go only of its oldest. Purge all of it, or by `limit` or `up_to`.")
        return await clearing.purge(context.services, queue, self, dry_run=self.dry_run)


class Replay(Selecting):
    queue: str = DEAD_LETTER
    dry_run: bool = False

    async def run(self, context: Context) -> object:
        queue = await self.selected_in(context)
        return await clearing.replay(context.services, context.catalogue, queue, self, dry_run=self.dry_run)


class Move(Selecting):
    to: str
    dry_run: bool = False

    async def run(self, context: Context) -> object:
        queue, target = await self.selected_in(context), context.catalogue.queue(self.to)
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
