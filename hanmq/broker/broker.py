"""A broker: the parts that its queues and sessions share, from opening the store to closing it.

It has no globals and no sockets. If anything fails that should not, it stops whole, and a new one
can be built from the store.
"""

import asyncio
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal

from hanmq.broker.hooks import Hook
from hanmq.broker.intake import Intake
from hanmq.broker.journal import Journal
from hanmq.broker.pool import Pool
from hanmq.broker.recovery import Stored, read_store, restore
from hanmq.broker.registry import Registry
from hanmq.broker.scheduling import Turn, watch_wall_clock
from hanmq.broker.store_thread import StoreThread
from hanmq.config import Config
from hanmq.core.memory import Memory
from hanmq.storage import StorageError, StorageFull

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue
    from hanmq.broker.session import Session

_MAINTENANCE_PERIOD = 1.0
STALLED_AFTER = 30.0


class Broker:
    def __init__(self, config: Config, hooks: dict[str, Hook], thread: StoreThread, stored: Stored) -> None:
        self.config, self.hooks, self.thread, self.store = config, hooks, thread, thread.store
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self.started = time.monotonic()
        self.first_free_id = stored.id_ceiling
        self.disk_bytes = 0
        self._store_answered_at = time.monotonic()
        self.sessions: set[Session] = set()
        self.paging: set[Queue] = set()
        self.preparing: set[Queue] = set()
        self.reading = asyncio.Semaphore(2)
        self._tasks: set[asyncio.Task[None]] = set()
        self.turn = Turn(self.fail)
        self.memory = Memory(config.max_memory)
        self.pool = Pool(config.prepare_threads)
        self.journal = Journal(thread, stored.last_record, stored.id_ceiling)
        self.intake = Intake(self)
        self.registry = Registry(self)

    @property
    def health(self) -> Literal["ok", "storage_full", "storage_stalled"]:
        if time.monotonic() - self._store_answered_at > STALLED_AFTER:
            return "storage_stalled"
        return "storage_full" if self.journal.full else "ok"

    @classmethod
    async def open(cls, config: Config, hooks: dict[str, Hook], thread: StoreThread) -> "Broker":
        """Take the store and load it. The caller closes the thread, after `stop` or a failure."""
        stored = await thread.call(read_store, thread.store)
        broker = cls(config, hooks, thread, stored)
        try:
            restore(broker, stored)
            broker.spawn(broker.journal.run(broker.intake.room_freed))
            broker.spawn(broker._maintain())
            broker.spawn(watch_wall_clock(broker._clock_jumped))
            await broker.sync(None)
            if broker.failure.done():
                raise broker.failure.result()
        except BaseException:
            broker.halt()
            raise
        return broker

    async def stop(self, timeout: float) -> None:
        """Store what is pending, if that can be done in time, and halt."""
        await self.sync(timeout)
        self.halt()

    def halt(self) -> None:
        for queue in self.registry.queues.values():
            queue.stop()
        for task in self._tasks:
            task.cancel()
        self.pool.close()

    def fail(self, error: Exception) -> None:
        if not self.failure.done():
            self.failure.set_result(error)
            for session in list(self.sessions):
                session.peer.abort()
            self.halt()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._task_ended)
        return task

    def _task_ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self.fail(error)

    async def sync(self, timeout: float | None) -> None:
        sync = asyncio.ensure_future(self.journal.sync())
        waits: list[asyncio.Future[Any]] = [sync, self.failure]
        await asyncio.wait(waits, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        sync.cancel()

    def _clock_jumped(self) -> None:
        for queue in self.registry.queues.values():
            queue.poke()
        for session in list(self.sessions):
            session.check_expiry()

    async def _maintain(self) -> None:
        while True:
            try:
                async with asyncio.timeout(self.store.lease):
                    with suppress(StorageFull):
                        self.disk_bytes = await self.thread.call(self.store.maintain)
                    if self.journal.full:
                        self.journal.full = not await self.thread.call(self.store.has_room)
            except TimeoutError:
                raise StorageError("The store did not answer before the lease ran out.") from None
            self._store_answered_at = time.monotonic()
            await asyncio.sleep(_MAINTENANCE_PERIOD)
