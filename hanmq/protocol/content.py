"""Python values to message bodies and back, for clients and prepare hooks.

A value is written so that nothing of it is lost, or it is refused.
"""

import json
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from numbers import Integral, Rational, Real
from typing import Any

import msgspec

from hanmq.protocol.batch import BYTES, JSON, TEXT, Batch


class _LargeNumber(Decimal):
    """One that came as a JSON number, and so is written as one again. Any other `Decimal` is written as a string."""


def _is_model(value: object) -> bool:
    """Whether it is pydantic's, told without the cost of importing that."""
    return hasattr(type(value), "__pydantic_serializer__") and hasattr(value, "model_dump_json")


def _plain(value: Any) -> object:
    """What to write for a type that msgspec does not know, such as numpy's numbers."""
    if isinstance(value, Decimal):
        return msgspec.Raw(str(value)) if type(value) is _LargeNumber else str(value)
    if isinstance(value, str):
        return str.__str__(value)
    if _is_model(value):
        return msgspec.Raw(value.model_dump_json(by_alias=True, round_trip=True))
    with suppress(TypeError):
        if isinstance(value, Integral):
            return operator.index(value)
    if isinstance(value, Real) and not isinstance(value, Rational) and (float(value) == value or math.isnan(value)):
        return float(value)
    name = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.").removeprefix("__main__.")
    raise TypeError(f"JSON cannot hold a value of the type {name}. Convert it first.")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def encode_json(value: object) -> bytes:
    source = _encode(value)
    # msgspec writes NaN and the infinities as null, which would change the value in silence.
    if b"null" in source:
        _refuse_non_finite(value)
    return source


def _refuse_non_finite(value: Any) -> None:
    kind = type(value)
    for item in value.values() if kind is dict else value if kind is list or kind is tuple else (value,):
        kind = type(item)
        if kind is float:
            if not math.isfinite(item):
                raise ValueError(f"JSON cannot hold the number {item}.")
        elif kind is dict or kind is list or kind is tuple:
            _refuse_non_finite(item)
        elif not (kind is str or kind is int or item is None or kind is bool):
            _refuse_non_finite(msgspec.to_builtins(item, enc_hook=_plain_or_nothing))


def _plain_or_nothing(value: Any) -> object:
    if _is_model(value):
        return msgspec.to_builtins(value.model_dump(), enc_hook=lambda _: None)
    return None if isinstance(value, msgspec.Raw | Decimal) else _plain(value)


def json_decoder(parse_float: Callable[[str], object] | None = None) -> Callable[[bytes], Any]:
    """`parse_float` is given the text of each number that has a fraction or an exponent, as in `json.loads`."""
    decode = msgspec.json.Decoder(float_hook=parse_float).decode

    def decode_json(source: bytes) -> Any:
        try:
            return decode(source)
        except msgspec.ValidationError:
            # Valid JSON may hold numbers too large for a float or an int.
            return json.loads(source, parse_float=parse_float or _any_float, parse_int=_any_integer)

    return decode_json


decode_json = json_decoder()


def _any_float(text: str) -> float | Decimal:
    with suppress(ArithmeticError):
        if math.isinf(float(text)):
            return _LargeNumber(text)
    return float(text)


def _any_integer(text: str) -> int | Decimal:
    with suppress(ValueError):
        return int(text)
    return _LargeNumber(text)


def encode_content(content: object) -> tuple[bytes, int]:
    """The body and the kind for a str, bytes, or any JSON value."""
    if isinstance(content, str):
        return content.encode(), TEXT
    if isinstance(content, (bytes, bytearray, memoryview)):
        return bytes(content), BYTES
    return encode_json(content), JSON


CONTENT_TYPES = {BYTES: "application/octet-stream", TEXT: "text/plain; charset=utf-8", JSON: "application/json"}


def kind_of(content_type: bytes) -> int:
    media = content_type.partition(b";")[0].strip().lower()
    if media == b"application/json" or media.endswith(b"+json"):
        return JSON
    return TEXT if media.startswith(b"text/") else BYTES


DECODERS: dict[int, Callable[[bytes], Any]] = {BYTES: bytes, TEXT: bytes.decode, JSON: decode_json}


def decode_contents(batch: Batch, decode: Callable[[bytes], Any] = decode_json) -> list[Any]:
    kind, decoders = batch.kinds[0], DECODERS if decode is decode_json else DECODERS | {JSON: decode}
    if batch.kinds.count(kind) < len(batch):
        return [decoders[kind](body) for kind, body in zip(batch.kinds, batch.bodies)]
    return batch.bodies if kind == BYTES else list(map(decoders[kind], batch.bodies))
