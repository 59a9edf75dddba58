"""The commands that change nothing."""

import heapq
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field

from hanmq.broker.admin import clearing
from hanmq.broker.admin.commands.base import Action, Context, Selecting
from hanmq.broker.admin.history import history
from hanmq.broker.queues.queue import Queue
from hanmq.broker.runtime import in_steps
from hanmq.core.cron import next_tick
from hanmq.core.log.segment import stamp
from hanmq.core.settings import DEAD_LETTER, Count
from hanmq.protocol.batch import Batch
from hanmq.protocol.reading import EVERY_KEY, parse_keys

_WORST_FIRST = ["stuck", "full", "failing", "losing", "no_consumer", "slow", "paused", "ok"]
_COUNTING = 0.3
"""How long `causes` waits for a count before it gives what it has."""
_NAMED = 20


class Queues(Action):
    changes = False
    search: str = ""
    limit: Count | None = None

    def check(self, context: Context) -> None:
        if not context.grant.manages_any:
            super().check(context)

    async def run(self, context: Context) -> object:
        queues = _matching(context, self.search)
        if self.limit:
            queues = heapq.nsmallest(self.limit, queues, key=lambda queue: (-queue.count, queue.name))
        else:
            queues.sort(key=lambda queue: queue.name)
        rows = []
        async for some in in_steps(queues):
            rows += [msgspec.Raw(msgspec.json.encode(context.reports.queue(one))) for one in some if not one.deleted]
        return rows


def _matching(context: Context, search: str) -> list[Queue]:
    queues, search, grant = context.catalogue.queues, search.casefold(), context.grant
    found = [queue for name, queue in queues.items() if search in name.casefold()] if search else [*queues.values()]
    return found if grant.admin else [queue for queue in found if grant.manages(queue.name)]


class Browse(Action):
    changes = False
    search: str = ""
    sort: Literal["name", "status", "messages", "unacked", "subscribers"] = "name"
    offset: Annotated[int, Field(ge=0)] = 0
    limit: Annotated[int, Field(ge=1, le=1000)] = 50
    names: Annotated[list[str], Field(max_length=1000)] | None = None

    async def run(self, context: Context) -> object:
        queues, known = _matching(context, self.search), context.catalogue.queues
        if self.names is None:
            ranks: list[tuple[bool, float, str, str]] = []
            async for some in in_steps(queues):
                ranks += [
                    (one.name != self.search, self._rank(context, one), one.name.casefold(), one.name) for one in some
                ]
            names = [rank[-1] for rank in sorted(ranks)[self.offset : self.offset + self.limit]]
        else:
            names = self.names
        return {"count": len(queues), "queues": [context.reports.queue(known[name]) for name in names if name in known]}

    def _rank(self, context: Context, queue: Queue) -> float:
        match self.sort:
            case "status":
                return _WORST_FIRST.index(context.reports.monitor.status(queue).status)
            case "messages":
                return -queue.count
            case "unacked":
                return -queue.backlog.held
        return -len(queue.subscribers) if self.sort == "subscribers" else 0


class Inspect(Action):
    changes = False
    queue: str

    def check(self, context: Context) -> None:
        context.check_manage(self.queue, [])

    async def run(self, context: Context) -> object:
        return context.reports.inside(context.catalogue.queue(self.queue))


class Chart(Action):
    changes = False
    queue: str | None = None

    async def run(self, context: Context) -> object:
        return context.reports.monitor.chart(None if self.queue is None else context.catalogue.queue(self.queue))


class Causes(Action):
    changes = False

    async def run(self, context: Context) -> object:
        catalogue, tick = context.catalogue, context.services.runtime.tick
        targets = {DEAD_LETTER, *(queue.settings.dead_letter for queue in catalogue.queues.values())}
        holders = [queue for name in sorted(filter(None, targets)) if (queue := catalogue.lasting_queue(name))]
        censuses, deadline = [context.reports.causes.of(queue) for queue in holders if queue.count], tick() + _COUNTING
        for census in censuses:
            await census.catch_up(max(0, deadline - tick()))
        rows = [row for census in censuses for row in census.rows()]
        return {"causes": rows, "counting": any(census.counting for census in censuses)}


class Route(Action):
    changes = False
    key: str = ""
    exchange: str = ""

    async def run(self, context: Context) -> object:
        catalogue = context.catalogue
        catalogue.router.check_sizes(self.key, [])
        [route] = catalogue.exchanges.route(self.exchange, Batch([self.key], [b""], b"\0"))
        names = sorted(queue.name for queue in route - catalogue.watching)
        return {"count": len(names), "queues": names[:_NAMED], "unroutable": context.services.config.unroutable}


class Schedules(Action):
    changes = False

    async def run(self, context: Context) -> object:
        now = context.services.runtime.now()
        return [
            {"name": name, "cron": one.cron, "timezone": one.timezone, "key": one.key, "exchange": one.exchange}
            | {"next": msgspec.Raw(stamp(next_tick(one.cron, one.timezone, now)))}
            for name, one in sorted(context.services.config.schedules.items())
        ]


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


class Peek(Selecting):
    changes = False
    excerpt: Count | None = None

    async def run(self, context: Context) -> object:
        return await clearing.peek(context.services, await self.selected_in(context), self, self.excerpt)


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
