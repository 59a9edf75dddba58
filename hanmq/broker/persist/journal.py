"""Group commit: all that happened while one commit ran goes into the next, with one sync.

There are two kinds of change. A *write* brings or moves messages: it takes effect only once stored,
and if the disk is full it is refused whole. *Notes* record what has already happened in memory, such
as acks and definitions: they are kept, and tried again in smaller commits, until they are stored.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from msgspec import Struct

from hanmq.broker.persist.records import ROOT, Root, seal
from hanmq.broker.persist.thread import StoreThread
from hanmq.broker.runtime import CALLS_IN_PHASE, COMMIT, Alarm, Runtime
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


class _Attempt(Struct):
    """One try at a commit."""

    writes: list[Write]
    syncs: list[asyncio.Future[bool]]
    budget: int = _NOTE_BUDGET
    payloads: bool = True
    definitions: dict[bytes, bytes | None] = {}
    notes: dict[Notes, None] = {}
    messages: int = 0
    grows: bool = False
    left_over: bool = False
    started: float = 0
    refusal: StorageFull | None = None


class Journal:
    def __init__(self, runtime: Runtime, thread: StoreThread, root: Root, after_commit: Callable[[], None]) -> None:
        self._runtime, self._thread, self._root, self._after_commit = runtime, thread, root, after_commit
        self.durable = thread.store.durable
        self.timings = Timings()
        self.full = False
        self.disk_bytes = self._ended = 0
        self._refused_at = -2
        self._refusal: StorageFull | None = None
        """For the next attempt: what has gathered behind a refused commit is refused too, and so overtakes nothing."""
        self._answered_at = runtime.tick()
        self._writes: list[Write] = []
        self._notes: dict[Notes, None] = {}
        self._definitions: dict[bytes, bytes | None] = {}
        self._syncs: list[asyncio.Future[bool]] = []
        self._alarm = Alarm(runtime, self._want_commit)
        self._root_changed = self._waiting_to_note = self._wanted = self._committing = False
        self._turns_of_rest = 0
        """After a commit to thousands of queues: they deliver first, and meanwhile more gathers for each."""
        self.reserve_ids(root.id_ceiling)

    @property
    def stalled(self) -> bool:
        return self._runtime.tick() - self._answered_at > STALLED_AFTER

    @property
    def refused_lately(self) -> bool:
        """Whether the commit that is ending, or the one before it, was refused."""
        return self._ended - self._refused_at <= 1

    def next_number(self) -> int:
        self._root.last_number += 1
        return self._root.last_number

    def reserve_ids(self, end: int) -> None:
        if end + _ID_BLOCK // 2 > self._root.id_ceiling:
            self._root.id_ceiling, self._root_changed = end + _ID_BLOCK, True
            self._want_commit()

    def add(self, write: Write) -> None:
        self._writes.append(write)
        self._want_commit()

    def note(self, notes: Notes) -> None:
        self._notes[notes] = None
        if not self._waiting_to_note:
            self._waiting_to_note = True
            self._alarm.set(self._runtime.tick() + _NOTE_DELAY)

    def define(self, key: bytes, value: object, *, added: int) -> None:
        """Store a row, or with None delete it. `added` is how that changes the number of definitions."""
        self._definitions[key] = None if value is None else seal(key, value)
        self._root.definitions += added
        self._want_commit()

    def sync(self) -> asyncio.Future[bool]:
        """Resolves once all so far has been tried, to whether the notes were stored."""
        self._syncs.append(future := self._runtime.loop.create_future())
        self._want_commit()
        return future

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

    def _want_commit(self) -> None:
        self._wanted = True
        if not self._committing:
            self._runtime.soon(COMMIT, self._commit)

    def _commit(self) -> None:
        if self._turns_of_rest:
            self._turns_of_rest -= 1
            self._want_commit()
            return
        attempt, self._writes, self._syncs = _Attempt(self._writes, self._syncs), [], []
        attempt.refusal, self._refusal = self._refusal, None
        self._wanted, self._committing = False, True
        self._begin(attempt)

    def _begin(self, attempt: _Attempt) -> None:
        root = self._root
        self._waiting_to_note = True  # what is staged goes in this commit, and needs no alarm
        for write in attempt.writes:
            attempt.messages += write.stage()
            attempt.grows |= write.grows
        attempt.definitions, self._definitions = self._definitions, attempt.definitions
        attempt.notes, self._notes = self._notes, attempt.notes
        self._waiting_to_note = False
        change = Change(attempt.definitions.copy(), {}, attempt.grows)
        # However many queues have arrivals, their acks must keep up.
        budget = attempt.budget + 2 * len(attempt.notes) if attempt.writes else attempt.budget
        for notes in attempt.notes:
            budget -= notes.write(change, budget, payloads=attempt.payloads)
        attempt.left_over = budget <= 0
        if not (change.rows or self._root_changed or attempt.refusal):
            self._end(attempt, None)
            return
        root.commits, root.messages, self._root_changed = root.commits + 1, root.messages + attempt.messages, False
        change.rows[ROOT] = change.mark = seal(ROOT, root)
        attempt.started = self._runtime.tick()
        if attempt.refusal:
            self._answered(attempt, None, attempt.refusal)
            return
        self._thread.submit(
            partial(self._runtime.open_turn, self._answered, attempt), self._thread.store.commit, change
        )

    def _answered(self, attempt: _Attempt, _: None, error: Exception | None) -> None:
        if self._runtime.halted:
            return
        if error is None:
            self.timings.record(self._runtime.tick() - attempt.started)
            self.full = self.full and not attempt.grows
        elif isinstance(error, StorageFull):
            self._root.messages -= attempt.messages
            self._definitions, self._root_changed = attempt.definitions | self._definitions, True
        else:
            raise error
        self._end(attempt, error)

    def _end(self, attempt: _Attempt, full: StorageFull | None) -> None:
        for notes in attempt.notes:
            if notes.written(stored=not full):
                self._notes[notes] = None
        if self._notes:
            self._alarm.set(self._runtime.tick() + (_NOTE_DELAY if attempt.payloads and not full else _RETRY_DELAY))
        if full is None:
            for write in attempt.writes:
                write.finish(None)
        elif smaller := self._give_way(attempt, full):
            self._begin(smaller)
            return
        if attempt.left_over and not full:
            self._syncs += attempt.syncs
            self._wanted = True
        else:
            for future in attempt.syncs:
                if not future.done():
                    future.set_result(not full)
        self._ended += 1
        self._committing, self._turns_of_rest = False, len(attempt.notes) // CALLS_IN_PHASE
        if self._wanted:
            self._want_commit()
        self._after_commit()

    def _give_way(self, attempt: _Attempt, full: StorageFull) -> _Attempt | None:
        """Publishes give way first, and then moves. Acks alone may still fit, and they are what frees the room."""
        refused = [write for write in attempt.writes if write.grows] or attempt.writes
        writes = [write for write in attempt.writes if write not in refused]
        self._refuse(refused, full)
        budget = attempt.budget if refused or attempt.payloads else attempt.budget // 8
        return _Attempt(writes, attempt.syncs, budget, bool(writes)) if budget else None

    def _refuse(self, writes: list[Write], full: StorageFull) -> None:
        if not self.full:
            log.error("storage_full", reason=str(full))
        self.full, self._refused_at = True, self._ended
        if writes and any(write.grows for write in self._writes):
            self._refusal = full
        error = Refused("storage_full", f"{full} Free some space, or consume some messages.")
        for write in writes:
            write.finish(error)
