"""`history`: the newest of a stream's messages before an id."""

from collections.abc import Callable, Sequence

from hanmq.broker.streams.stream import Stream
from hanmq.core.log.segment import Segment
from hanmq.protocol.json_replies import envelopes
from hanmq.protocol.messages import Delivery
from hanmq.protocol.reading import Keys


async def history(
    stream: Stream, keys: Keys, may_use: Callable[[str], bool], before: int, limit: int, room: int
) -> list[object]:
    """Oldest first. It stops early once they weigh `room`."""
    found: list[Delivery] = []

    def keep(segment: Segment, ids: Sequence[int]) -> bool:
        nonlocal limit, room
        if segment.batch:
            found.append(delivery := stream.delivery(segment, ids[-limit:]))
            limit, room = limit - len(ids), room - delivery.batch.measure()[1]
        return limit > 0 and room > 0

    await stream.search_back(keys, may_use, before, keep)
    return [envelope for delivery in reversed(found) for envelope in envelopes(delivery)]
