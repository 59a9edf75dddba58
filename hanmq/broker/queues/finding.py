"""Finds messages by id, in whatever lane, without reading all that are delayed. For a queue's worker."""

import asyncio
from bisect import bisect_left
from collections.abc import Mapping

from hanmq.broker.persist.pager import Pager
from hanmq.core.delivery.backlog import Backlog
from hanmq.core.log.segment import FRONT, LATER, SOON, position_at
from hanmq.core.log.tail import GRAIN
from hanmq.core.ranges import Ranges

_MARGIN = 2 * GRAIN + 0.01
_SEGMENTS_IN_STEP = 1024


async def find(backlog: Backlog, pager: Pager, times: Mapping[int, tuple[float, float]], now: float) -> dict[int, int]:
    """The positions of those that are still there. `times` says when each arrived, and when it was first due."""
    log, found = backlog.log, dict[int, int]()
    for id_ in sorted(times) if log.count else ():
        while id_ in log.unread:
            await pager.read_entries(id_, 64)
        if id_ in log.present:
            found[id_] = id_
    rest, seen = sorted(times.keys() - found.keys()), 0
    for start, end in _places([times[id_] for id_ in rest], max(now, log.last_retry)) if rest and log.count else ():
        while (piece := log.first(start, end)) is not None:
            if isinstance(piece, int):
                await pager.read_entries(piece, 256)
                continue
            segment, start, seen = piece[0], piece[0].end, seen + 1
            low, high = segment.id_range or (0, 0)
            if bisect_left(rest, low) < bisect_left(rest, high):
                await pager.load([segment])
                for span in log.present.within(segment.first, segment.end) if segment.batch else ():
                    found |= {id_: at for at, id_ in enumerate(segment.ids(*span), span[0]) if id_ in times}
            if not seen % _SEGMENTS_IN_STEP:
                await asyncio.sleep(0)
    return {id_: position for id_, position in found.items() if position not in backlog.settled}


def _places(times: list[tuple[float, float]], horizon: float) -> Ranges:
    """Where they may be outside MAIN: due already, waiting for a retry before `horizon`, or as they were delayed."""
    places = Ranges(
        [(FRONT, position_at(SOON, horizon + _MARGIN, 0)), (LATER, position_at(LATER, horizon + _MARGIN, 0))]
    )
    for arrived, due in set(times):
        if due > horizon:
            places.add(position_at(SOON, due - _MARGIN, 0), position_at(SOON, due + _MARGIN, 0))
            # A bucket is at most a sixteenth of the wait wide, and is sorted one width before it begins.
            places.add(position_at(LATER, due - (due - arrived) / 8 - _MARGIN, 0), position_at(LATER, due + _MARGIN, 0))
    return places
