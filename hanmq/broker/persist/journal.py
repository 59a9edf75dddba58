"""Group commit: all that happened while one commit ran goes into the next, with one sync.

There are two kinds of change. A *write* brings or moves messages: it takes effect only once stored,
and if the disk is full it is refused whole. *Notes* record what has already happened in memory, such
as acks and definitions: they are kept, and tried again in smaller commits, until they are stored.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from hanmq.broker.persist.records import ROOT, Root, seal
from hanmq.broker.persist.thread import StoreThread
from hanmq.broker.runtime import Alarm, Runtime
from hanmq.core.stats import Timings
from hanmq.log import log
from hanmq.protocol.errors import Refused
from hanmq.storage import Change, StorageError, StorageFull

STALLED_AFTER = 30.0
_NOTE_BUDGET = 4096
# An ack waits this long for a publish to share its sync, rather than making that publish wait.
_NOTE_DELAY = 0.02
_RETRY_DELAY = 1.0
_MAINTENANCE_PERIOD = 1.0
# Ids are reserved far ahead, so that in-memory queues never wait for the store to get one.
_ID_BLOCK = 10**9


class Write(Protocol):
    grows: bool

    def stage(self) -> int:
        """Hand what is to be stored to its notes, and return how many messages that is. It may be asked again."""

    def finish(self, error: Refused | None) -> None: ...


class Notes(Protocol):
    def write(self, change: Change, budget: int, *, payloads: bool) -> int:
        """Add what is staged, and notes worth up to about `budget`. Returns what those were worth."""

    def written(self, *, stored: bool) -> bool:
        """Returns whether there are notes left."""


class Journal:
    def __init__(self, runtime: Runtime, thread: StoreThread, root: Root) -> None:
        self._runtime, self._thread, self._root = runtime, thread, root
        self.durable = thread.store.durable
        self.timings = Timings()
        self.full = False
        self.disk_bytes = 0
        self._answered_at = runtime.tick()
        self._writes: list[Write] = []
        self._notes: dict[Notes, None] = {}
        self._definitions: dict[bytes, bytes | None] = {}
        self._syncs: list[asyncio.Future[bool]] = []
        self._wanted = asyncio.Event()
        self._alarm = Alarm(runtime, self._wanted.set)
        self._root_changed = self._left_over = self._waiting_to_note = False
        self.reserve_ids(root.id_ceiling)

    @property
    def stalled(self) -> bool:
        return self._runtime.tick() - self._answered_at > STALLED_AFTER

    def next_number(self) -> int:
        self._root.last_number += 1
        return self._root.last_number

    def reserve_ids(self, end: int) -> None:
        if end + _ID_BLOCK // 2 > self._root.id_ceiling:
            self._root.id_ceiling, self._root_changed = end + _ID_BLOCK, True
            self._wanted.set()

    def add(self, write: Write) -> None:
        self._writes.append(write)
        self._wanted.set()

    def note(self, notes: Notes) -> None:
        self._notes[notes] = None
        if not self._waiting_to_note:
            self._waiting_to_note = True
            self._alarm.set(self._runtime.tick() + _NOTE_DELAY)

    def define(self, key: bytes, value: object, *, added: int) -> None:
        """Store a row, or with None delete it. `added` is how that changes the number of definitions."""
        self._definitions[key] = None if value is None else seal(key, value)
        self._root.definitions += added
        self._wanted.set()

    def sync(self) -> asyncio.Future[bool]:
        """Resolves once all so far has been tried, to whether the notes were stored."""
        self._syncs.append(future := self._runtime.loop.create_future())
        self._wanted.set()
        return future

    async def run(self, after_commit: Callable[[], None]) -> None:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            await self._commit()
            after_commit()

    async def maintain(self) -> None:
        store = self._thread.store
        while True:
            try:
                async with asyncio.timeout(store.lease):
                    with suppress(StorageFull):
                        self.disk_bytes = await self._thread.call(store.maintain)
                    if self.full:
                        self.full = not await self._thread.call(store.has_room)
            except TimeoutError:
                raise StorageError("The store did not answer before the lease ran out.") from None
            self._answered_at = self._runtime.tick()
            await asyncio.sleep(_MAINTENANCE_PERIOD)

    async def _commit(self) -> None:
        writes, syncs, self._writes, self._syncs = self._writes, self._syncs, [], []
        budget, payloads = _NOTE_BUDGET, True
        while full := await self._attempt(writes, budget, payloads=payloads):
            # Publishes give way first, and then moves. Acks alone may still fit, and they are what frees the room.
            refused = [write for write in writes if write.grows] or writes
            writes = [write for write in writes if write not in refused]
            self._refuse(refused, full)
            budget, payloads = (budget if refused or payloads else budget // 8), bool(writes)
            if not budget:
                break
        for write in writes:
            write.finish(None)
        if not budget:
            self._alarm.set(self._runtime.tick() + _RETRY_DELAY)
        if self._left_over and budget:
            self._syncs += syncs
            self._wanted.set()
            return
        for future in syncs:
            if not future.done():
                future.set_result(bool(budget))

    async def _attempt(self, writes: list[Write], budget: int, *, payloads: bool) -> StorageFull | None:
        root, count, grows = self._root, 0, False
        self._waiting_to_note = True  # what is staged goes in this commit, and needs no alarm
        for write in writes:
            count += write.stage()
            grows |= write.grows
        definitions, self._definitions, notes, self._notes = self._definitions, {}, self._notes, {}
        self._waiting_to_note = False
        change = Change(dict(definitions), {}, grows)
        # However many queues have arrivals, their acks must keep up.
        budget += 2 * len(notes) * bool(writes)
        for some in notes:
            budget -= some.write(change, budget, payloads=payloads)
        self._left_over, full = budget <= 0, None
        if change.rows or self._root_changed:
            root.commits, root.messages, self._root_changed = root.commits + 1, root.messages + count, False
            change.rows[ROOT] = change.mark = seal(ROOT, root)
            started = self._runtime.tick()
            try:
                await self._thread.call(self._thread.store.commit, change)
                self.timings.record(self._runtime.tick() - started)
                self.full = self.full and not change.grows
            except StorageFull as error:
                full, root.messages, self._root_changed = error, root.messages - count, True
                self._definitions = definitions | self._definitions
        for some in notes:
            if some.written(stored=not full):
                self._notes[some] = None
        if self._notes:
            self._alarm.set(self._runtime.tick() + (_NOTE_DELAY if payloads and not full else _RETRY_DELAY))
        return full

    def _refuse(self, writes: list[Write], full: StorageFull) -> None:
        if not self.full:
            log.error("storage_full", reason=str(full))
        self.full = True
        error = Refused("storage_full", f"{full} Free some space, or consume some messages.")
        for write in writes:
            write.finish(error)
