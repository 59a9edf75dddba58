"""Brings a queue the messages of its source, as far as it has room. The queue's worker takes each step.

The messages and the id of the last of them are stored in one commit, so each is taken once.
"""

from bisect import bisect_right
from contextlib import suppress
from functools import partial
from itertools import accumulate
from math import inf

from hanmq.broker.persist.records import Source
from hanmq.broker.queues.inlet import Transfer
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.streams.stream import Stream
from hanmq.core.delivery.followers import Follower
from hanmq.core.log.segment import Arrival
from hanmq.core.ranges import END
from hanmq.protocol.batch import spans_of
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Delivery

_STEP_COUNT, _STEP_PARTS, _STEP_WEIGHT = 65536, 2048, 8 * 2**20
_RETRY_DELAY = 1.0


class Feeder:
    def __init__(self, services: Services, queue: Queue, stream: Stream, source: Source) -> None:
        self._services, self._queue, self._stream, self._source, self.name = services, queue, stream, source, queue.name
        self.bindings: list[Binding] = []
        if source.exchanges is not None:
            self.bindings = [*(Binding(key=key) for key in source.keys), *map(Binding, source.exchanges)]
        self._follower: Follower | None = None
        self._taking = END
        self.caught_up_at = services.runtime.now()
        self._notified, self._retry_at, self._size_wanted = True, 0.0, 0
        stream.set_taker(self, True)

    @property
    def hold(self) -> int:
        return min(self._taking, self._follower.next_id) if self._follower else 0

    @property
    def behind(self) -> bool:
        return self.hold < END

    def notify(self) -> None:
        if not self._notified:
            self._notified, self.caught_up_at = True, self._services.runtime.now()
        self._queue.changed()

    def may_use(self, exchange: str) -> bool:
        return not exchange or self._source.exchanges is None or exchange in self._source.exchanges

    def stop(self) -> None:
        self._stream.set_taker(self, False)
        if self._follower:
            self._stream.unfollow(self._follower)

    def next_step(self) -> float:
        queue = self._queue
        count, size = self._room()
        if not self._notified or queue.expiring or count <= 0 or (size < self._size_wanted and queue.count):
            return inf
        if queue.limits.takes_memory and self._services.memory.room <= 0:
            return self._services.runtime.tick() + _RETRY_DELAY
        return self._retry_at

    async def step(self) -> None:
        if self._follower is None:
            with suppress(Refused):  # both have been deleted meanwhile
                await self._begin()
            return
        transfer = Transfer(self._services)
        if ids := self._gather(self._follower, transfer):
            self._taking = ids[0]
            transfer.also(partial(self._queue.inlet.index.stage_taken, ids[-1]))
            if await transfer.move(lambda: None):
                self._follower.unsent.add_all(spans_of(ids))
                self._notified, self._retry_at = True, self._services.runtime.tick() + _RETRY_DELAY
            self._taking = END
        self._stream.changed()

    async def _begin(self) -> None:
        stream, source, taken = self._stream, self._source, self._queue.inlet.index.taken
        first = taken + 1 if taken else await stream.first_id(source.keys, self.may_use, source.start, source.made_at)
        if self._queue.feed is self:
            self._follower = Follower(self, source.keys, max(first, stream.log.gone + 1))
            stream.follow(self._follower)

    def _room(self) -> tuple[float, float]:
        return self._queue.limits.room()[:2] if self._queue.limits.bounded else (inf, inf)

    def _gather(self, follower: Follower, transfer: Transfer) -> list[int]:
        queue, ids, self._size_wanted = self._queue, list[int](), 0
        most_weight = min(_STEP_WEIGHT, self._services.memory.room if queue.limits.takes_memory else inf)
        for _ in range(_STEP_PARTS):
            count, size = self._room()
            if (
                (count := min(count, _STEP_COUNT - len(ids))) <= 0
                or self._size_wanted
                or transfer.weight >= most_weight
            ):
                break
            if (taken := self._stream.take_for(follower, int(count))) is None:
                self._notified = False
                break
            if isinstance(taken, Delivery) and (count := self._fitting(follower, taken, size)):
                batch = taken.batch.slice(0, count)
                transfer.add(queue.inlet, Arrival(batch, *batch.measure()))
                ids += taken.all_ids()[:count]
        return ids

    def _fitting(self, follower: Follower, taken: Delivery, size: float) -> int:
        """How many fit in so many bytes; the rest go back. One that never would fit enters an empty queue."""
        bodies, queue = taken.batch.bodies, self._queue
        count = len(bodies) if size == inf else bisect_right(list(accumulate(map(len, bodies))), size)
        count = count or int(not (queue.count or queue.inlet.expected))
        if count < len(bodies):
            follower.unsent.add_all(spans_of([*taken.all_ids()[count:]]))
            self._size_wanted = max(1, len(bodies[count]))
        return count
