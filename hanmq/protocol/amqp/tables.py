"""Field tables. An entry can be changed while the others keep their bytes."""

import struct
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from hanmq.protocol.amqp.errors import Fault, Reply, unmet

DEEPEST = 128
"""Whatever `max_nesting` allows, as each level takes three of Python's frames."""

_LENGTH = struct.Struct("!I")
_FORMS = {ord(tag): struct.Struct(f"!{form}") for tag, form in zip("tbBsuIilLfdTU", "?bBhHiIqqfdQh")}
_FORMS |= dict.fromkeys(b"SxAF", _LENGTH) | {ord("D"): struct.Struct("!Bi")}
_TEXT, _BYTES, _TABLE, _VOID = b"SxFV"

Entries = dict[bytes, bytes]
"""Each value as it is written, with its type."""


class Timestamp(int):
    pass


_CONVERSIONS: dict[int, Callable[..., object]] = {
    ord("T"): Timestamp,
    ord("D"): lambda places, digits: Decimal(digits).scaleb(-places),
}


def short(text: str) -> bytes:
    """A short string. What does not fit is cut off, at a whole character."""
    if len(data := text.encode(errors="replace")) > 255:
        data = data[:255].decode(errors="ignore").encode()
    return bytes((len(data),)) + data


def sized(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def split_table(table: bytes) -> Entries:
    entries, at = {}, 0
    while at < len(table):
        start = at + 1 + table[at]
        name, (_, at) = table[at + 1 : start], _value(table, start, len(table), DEEPEST)
        entries[name] = table[start:at]
    return entries


def join_table(entries: Mapping[bytes, bytes]) -> bytes:
    return b"".join([b"%c%b%b" % (len(name), name, value) for name, value in entries.items()])


def read_table(table: bytes, depth: int = DEEPEST) -> dict[str, Any]:
    """Text that is not UTF-8 comes as bytes. `depth` is how deeply it may be nested."""
    return _table(table, 0, len(table), min(depth, DEEPEST))


def write_table(table: Mapping[str, object]) -> bytes:
    return b"".join([short(name) + write_value(value) for name, value in table.items()])


def write_value(value: object) -> bytes:
    match value:
        case str():
            return b"S" + sized(value.encode(errors="replace"))
        case bool():
            return b"t%c" % value
        case Timestamp():
            return b"T" + value.to_bytes(8)
        case int() if -(2**63) <= value < 2**63:
            return b"l" + value.to_bytes(8, signed=True)
        case float():
            return struct.pack("!cd", b"d", value)
        case bytes():
            return b"x" + sized(value)
        case list():
            return b"A" + sized(b"".join(map(write_value, value)))
        case dict():
            return b"F" + sized(write_table(value))
        case None:
            return b"V"
    return write_value(str(value))  # a number that AMQP cannot hold keeps its digits


def _table(data: bytes, at: int, end: int, depth: int) -> dict[str, Any]:
    table: dict[str, Any] = {}
    while at < end:
        start = at + 1 + data[at]
        name = data[at + 1 : start].decode("utf-8", "replace")
        table[name], at = _value(data, start, end, depth - 1)
    return table


def _value(data: bytes, at: int, end: int, depth: int) -> tuple[object, int]:
    """The value at a place, and where it ends."""
    if at >= end:
        raise _cut_short()
    if (tag := data[at]) == _VOID:
        return None, at + 1
    if (form := _FORMS.get(tag)) is None:
        raise Fault(Reply.SYNTAX_ERROR, f"A table has a value of the unknown type {chr(tag)!a}.")
    if (start := at + 1 + form.size) > end:
        raise _cut_short()
    numbers = form.unpack_from(data, at + 1)
    if form is not _LENGTH:
        return _CONVERSIONS[tag](*numbers) if tag in _CONVERSIONS else numbers[0], start
    if (stop := start + numbers[0]) > end:
        raise _cut_short()
    if tag == _TEXT:
        try:
            return data[start:stop].decode(), stop
        except UnicodeDecodeError:
            tag = _BYTES
    return data[start:stop] if tag == _BYTES else _nested(data, tag, start, stop, depth), stop


def _nested(data: bytes, tag: int, at: int, end: int, depth: int) -> object:
    if depth <= 0:
        raise unmet("A table is nested deeper than the limit (max_nesting).")
    if tag == _TABLE:
        return _table(data, at, end, depth)
    items = []
    while at < end:
        item, at = _value(data, at, end, depth - 1)
        items.append(item)
    return items


def _cut_short() -> Fault:
    return Fault(Reply.SYNTAX_ERROR, "A table ends in the middle of an entry.")
