"""A binding, and the forms in which users write one."""

from typing import Any, Literal, NamedTuple

import msgspec

from hanmq.protocol.errors import Refused

DEFAULT_EXCHANGE = ""
BY_NAME = "amq.default"
"""The exchange that takes a key as a queue's name."""

Kind = Literal["topic", "direct", "fanout", "headers"]


class Binding(NamedTuple):
    exchange: str = DEFAULT_EXCHANGE
    key: str = ""
    headers: tuple[tuple[str, str], ...] = ()
    """Names with their values as `comparable` writes them, sorted."""
    match: Literal["all", "any"] = "all"

    def __str__(self) -> str:
        return f"the binding {self.key!r}" if self.exchange == DEFAULT_EXCHANGE else f"the exchange {self.exchange!r}"

    def written(self) -> str | dict[str, Any]:
        """The form that `parse_bindings` reads."""
        if self.exchange == DEFAULT_EXCHANGE:
            return self.key
        if not self.headers and self.match == "all":
            return {"exchange": self.exchange, "key": self.key}
        headers = {name: msgspec.Raw(value) for name, value in self.headers}
        key = {"key": self.key} if self.key else {}  # only AMQP gives both
        return {"exchange": self.exchange, **key, "headers": headers, "match": self.match}


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    exchange: str = DEFAULT_EXCHANGE
    key: str = ""
    headers: dict[str, Any] = {}
    match: Literal["all", "any"] = "all"


def comparable(value: object) -> str:
    """A header's value as text that is the same for equal values: 1 and 1.0, but not true or "1"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return msgspec.json.encode(value, order="sorted").decode()


def parse_bindings(written: object) -> list[Binding]:
    """Read a pattern, a table, or a list of them."""
    try:
        items = msgspec.convert(written if isinstance(written, list) else [written], list[str | _Table])
    except msgspec.ValidationError as error:
        raise Refused("bad_frame", f"`bindings` holds patterns or tables: {error}.") from None
    return [
        Binding(key=item)
        if isinstance(item, str)
        else Binding(
            item.exchange,
            item.key,
            tuple(sorted((name, comparable(value)) for name, value in item.headers.items())),
            item.match,
        )
        for item in items
    ]
