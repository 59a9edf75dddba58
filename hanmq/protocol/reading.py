"""Which of a stream's messages a reader asks for, and the forms in which users write that."""

from contextlib import suppress
from datetime import datetime

from msgspec import Struct

from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import too_large

MOST_KEYS = 256
EVERY_KEY = ("#",)

Keys = tuple[str, ...]
"""Patterns, sorted, and with their alternatives split."""


class Start(Struct, frozen=True, omit_defaults=True):
    """One of these is set."""

    after: int | None = None
    since: float | None = None
    last: int | None = None


def parse_keys(written: object) -> Keys | None:
    if written is None:
        return None
    patterns = [written] if isinstance(written, str) else written
    if not (patterns and isinstance(patterns, list) and all(isinstance(pattern, str) for pattern in patterns)):
        raise Refused("bad_frame", '`keys` holds one or more patterns, as in ["room.42"]. Leave it out for all.')
    if (count := sum(1 + pattern.count("|") for pattern in patterns)) > MOST_KEYS:
        raise too_large("The number of patterns in `keys`", count, "a fixed limit", MOST_KEYS)
    return tuple(sorted(set("|".join(patterns).split("|"))))


def parse_start(after: object, since: object, last: object) -> Start | None:
    given = [f"`{name}`" for name, value in (("after", after), ("since", since), ("last", last)) if value is not None]
    if len(given) > 1:
        raise Refused("bad_frame", f"The start is given more than once, as {' and '.join(given)}. Keep one.")
    if since is not None:
        return Start(since=parse_time("since", since))
    if after is not None:
        return Start(after=_whole(after, "`after` is the id of a message, or 0 for the oldest one kept"))
    return None if last is None else Start(last=_whole(last, "`last` is a number of messages"))


def _whole(value: object, meaning: str) -> int:
    if type(value) is not int or not 0 <= value < 2**53:
        raise Refused("bad_frame", f"{meaning}: a whole number with no quotes, not {value!r:.60}.")
    return value


def parse_time(field: str, written: object) -> float:
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat(written) if isinstance(written, str) else written
        if isinstance(time, datetime) and time.tzinfo:
            return time.timestamp()
    form = "a time in ISO 8601 with its offset from UTC, such as 2027-01-02T10:00:00Z"
    raise Refused("bad_frame", f"`{field}` is {form}, not {str(written)[:60]!r}.")
