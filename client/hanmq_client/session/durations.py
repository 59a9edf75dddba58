"""Durations as callers give them, checked in the caller's own call."""

from datetime import timedelta
from decimal import Decimal
from math import inf, isnan
from numbers import Real
from typing import Any, SupportsFloat

from hanmq.protocol.messages import LONGEST_WAIT

Duration = SupportsFloat | timedelta
"""Seconds as any kind of number, or a `timedelta`."""


def seconds(name: str, value: Any) -> float:
    if type(value) is int or type(value) is float:
        return value
    if type(value).__name__ == "timedelta64":  # numpy's, which passes for a number in its own unit
        value = value.astype("m8[us]").item()
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, Real | Decimal):
        return float(value)
    raise TypeError(f"`{name}` is a number of seconds or a timedelta, not {type(value).__name__}.")


def wait_in_broker(name: str, value: Duration) -> float:
    """A TTL or a delay."""
    if not 0 <= (length := seconds(name, value)) <= LONGEST_WAIT:
        raise ValueError(f"`{name}` is seconds from 0 to {LONGEST_WAIT}, not {value}.")
    return length


def patience(timeout: Duration | None) -> float:
    """A timeout. None is for ever, and one that is below zero has run out."""
    if isnan(length := inf if timeout is None else seconds("timeout", timeout)):
        raise ValueError("`timeout` is a number of seconds, not NaN.")
    return length


def plain_number(value: object) -> object:
    """A command's argument. A duration or a `Decimal` would otherwise be written as text."""
    if type(value) in (int, float, bool) or not isinstance(value, timedelta | Real | Decimal):
        return value
    number = float(seconds("a number", value))
    return int(number) if number.is_integer() else number
