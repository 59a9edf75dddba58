"""The errors that users see. Every refusal has a stable code and a sentence naming the cause."""

from collections.abc import Sequence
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
]

# Sentences quote what a client sent, which may be megabytes long.
_LONGEST_SENTENCE = 1000


class HanMQError(Exception):
    """The root of every error that HanMQ raises."""

    messages: Sequence[tuple[Any, str]] = ()
    """From `flush` and `close`: the content and key of the messages that it is about."""


class Refused(HanMQError):
    """The broker said no, so the request had no effect."""

    def __init__(self, code: Code, reason: str) -> None:
        self.code = code
        self.reason = reason[:_LONGEST_SENTENCE]
        super().__init__(code, self.reason)

    def __str__(self) -> str:
        return f"{self.code}: {self.reason}"


class Unconfirmed(HanMQError):
    """No answer came in time, so the request may or may not have taken effect."""
