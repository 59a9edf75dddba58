"""The state of the broker as plain data, for commands and metrics."""

import heapq
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple, Protocol

from hanmq import __version__
from hanmq.broker.admin.causes import Causes
from hanmq.broker.admin.monitor import Monitor
from hanmq.broker.admin.status import STUCK_AFTER, State
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.subscribe.consumers import Consumer
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.core.stats import Timings, Totals

_ROWS, _GROUPS = 50, 10


class Client(Protocol):
    def describe(self) -> dict[str, Any] | None:
        """None once its connection has gone."""


class Depth(NamedTuple):
    ready: int
    unacked: int
    delayed: int
    preparing: int
    subscribers: int
    size: int
    oldest_age: float | None


class Figures(NamedTuple):
    """What only the metrics show."""

    memory_limit: int
    unroutable: int
    commits: Timings
    prepares: Timings


class Reports:
    def __init__(
        self, services: Services, catalogue: Catalogue, clients: Collection[Client], unroutable: Callable[[], int]
    ) -> None:
        self._services, self._catalogue, self._clients, self._unroutable = services, catalogue, clients, unroutable
        self.monitor, self.causes = Monitor(services), Causes(services)
        self._started = services.runtime.tick()

    @property
    def health(self) -> Literal["ok", "storage_full", "storage_stalled"]:
        journal = self._services.journal
        return "storage_stalled" if journal.stalled else "storage_full" if journal.full else "ok"

    def depth(self, queue: Queue) -> Depth:
        log, backlog, subscribers = queue.log, queue.backlog, len(queue.subscribers)
        if not queue.count:
            return Depth(0, 0, 0, 0, subscribers, 0, None)
        age = max(0.0, round(self._services.runtime.now() - log.oldest_arrival(), 3), self._behind(queue) or 0)
        preparing = len(queue.preparer.running) if queue.preparer else 0
        # So that the three counts add up, ready has those that wait for a lagging listener, or to be moved.
        delayed = queue.delayed
        ready = queue.count - backlog.held - delayed
        return Depth(ready, backlog.held, delayed, preparing, subscribers, log.size + queue.inlet.unheard_size, age)

    def queue(self, queue: Queue) -> dict[str, Any]:
        queue.look()
        catalogue = self._catalogue
        bindings = [binding.written() for binding in catalogue.router.links(queue)]
        hook, source = catalogue.hook_name(definition := catalogue.definition(queue)), definition.source
        taking = {"source": source and source.stream, "keys": source and source.keys}
        return {
            "name": queue.name,
            **self.depth(queue)._asdict(),
            **self.monitor.status(queue)._asdict(),
            "rates": self.monitor.rates(queue),
            "behind": self._behind(queue),
            "temporary": queue.temporary,
            "last_error": queue.last_error,
            "totals": queue.totals,
            "settings": {"bindings": bindings, **vars(queue.settings), "prepare": hook, **taking},
        }

    def inside(self, queue: Queue) -> dict[str, Any]:
        """Its description, with who reads it and what is held up in it."""
        tick, backlog = self._services.runtime.tick(), queue.backlog
        readers = [one for one in (*queue.subscribers, *queue.subscribers.retired) if isinstance(one, Consumer)]
        busiest = heapq.nlargest(_ROWS, readers, key=lambda one: (one.acks, one.held_for(tick) > STUCK_AFTER))
        groups = [
            {"group": name, "head": head, "blocked": count, "held": head in backlog.taken}
            for name, head, count in (backlog.groups.oldest_blocked(_GROUPS) if backlog.groups else ())
        ]
        further = {"consumers": [one.describe(tick) for one in busiest], "blocked_groups": groups}
        return self.queue(queue) | further | {"last_id": queue.log.tail.next_id - 1, "amqp": queue.terms}

    def _behind(self, queue: Queue) -> float | None:
        """For how many seconds it has had messages left to take from its source."""
        if (feed := queue.feed) is None:
            return None
        return round(max(0, self._services.runtime.now() - feed.caught_up_at), 3) if feed.behind else 0

    def connections(self) -> list[dict[str, Any]]:
        rows = [row for client in self._clients if (row := client.describe())]
        return sorted(rows, key=lambda row: (-row["unacked"], row["name"], row["address"]))

    def overview(self) -> dict[str, Any]:
        services, catalogue = self._services, self._catalogue
        queues, totals = catalogue.queues.values(), Totals()
        for part in (catalogue.retired, catalogue.retired_temporary, *(queue.totals for queue in queues)):
            if part != _UNUSED:
                totals.add(part)
        return {
            "version": __version__,
            "role": "active",
            "epoch": services.reader.thread.store.epoch,
            "uptime": round(services.runtime.tick() - self._started, 3),
            "queues": len(queues),
            "connections": len(self._clients),
            "messages": sum([queue.count for queue in queues]),
            "unacked": sum([queue.backlog.held for queue in queues]),
            "dead_letters": catalogue.dead_letters.count,
            "memory": services.memory.used,
            "disk": services.journal.disk_bytes,
            "storage_full": services.journal.full,
            "totals": totals,
            "rates": self.monitor.rates(None),
        }

    def figures(self) -> Figures:
        services = self._services
        return Figures(services.memory.limit, self._unroutable(), services.journal.timings, services.pool.timings)

    def depths(self) -> list[tuple[str | None, Depth, Totals]]:
        """Each ordinary queue's by its name, and then those of all temporary queues together."""
        rows: list[tuple[str | None, Depth, Totals]] = []
        depths, totals = [Depth(0, 0, 0, 0, 0, 0, 0)], Totals()
        totals.add(self._catalogue.retired_temporary)
        for queue in self._catalogue.queues.values():
            if queue.fleeting:
                depths.append(self.depth(queue))
                totals.add(queue.totals)
            elif queue.settings.retain:  # nothing in it waits for anyone, and alerts must not think so
                rows.append((queue.name, self.depth(queue)._replace(ready=0), queue.totals))
            else:
                rows.append((queue.name, self.depth(queue), queue.totals))
        *amounts, ages = zip(*depths)
        return [*rows, (None, Depth._make([*map(sum, amounts), max(age or 0 for age in ages)]), totals)]

    def statuses(self) -> list[tuple[str, State]]:
        lasting = [queue for queue in self._catalogue.queues.values() if not queue.fleeting]
        return [(queue.name, self.monitor.status(queue).status) for queue in lasting]

    def held_or_expected(self, name: str) -> int:
        queue = self._catalogue.queue(name)
        return queue.count + queue.inlet.expected + bool(queue.feed and queue.feed.behind)


_UNUSED = Totals()
