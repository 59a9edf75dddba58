"""What a caller gives with a message beside its content and key, checked in its own call."""

from datetime import datetime
from math import inf
from typing import Any, NamedTuple, TypedDict

from hanmq.protocol.content import encode_json
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import LONGEST_ID
from hanmq.protocol.reading import parse_time
from hanmq_client.session.durations import Duration, wait_in_broker

NO_JOB = (0.0, "", "")


class SendOptions(TypedDict, total=False):
    headers: dict[str, Any] | None
    date: Any
    exchange: str | None
    ttl: Duration | None
    delay: Duration | None
    at: datetime | str | None
    dedup_id: str | None
    group: str | None


class Extra(NamedTuple):
    """What a message has beside its content and key."""

    shared: tuple[str, Any]
    """What the messages of a frame have in common: the exchange, and who learns of a failure.
    That is their own `Failures`, or True for a waiter each, or False for the next `flush`."""
    date: bytes
    headers: bytes
    ttl: float
    delay: float
    job: tuple[float, str, str]
    """Its `at`, `dedup_id` and `group`."""
    waiter: Any


PLAIN = Extra(("", False), b"", b"", inf, 0, NO_JOB, None)


def extra_for(
    waiter: object,
    failures: object,
    /,
    *,
    headers: dict[str, Any] | None = None,
    date: Any = None,
    exchange: str | None = None,
    ttl: Duration | None = None,
    delay: Duration | None = None,
    at: datetime | str | None = None,
    dedup_id: str | None = None,
    group: str | None = None,
    **unknown: object,
) -> Extra:
    if unknown:
        raise TypeError(f"A send has no option {min(unknown)!r}. It has: {', '.join(SendOptions.__annotations__)}.")
    times = inf if ttl is None else wait_in_broker("ttl", ttl), 0 if delay is None else wait_in_broker("delay", delay)
    if exchange:
        str.encode(exchange)
    job = NO_JOB
    if at is not None or dedup_id is not None or group is not None:
        job = 0.0 if at is None else _time_of(at, delay), checked_id("dedup_id", dedup_id), checked_id("group", group)
    shared = (exchange or "", failures or waiter is not None)
    columns = b"" if date is None else encode_json(date), encode_json(headers) if headers else b""
    # This skips the constructor that NamedTuple writes in Python.
    return tuple.__new__(Extra, (shared, *columns, *times, job, waiter))


def checked_id(name: str, text: str | None) -> str:
    if text is None:
        return ""
    if not isinstance(text, str):
        raise TypeError(f"`{name}` is a str, not {type(text).__name__}. Convert it with `str`.")
    if not 0 < (size := len(text.encode())) <= LONGEST_ID:
        raise ValueError(f"`{name}` is text of 1 to {LONGEST_ID} bytes, not {size}.")
    return text


def _time_of(at: datetime | str, delay: object) -> float:
    if delay is not None:
        raise ValueError("Give either `at` or `delay`.")
    if not isinstance(at, datetime | str):
        raise TypeError(f"`at` is a datetime, not {type(at).__name__}. For a time from now, give `delay`.")
    if isinstance(at, datetime) and at.utcoffset() is None:
        raise ValueError("`at` needs a time zone, as in `datetime.now(UTC)` or `when.astimezone()`.")
    try:
        return parse_time("at", at)
    except Refused as error:
        raise ValueError(error.reason) from None
