"""The errors that users see. Every refusal has a stable code and a sentence naming the cause."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any, Literal

Code = Literal[
    "bad_frame",
    "too_large",
    "not_found",
    "conflict",
    "queue_full",
    "storage_full",
    "unroutable",
    "unauthorized",
    "forbidden",
    "slow_consumer",
    "queue_deleted",
    "limit_reached",
    "gap",
    "failed",
    "timeout",
]


def quotable(text: str) -> str:
    """Text that is safe to store and send, though it may quote megabytes, or half a surrogate pair."""
    # A traceback ends with its cause.
    return (text if len(text) <= 1000 else f"{text[:499]}…{text[-500:]}").encode(errors="replace").decode()


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a sentence that offers the nearest known word; empty if none is near."""
    guess = difflib.get_close_matches(word[:40], list(known), n=1)
    return f"; did you mean `{guess[0]}`?" if guess else ""


def describe(error: BaseException) -> str:
    try:
        return quotable(f"{type(error).__name__}: {error}")
    except BaseException:  # its own `__str__` is broken
        return type(error).__name__


class HanMQError(Exception):
    """The root of every error that HanMQ raises."""

    messages: Sequence[Any] = ()
    """From `flush` and `close`: the messages that it is about, each a content and key with `options`."""


class Refused(HanMQError):
    """The broker said no, so the request had no effect."""

    def __init__(self, code: Code, reason: str) -> None:
        self.code = code
        self.reason = quotable(reason)
        super().__init__(code, self.reason)

    def __str__(self) -> str:
        return f"{self.code}: {self.reason}"


class Locked(Refused):
    """The queue is another connection's."""


class InUse(Refused):
    """A consumer has the queue to itself, or asks for that."""


class NeverFits(Refused):
    """The message is larger than a queue may be, so waiting would not help."""


class TurnedAway(Refused):
    """A full queue has rejected the message, as it was declared to over AMQP. Other queues may have it."""


class Unconfirmed(HanMQError):
    """No answer came in time, so the request may or may not have taken effect."""
