"""What a message must be to enter the broker, in either encoding.

Each rule is checked for a whole batch at once. Only a batch that fails is taken apart.
"""

from array import array
from functools import lru_cache
from itertools import accumulate, compress
from typing import Protocol

import msgspec

from hanmq.protocol.batch import BYTES, JSON, TEXT, Batch
from hanmq.protocol.errors import Refused

LONGEST_DATE = LONGEST_ID = 255

_any_json = msgspec.json.Decoder(msgspec.Raw).decode
_json_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class Limits(Protocol):
    max_content: int
    max_name: int
    max_headers: int
    max_nesting: int
    max_batch: int
    max_arguments: int


def too_large(what: str, amount: int, setting: str, limit: int) -> Refused:
    return Refused("too_large", f"{what} is {amount}, over the limit of {limit} ({setting}).")


def too_deep(limits: Limits) -> Refused:
    return Refused("too_large", f"JSON is nested deeper than the limit of {limits.max_nesting} (max_nesting).")


def check_name(what: str, name: str, limits: Limits) -> None:
    if (size := len(name.encode())) > limits.max_name:
        raise too_large(f"The size of {what}", size, "max_name", limits.max_name)


def check_new_name(what: str, name: str, limits: Limits) -> None:
    if not name:
        raise Refused("bad_frame", f"{what.capitalize()} must not be empty.")
    check_name(what, name, limits)


def fault_in(batch: Batch, limits: Limits) -> Refused | None:
    """Why some message of a batch may not enter."""
    try:
        _check(batch, limits)
    except Refused as error:
        return _shared(error.code, error.reason)
    return None


# A frame may have the same fault 100,000 times, and an error that was raised holds its frames.
_shared = lru_cache(64)(Refused)


def find_invalid(batch: Batch, limits: Limits) -> dict[int, Refused]:
    """Why each message that may not enter is refused, by its position."""
    if (error := fault_in(batch, limits)) is None or len(batch) == 1:
        return {0: error} if error else {}
    middle = len(batch) // 2
    later = find_invalid(batch.slice(middle, len(batch)), limits)
    return find_invalid(batch.slice(0, middle), limits) | {middle + i: e for i, e in later.items()}


def _check(batch: Batch, limits: Limits) -> None:
    keys = set(batch.keys)
    # A character takes four bytes at the most, so short keys need not be encoded.
    if max(map(len, keys)) * 4 > limits.max_name:
        for key in keys:
            check_name("the routing key", key, limits)
    # The sum takes a third of the time.
    if sum(map(len, batch.bodies)) > limits.max_content and (size := max(map(len, batch.bodies))) > limits.max_content:
        raise too_large("The size of the content", size, "max_content", limits.max_content)
    if batch.kinds.count(BYTES) < len(batch.kinds):
        _check_content(batch, limits)
    if batch.headers:
        _check_headers([*filter(None, set(batch.headers))], limits)
    if batch.extras:
        _check_ids("`dedup_id`", batch.extras.dedup_ids)
        _check_ids("`group`", batch.extras.groups)
    if batch.dates:
        dates = [*filter(None, set(batch.dates))]
        if (size := max(map(len, dates), default=0)) > LONGEST_DATE:
            raise too_large("The size of the date", size, "a fixed limit", LONGEST_DATE)
        _check_json("date", dates, limits)


def _check_ids(field: str, texts: list[str] | None) -> None:
    if texts and max(map(len, texts)) * 4 > LONGEST_ID and (size := max(map(len, map(str.encode, texts)))) > LONGEST_ID:
        raise too_large(f"The size of {field}", size, "a fixed limit", LONGEST_ID)


def _check_content(batch: Batch, limits: Limits) -> None:
    if batch.kinds.translate(None, bytes([BYTES, TEXT, JSON])):
        raise Refused("bad_frame", "The kind of content must be 0 (bytes), 1 (text) or 2 (JSON).")
    if TEXT in batch.kinds:
        _check_utf8("content", [*compress(batch.bodies, map(TEXT.__eq__, batch.kinds))])
    if JSON in batch.kinds:
        _check_json("content", [*compress(batch.bodies, map(JSON.__eq__, batch.kinds))], limits)


def _check_headers(headers: list[bytes], limits: Limits) -> None:
    if (size := max(map(len, headers), default=0)) > limits.max_headers:
        raise too_large("The size of the headers", size, "max_headers", limits.max_headers)
    _check_json("headers", headers, limits)
    try:
        list(map(_json_object, headers))
    except msgspec.DecodeError:
        raise Refused("bad_frame", "`headers` must be a JSON object.") from None


def _check_utf8(field: str, texts: list[bytes]) -> None:
    try:
        b"\n".join(texts).decode()
    except UnicodeDecodeError:
        raise Refused(
            "bad_frame",
            f"`{field}` is not valid UTF-8. Save it as UTF-8, or send it as bytes (application/octet-stream).",
        ) from None


def _check_json(field: str, sources: list[bytes], limits: Limits) -> None:
    _check_utf8(field, sources)
    try:
        list(map(_any_json, sources))
    except msgspec.DecodeError as error:
        raise Refused("bad_frame", f"`{field}` is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep(limits) from None
    most = limits.max_nesting
    for source in sources:
        if len(source) > 2 * most and source.count(b"[") + source.count(b"{") > most and depth_of(source) > most:
            raise too_deep(limits)


def depth_of(source: bytes) -> int:
    structure = source.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_STEPS, _NOT_STRUCTURE)
    outside_strings = b"".join(structure.replace(b'""', b"").split(b'"')[::2])
    return max(accumulate(array("b", outside_strings)), default=0)
