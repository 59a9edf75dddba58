"""A broker: its parts wired together, from opening the store to closing it.

It has no globals and no sockets. If anything fails that should not, it stops whole, and a new one
can be built from the store.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

import structlog

from hanmq.broker.admin.reports import Reports
from hanmq.broker.api import Connection, Parts, Peer
from hanmq.broker.hooks import Hook
from hanmq.broker.persist.journal import Journal
from hanmq.broker.persist.pager import Reader
from hanmq.broker.persist.producers import Producers
from hanmq.broker.persist.recovery import Recovered, open_store
from hanmq.broker.persist.thread import StoreThread
from hanmq.broker.publish.intake import Intake
from hanmq.broker.publish.schedules import Schedules
from hanmq.broker.queues.replies import Replies
from hanmq.broker.queues.services import DeathLog, Quota, Room, Services
from hanmq.broker.runtime import CALLS_IN_PHASE, Clock, Runtime
from hanmq.broker.streams.stream import Stream
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.broker.topology.configured import apply_config, outline, warn_of_missing_targets
from hanmq.config import Config
from hanmq.core.access import Grant
from hanmq.core.log.memory import Memory
from hanmq.pool.pool import Pool
from hanmq.protocol.errors import Refused

_MANY_LISTENERS = "The broker's listeners may have {} keys and labels in all (max_bindings). Unsubscribe some."
_MANY_IDS = "The `dedup_id`s that are kept may take {} bytes (three quarters of max_memory). Shorten a `dedup_window`."
_SILENT = structlog.wrap_logger(structlog.ReturnLogger())


async def _cannot_reload() -> object:
    raise Refused("conflict", "This broker was not started from a config file.")


class Broker:
    def __init__(
        self, config: Config, hooks: Mapping[str, Hook], thread: StoreThread, recovered: Recovered, runtime: Runtime
    ) -> None:
        first_id, memory = recovered.root.id_ceiling, Memory(config.max_memory)
        room = Room(runtime, memory)
        journal, pool = Journal(runtime, thread, recovered.root, room.freed), Pool(config.prepare_threads)
        reader, replies = Reader(thread, memory), Replies(runtime, config.max_memory // 4)
        listened, id_bytes = Quota(config.max_bindings, _MANY_LISTENERS), Quota(config.max_memory * 3 // 4, _MANY_IDS)
        services = Services(
            config, runtime, journal, memory, reader, pool, room, replies, listened, id_bytes, DeathLog(runtime)
        )
        catalogue = Catalogue(services, hooks, recovered, first_id)
        intake = Intake(services, catalogue, Producers(runtime, journal, recovered.producers))
        self.connections: set[Connection] = set()
        self.reports = Reports(services, catalogue, self.connections, lambda: intake.unroutable)
        self.parts = Parts(services, catalogue, intake, self.reports, _cannot_reload)
        self._schedules = Schedules(services, intake, catalogue)
        self.failure = runtime.failure
        runtime.on_failure(self._failed)

    @classmethod
    async def open(
        cls, config: Config, hooks: Mapping[str, Hook], thread: StoreThread, clock: Clock | None = None
    ) -> Broker:
        """Take the store and load it. The caller closes the thread, after `stop` or a failure."""
        recovered, runtime = await thread.call(open_store, thread.store), Runtime(clock or Clock())
        try:
            broker = cls(config, hooks, thread, recovered, runtime)
            services = broker.parts.services
            broker.follow_config({})
            runtime.spawn(broker.reports.monitor.run())
            runtime.spawn(services.journal.maintain())
            runtime.spawn(runtime.watch_wall_clock(broker._clock_jumped))
            await broker.sync(None)
            if broker.failure.done():
                raise broker.failure.result()
        except BaseException:
            runtime.halt()
            raise
        return broker

    def try_config(self, config: Config, hooks: Mapping[str, Hook]) -> None:
        """Raise what following it would. It is tried on an empty likeness of this broker, which never runs."""
        services, catalogue = self.parts.services, self.parts.catalogue
        sources = [table.source for table in config.queues.values() if table.source]
        outlined = outline(catalogue, [*config.queues, *services.config.queues, *sources])
        left_out = len(catalogue.queues) - len(outlined.queues)
        unseen = catalogue.router.count - sum(len(queue.bindings) for queue in outlined.queues)
        limits = {"max_queues": config.max_queues - left_out, "max_bindings": config.max_bindings - unseen}
        (runtime := Runtime(Clock())).halt()
        trial = Broker(config.model_copy(update=limits), hooks, services.reader.thread, outlined, runtime)
        trial.parts.services.pool.close()
        apply_config(trial.parts.catalogue, config, _SILENT)
        trial._schedules.check()

    def follow_config(self, hooks: Mapping[str, Hook]) -> list[str]:
        """Apply its config as that now is. Returns the queues whose hooks are not those that it names."""
        catalogue, config = self.parts.catalogue, self.parts.services.config
        catalogue.load_templates(hooks)
        apply_config(catalogue, config)
        warn_of_missing_targets(catalogue, config)
        self._schedules.check()
        self._schedules.follow_config()
        return [name for name, queue in catalogue.queues.items() if not catalogue.has_its_hook(queue)]

    def deleted_by_hand(self) -> list[str]:
        """The config's queues that following it would make again."""
        return [name for name in self.parts.services.config.queues if name not in self.parts.catalogue.queues]

    def connect(self, peer: Peer, grant: Grant | None) -> Connection:
        self.connections.add(connection := Connection(self.parts, peer, grant, self.connections.discard))
        return connection

    async def sync(self, timeout: float | None) -> None:
        """Wait until what has been taken in is stored, or the broker has failed."""
        self.parts.services.runtime.guarded(self.parts.intake.take_in)
        waits: list[asyncio.Future[Any]] = [self.parts.services.journal.sync(), self.failure]
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)

    async def prepare_to_stop(self) -> None:
        """Before connections are closed. Listeners are told their positions, to resume from as late as they can."""
        self.parts.catalogue.stopping = True
        for queue in self.parts.catalogue.queues.values():
            if isinstance(queue, Stream):
                queue.tell_positions()
        for _ in range(2 + len(self.connections) // CALLS_IN_PHASE):
            await asyncio.sleep(0)

    async def stop(self, timeout: float) -> None:
        """Store what is pending, if that can be done in time, and halt."""
        deadline = self.parts.services.runtime.tick() + timeout
        await self.sync(timeout)
        # Nacks that came last have yet to be moved by their queues' workers.
        while self._moving() and (left := deadline - self.parts.services.runtime.tick()) > 0:
            await self.sync(left)
        self.parts.services.runtime.halt()
        self.parts.services.pool.close()

    def _moving(self) -> bool:
        return not self.failure.done() and any(queue.upkeep.moving for queue in self.parts.catalogue.queues.values())

    def _failed(self) -> None:
        for connection in list(self.connections):
            connection.peer.abort()
        self.parts.services.pool.close()

    def _clock_jumped(self) -> None:
        for queue in self.parts.catalogue.queues.values():
            queue.changed()
        for connection in list(self.connections):
            connection.check_grant()
