"""What a stream lets go of: always its oldest, so that one id tells all that is gone.

Delayed messages have not yet entered it, and count toward no limit.
"""

from itertools import islice
from math import inf

from hanmq.core.log.log import Log
from hanmq.core.log.memory import Memory
from hanmq.core.log.segment import FRONT, MAIN
from hanmq.core.settings import QueueSettings

_STEP_PIECES = 1024
_MEASURED_PIECES = 256


def spare(log: Log, settings: QueueSettings) -> tuple[float, float]:
    """How many more messages, and bytes, fit within its limits."""
    count, size = log.count - log.delayed, log.size - log.delayed_size
    return (settings.max_messages or inf) - count, (settings.max_bytes or inf) - size


def drop_oldest(log: Log, settings: QueueSettings, hold: int, now: float, memory: Memory | None) -> int:
    """Take a bounded step, which stops at the id `hold` and at what is unread. Returns how many went.

    With `memory`, the stream is not stored, and also gives way before that is full.
    """
    before, too_old = log.count, now - (settings.retain or inf)
    crowded = memory and memory.room < memory.limit // 32
    for _ in range(_STEP_PIECES):
        if not isinstance(head := log.first(MAIN, hold), tuple):
            break
        segment, start, end = head
        if segment.arrived > too_old and not (memory and crowded and memory.room < memory.limit // 16):
            count, size = spare(log, settings)
            # A crash may leave some in the store that were gone already.
            excess = max(-count, log.gone + 1 - start, segment.count_holding(int(max(0, -size)), start, end))
            if not excess:
                break
            end = min(end, start + int(excess))
        log.note_gone([(start, end)])
        log.remove([(start, end)])
    return before - log.count


def droppable(log: Log, hold: int) -> tuple[int, int]:
    """At least how many messages, and bytes, lie before the id `hold`."""
    held = list(islice(log.pieces(hold, FRONT), _MEASURED_PIECES))
    if len(held) < _MEASURED_PIECES and not log.unread.overlaps(hold, FRONT):
        count, size, sign, pieces = log.count - log.delayed, log.size - log.delayed_size, -1, held
    else:
        count, size, sign, pieces = 0, 0, 1, list(islice(log.pieces(MAIN, hold), _MEASURED_PIECES))
    for segment, start, end in pieces:
        count, size = count + sign * (end - start), size + sign * segment.size_of(start, end)
    return count, size
