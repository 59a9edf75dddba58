"""Python values to message bodies and back, for clients and prepare hooks."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from hanmq.protocol.batch import BYTES, JSON, TEXT, Batch

_encode = msgspec.json.Encoder(decimal_format="number").encode
_decode = msgspec.json.Decoder().decode


def encode_json(value: object) -> bytes:
    source = _encode(value)
    # msgspec writes NaN and the infinities as null, which would change the value in silence.
    if b"null" in source:
        _refuse_non_finite(value)
    return source


def _refuse_non_finite(value: object) -> None:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    if items is not None:
        for item in items:
            if item is not None and type(item) is not str and type(item) is not int:
                _refuse_non_finite(item)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON cannot hold the number {value}.")


def decode_json(source: bytes) -> Any:
    try:
        return _decode(source)
    except msgspec.ValidationError:
        # Valid JSON may hold numbers too large for a float or an int.
        return json.loads(source, parse_float=_any_float, parse_int=_any_integer)


def _any_float(text: str) -> float | Decimal:
    with suppress(ArithmeticError):
        if math.isinf(float(text)):
            return Decimal(text)
    return float(text)


def _any_integer(text: str) -> int | Decimal:
    with suppress(ValueError):
        return int(text)
    return Decimal(text)


def encode_content(content: object) -> tuple[bytes, int]:
    """The body and the kind for a str, bytes, or any JSON value."""
    if isinstance(content, str):
        return content.encode(), TEXT
    if isinstance(content, (bytes, bytearray, memoryview)):
        return bytes(content), BYTES
    return encode_json(content), JSON


DECODERS: dict[int, Callable[[bytes], Any]] = {BYTES: bytes, TEXT: bytes.decode, JSON: decode_json}


def decode_contents(batch: Batch) -> list[Any]:
    kind = batch.kinds[0]
    if batch.kinds.count(kind) < len(batch):
        return [DECODERS[kind](body) for kind, body in zip(batch.kinds, batch.bodies)]
    return batch.bodies if kind == BYTES else list(map(DECODERS[kind], batch.bodies))
