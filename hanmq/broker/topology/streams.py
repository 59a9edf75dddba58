"""What a stream, and a queue that has one as its source, may be given."""

from collections.abc import Mapping
from typing import Any

from hanmq.broker.persist.records import QueueDefinition, Source
from hanmq.broker.queues.queue import Queue
from hanmq.broker.streams.stream import Stream
from hanmq.core.access import Grant
from hanmq.protocol.errors import Refused
from hanmq.protocol.reading import EVERY_KEY, Keys, Start

STREAM_SETTINGS = {"ttl": None, "require_ack": False, "overflow": "drop_oldest", "rate_limit": None}
"""What every stream has, whatever a template says."""

_ANEW = "Delete it first, or use another name."


def check_stream_settings(name: str, queue: Queue | None, settings: Mapping[str, Any]) -> None:
    """`settings` are to replace some of the queue's, or to make it."""
    is_stream = isinstance(queue, Stream) if queue else bool(settings.get("retain"))
    if is_stream != bool(settings.get("retain", is_stream)):
        fact = "is a stream, and must keep a `retain`" if is_stream else "is no stream, and cannot be given `retain`"
        raise Refused("conflict", f"The queue {name!r} {fact}. {_ANEW}")
    if not is_stream:
        return
    for key, value in (STREAM_SETTINGS | {"prepare": None, "source": None}).items():
        if settings.get(key, value) != value:
            mend = "Give that to a queue that has the stream as its `source`." * (key != "source")
            raise Refused(
                "conflict", f"{name!r} is a stream, as it has `retain`, so it takes no `{key}`. {mend}".strip()
            )
    if queue and settings.get("durable", queue.settings.durable) != queue.settings.durable:
        raise Refused("conflict", f"`durable` cannot be changed for the stream {name!r}. {_ANEW}")


def as_stream(queue: Queue | None, name: str, field: str) -> Stream:
    if queue is None:
        raise Refused("not_found", f"There is no stream {name!r}. Declare it, with `retain`.")
    if not isinstance(queue, Stream):
        raise Refused(
            "conflict", f"{field} needs a stream, and the queue {name!r} is none: it was made without `retain`."
        )
    return queue


def check_unfed(queue: Queue, action: str) -> None:
    if isinstance(queue, Stream) and queue.limits.takers:
        names = ", ".join(sorted(repr(taker.name) for taker in queue.limits.takers)[:5])
        raise Refused("conflict", f"The stream {queue.name!r} cannot be {action} while it is the source of {names}.")


def new_source(stream: Stream, keys: Keys | None, start: Start | None, grant: Grant) -> Source:
    start = start or Start(after=stream.end - 1)
    stream.check_start(start)
    if stream.has_dropped(start):
        mend = "Use `after` 0 for all that it still has."
        raise Refused("conflict", f"The stream {stream.name!r} has dropped messages from that start on. {mend}")
    return Source(stream.name, keys or EVERY_KEY, start, stream.end, None if grant.admin else sorted(grant.exchanges))


def check_same_source(definition: QueueDefinition, stream: str | None, keys: Keys | None) -> None:
    """A start is not compared: it applied when the queue was made."""
    name, source = definition.name, definition.source
    if stream != (source and source.stream):
        had = f"takes from the stream {source.stream!r}" if source else "was made with no `source`"
        raise Refused("conflict", f"The queue {name!r} {had}, and that cannot change. {_ANEW}")
    if source and keys not in (None, source.keys):
        raise Refused("conflict", f"The queue {name!r} was made with the `keys` {[*source.keys]}. {_ANEW}")


def no_bindings(name: str) -> Refused:
    return Refused(
        "conflict", f"The queue {name!r} takes its messages from a `source`, by `keys`, and has no bindings."
    )
