"""A log in memory, and its backlog, for tests of the rules alone."""

from math import inf

from hanmq.core.delivery.backlog import Backlog
from hanmq.core.log.log import Log
from hanmq.core.log.memory import Memory
from hanmq.core.log.segment import Arrival
from hanmq.core.log.tail import Tail
from hanmq.core.settings import QueueSettings
from hanmq.protocol.batch import Batch, Extras

NOW = 1_000_000.0


def arrival(count, *, size=1, ttls=None, delays=None):
    extras = Extras(ttls, delays) if ttls or delays else None
    batch = Batch(["k"] * count, [b"x" * size] * count, bytes(count), extras=extras)
    return Arrival(batch, *batch.measure())


def make_log(limit=2**30):
    return Log(Memory(limit), Tail(1), {}, lambda: None)


def make_backlog(count, **settings):
    backlog = Backlog(make_log(), QueueSettings(**{"require_ack": True, **settings}))
    append(backlog.log, arrival(count))
    return backlog


def append(log, one, now=NOW):
    segments = log.tail.cut([one], None, now)
    for segment in segments:
        log.add(segment)
    return segments


def take(backlog, cursor=None, most=inf, now=NOW):
    """Hand out what there is, and return the ids."""
    ids, cursor = [], cursor or backlog.ready
    while len(ids) < most and (piece := backlog.head(cursor, min(most - len(ids), 10**6), now)):
        ids += piece[0].ids(*piece[1:])
        backlog.hand_out(cursor, *piece)
    return ids
