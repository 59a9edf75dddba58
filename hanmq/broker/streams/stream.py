"""A stream: a queue whose log lets go by age and size, whoever has read it.

Its readers are followers. They take what is in memory through `take_for`, which never waits, and the worker
searches and reads for those that are behind.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.subscribers import Subscriber
from hanmq.broker.runtime import ANSWER
from hanmq.broker.streams.keys import KeyIndex
from hanmq.broker.streams.limits import StreamLimits, Taker
from hanmq.broker.streams.search import Search, Visit, first_since
from hanmq.core.delivery.credit import Holding
from hanmq.core.delivery.cursor import Cursor
from hanmq.core.delivery.followers import MOST_SPANS, Follower, Followers
from hanmq.core.log import retention
from hanmq.core.log.segment import FRONT, MAIN, STREAM_SEGMENT_WEIGHT, Segment
from hanmq.core.ranges import END, Ranges
from hanmq.core.routing.selector import permitted
from hanmq.core.settings import QueueSettings
from hanmq.protocol.batch import Span, spans_of
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Delivery
from hanmq.protocol.reading import Keys, Start
from hanmq.protocol.terms import Terms

_CLOCK_LEEWAY = 60
"""How far a reader's clock may run ahead of the broker's."""
_FOLLOWERS_IN_STEP = 64
_MOST_UNSAVED = 8192
_LONG_RUN = 64
_SHORTEST_ROUND, _LONGEST_ROUND, _LISTENERS_A_SECOND = 1.0, 60.0, 1000


class Stream(Queue):
    segment_weight, limits_class = STREAM_SEGMENT_WEIGHT, StreamLimits
    limits: StreamLimits

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.end = self.log.tail.next_id
        """Above the id of every message that has entered."""
        self.holds_nothing = Holding(self.backlog, self.suspects)
        """What each of its listeners holds."""
        self.round = 0
        """Goes up from time to time, for listeners that match nothing to be told how far they have come."""
        self._round_end, self._round_at = self.end, 0.0
        self._followers, self._index = Followers(), KeyIndex(self._services, self.name, self.inlet.index, self.pager)
        self._behind: dict[Follower, None] = {}
        self._searches: dict[Follower, Search] = {}
        self._damaged = Ranges()

    def configure(self, settings: QueueSettings, terms: Terms | None, *, temporary: bool) -> None:
        super().configure(settings, terms, temporary=temporary)
        for follower in self._followers:
            follower.reader.notify()

    def set_taker(self, taker: Taker, present: bool) -> None:
        self.limits.set_taker(taker, present)
        self.subscribers.expect(1 if present else -1)
        self._subscribers_changed()

    # Where to start.

    def check_start(self, start: Start) -> None:
        if start.after is not None and start.after >= self.end:
            mend = "Give an id of its own, 0 for its oldest, or no start for new messages."
            raise Refused("bad_frame", f"`after` is past the end of the stream {self.name!r}, {self.end - 1}. {mend}")
        if start.since is not None and (early := start.since - self._runtime.now()) > _CLOCK_LEEWAY:
            mend = "Check its offset and the clocks, or give no start for new messages."
            raise Refused("bad_frame", f"`since` is {early:.0f} s ahead, past the end of the stream. {mend}")

    def has_dropped(self, start: Start) -> bool:
        """Whether a start lies before something that is gone."""
        if start.since is not None:
            return bool(self.log.gone_at) and start.since <= self.log.gone_at
        return 0 < (start.after or 0) < self.log.gone

    async def first_id(self, keys: Keys, may_use: Callable[[str], bool], start: Start, end: int) -> int:
        """The id to read from, among those below `end`."""
        if start.after is not None:
            return (start.after or self.log.gone) + 1
        if start.since is not None:
            return await self.worker.run(partial(first_since, self.log, self.pager, start.since, end))
        first, left = end, start.last or 0

        def count(_: Segment, ids: Sequence[int]) -> bool:
            nonlocal first, left
            first, left = ids[-left:][0], left - len(ids)
            return left > 0

        if left:
            await self.search_back(keys, may_use, end, count)
        return first

    async def search_back(self, keys: Keys, may_use: Callable[[str], bool], before: int, visit: Visit) -> None:
        search = Search(self.log, self.pager, self._index, keys, may_use, 0, min(before, self.end), backward=True)
        while await self.worker.run(partial(search.step, visit)):
            pass

    # Followers.

    def cursor(self, *, acks: bool) -> Cursor:
        return self.backlog.ready  # which nothing moves

    def detach(self, subscriber: Subscriber) -> None:
        self.subscribers.remove(subscriber)
        self._subscribers_changed()

    def follow(self, follower: Follower) -> None:
        self._followers.add(follower)
        if follower.searched >= self.end:
            follower.found([], END)

    def unfollow(self, follower: Follower) -> None:
        self._followers.remove(follower)
        self._behind.pop(follower, None)
        self._searches.pop(follower, None)

    def has_company(self, follower: Follower) -> bool:
        return self._followers.has_company(follower)

    def position_of(self, follower: Follower) -> int:
        return min(follower.next_id, self.end) - 1

    def take_for(self, follower: Follower, most: int) -> Delivery | Refused | None:
        """Its next messages, or the gap before them. After None, its reader is notified when there are more."""
        log = self.log
        if self.outlet.gated:
            return None
        if follower.next_id <= log.gone:
            follower.skip_to(log.gone + 1)
            return self.gap()
        while follower.unsent:
            if (found := log.first(*(span := follower.unsent.span_from(MAIN)))) is None:
                follower.skip_to(span[1])
                continue
            if (start := found if isinstance(found, int) else found[1]) in self._damaged:
                follower.skip_to(self._damaged.span_from(start)[1])
                return Refused("gap", f"Some messages of the stream {self.name!r} are damaged on disk, and left out.")
            if isinstance(found, int) or (segment := found[0]).batch is None:
                break
            if segment.read_ahead:
                self._want(segment.read_ahead)
                segment.read_ahead = 0
            ids = follower.take(start, segment.end, most)
            if ids := permitted(segment.batch, segment.first, ids, follower.reader.may_use):
                self.totals.delivered += len(ids)
                return self.delivery(segment, ids)
        if follower.next_id < END:
            self._behind[follower] = None
            self.worker.wake()
        return None

    def delivery(self, segment: Segment, ids: Sequence[int]) -> Delivery:
        assert segment.batch is not None
        if ids[-1] - ids[0] < len(ids):
            return Delivery(self.name, ids[0], segment.messages(ids[0], ids[-1] + 1))
        return Delivery(self.name, ids[0], segment.batch.reordered([id_ - segment.first for id_ in ids]), None, [*ids])

    def gap(self) -> Refused:
        cause = "they were past its limits, or it was purged or made anew"
        return Refused("gap", f"The stream {self.name!r} has dropped messages that were not read here: {cause}.")

    # After every change.

    def review(self) -> None:
        super().review()
        self._runtime.soon(ANSWER, self._tidy)  # once live listeners have been sent what is new

    def _tidy(self) -> None:
        log, settings, now, tick = self.log, self.settings, self._runtime.now(), self._runtime.tick()
        if self.deleted:
            return
        if len(log.changed) > _MOST_UNSAVED:
            self._alarm.set(tick + 0.02)
            return
        hold, memory = self.limits.hold(), None if self.durable else self._services.memory
        if retention.drop_oldest(log, settings, hold, now, memory):
            self.changed()
        if self._index.due:
            self.worker.wake()
        oldest = head[0].arrived if isinstance(head := log.first(MAIN, FRONT), tuple) else now
        if isinstance(head, tuple) and head[1] < hold and settings.retain:
            # A little late, so that one step drops many.
            self._alarm.set(tick + oldest + settings.retain - now + min(1, settings.retain / 16))
        if self._round_end < self.end and self.subscribers:
            self._begin_round(tick, now - oldest)

    def _begin_round(self, tick: float, span: float) -> None:
        """Several times in a message's life, so that a listener's last word from here is seldom among the dropped."""
        if tick >= self._round_at:
            period = max(_SHORTEST_ROUND, len(self.subscribers) / _LISTENERS_A_SECOND, min(span / 4, _LONGEST_ROUND))
            self._round_at = tick + period
            self.tell_positions()
        else:
            self._alarm.set(self._round_at)

    def tell_positions(self) -> None:
        self.round, self._round_end = self.round + 1, self.end
        self.subscribers.wake_all()

    def _arrived(self, segments: list[Segment]) -> None:
        if segments := [segment for segment in segments if segment.first < FRONT]:
            self.end = segments[-1].end
            self._followers.offer(segments)
            for segment in segments:
                self._index.count(segment)
        self.changed()

    def _subscribers_changed(self) -> None:
        self.limits.configure(amqp=False, unheard=False)
        self.changed()

    def _lost(self, segment: Segment | None, count: int) -> None:
        """A damaged segment stays until it is old, so that each reader who comes to it learns of the gap."""
        if segment is None:
            self._report_damage(None, count)
        elif segment.first >= FRONT:
            super()._lost(segment, count)
        elif segment.first not in self._damaged:
            self._damaged.add(segment.first, segment.end)
            self._report_damage(segment, segment.left)

    # For the worker.

    async def step(self) -> None:
        for follower in list(islice(self._behind, _FOLLOWERS_IN_STEP)):
            await (self._read_for(follower) if follower.unsent else self._search_for(follower))
            if follower in self._behind:
                del self._behind[follower]
                follower.reader.notify()
        if self._behind:
            self.worker.wake()
        if self._index.due:
            await self._index.tidy(self.end)
        await super().step()

    async def _read_for(self, follower: Follower) -> None:
        start, end = follower.unsent.span_from(MAIN)
        if end - start > _LONG_RUN or self.log.first(start, start + 1) is None:
            await self.pager.read_ahead(start)
        else:
            await self.pager.load_at([start for start, _ in follower.unsent])

    async def _search_for(self, follower: Follower) -> None:
        log, start, keys = self.log, follower.searched, follower.keys
        spans: list[Span] = []

        def note(_: Segment, ids: Sequence[int]) -> bool:
            spans.extend(spans_of([*ids]))
            return len(spans) < 2 * MOST_SPANS

        if start >= self.end or "#" in keys:
            follower.found([(start, self.end)] * (start < self.end), END)
            return
        search = self._searches.pop(follower, None)
        if search is None or search.low != start:
            search = Search(
                log, self.pager, self._index, keys, follower.reader.may_use, start, self.end, backward=False
            )
        await search.step(note)
        if search.low < search.high and follower in self._behind:
            self._searches[follower] = search
        if follower.searched <= log.gone:  # dropped meanwhile
            follower.unsent.add(log.gone, log.gone + 1)
        follower.unsent.add_all(self._damaged.within(follower.searched, search.low))
        follower.found(spans, END if search.low >= self.end else max(search.low, follower.searched))

    async def wind_up(self) -> None:
        while not await self._index.remove_all():
            await asyncio.sleep(1)
        await super().wind_up()
