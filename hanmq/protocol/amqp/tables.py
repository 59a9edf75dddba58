"""Field tables. An entry can be changed while the others keep their bytes."""

import struct
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any

from hanmq.protocol.amqp.errors import Fault, Reply, unmet

_NUMBERS = {ord(tag): struct.Struct(f"!{form}") for tag, form in zip("tbBsuIilLfdTU", "?bBhHiIqqfdQh")}
_DECIMAL = struct.Struct("!Bi")
_TEXT, _BYTES, _ARRAY, _TABLE, _VOID, _DECIMAL_TAG = b"SxAFVD"
_SIZED = (_TEXT, _BYTES, _ARRAY, _TABLE)

Entries = dict[bytes, bytes]
"""Each value as it is written, with its type."""


class Timestamp(int):
    pass


def short(text: str) -> bytes:
    """A short string. What does not fit is cut off, at a whole character."""
    if len(data := text.encode(errors="replace")) > 255:
        data = data[:255].decode(errors="ignore").encode()
    return bytes((len(data),)) + data


def sized(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def split_table(table: bytes) -> Entries:
    return {name: table[start:end] for name, start, end in _entries(table, 0, len(table))}


def join_table(entries: Mapping[bytes, bytes]) -> bytes:
    return b"".join([b"%c%b%b" % (len(name), name, value) for name, value in entries.items()])


def read_table(table: bytes, depth: int) -> dict[str, Any]:
    """Text that is not UTF-8 comes as bytes. `depth` is how deeply it may be nested."""
    return _table(table, 0, len(table), depth)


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
    _check_depth(depth)
    table = {}
    for name, start, stop in _entries(data, at, end):
        table[name.decode(errors="replace")] = _value(data, start, stop, depth - 1)
    return table


def _entries(data: bytes, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    while at < end:
        start = at + 1 + data[at]
        name, at = data[at + 1 : start], _end_of_value(data, start, end)
        yield name, start, at


def _end_of_value(data: bytes, at: int, end: int) -> int:
    tag = data[at] if at < end else _VOID
    if tag in _SIZED:
        at += 5 + int.from_bytes(data[at + 1 : at + 5])
    elif tag in _NUMBERS:
        at += 1 + _NUMBERS[tag].size
    elif tag in (_VOID, _DECIMAL_TAG):
        at += 1 if tag == _VOID else 1 + _DECIMAL.size
    else:
        raise Fault(Reply.SYNTAX_ERROR, f"A table has a value of the unknown type {chr(tag)!a}.")
    if at > end:
        raise Fault(Reply.SYNTAX_ERROR, "A table ends in the middle of an entry.")
    return at


def _value(data: bytes, at: int, end: int, depth: int) -> object:
    if (tag := data[at]) == _TEXT:
        try:
            return data[at + 5 : end].decode()
        except UnicodeDecodeError:
            return data[at + 5 : end]
    if tag in _NUMBERS:
        [number] = _NUMBERS[tag].unpack_from(data, at + 1)
        return Timestamp(number) if tag == ord("T") else number
    if tag == _TABLE:
        return _table(data, at + 5, end, depth)
    if tag == _ARRAY:
        _check_depth(depth)
        items, at = [], at + 5
        while at < end:
            start, at = at, _end_of_value(data, at, end)
            items.append(_value(data, start, at, depth - 1))
        return items
    if tag == _DECIMAL_TAG:
        places, digits = _DECIMAL.unpack_from(data, at + 1)
        return Decimal(digits).scaleb(-places)
    return data[at + 5 : end] if tag == _BYTES else None


def _check_depth(depth: int) -> None:
    if depth <= 0:
        raise unmet("A table is nested deeper than the limit (max_nesting).")
