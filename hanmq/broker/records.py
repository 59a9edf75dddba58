"""The bytes that the broker gives the store: MessagePack, followed by a CRC-32.

The checksum starts from the record's number or the definition's name, so bytes that turn up in the
wrong place count as damaged. Before you change any structure here, or `Batch`, `Origin` or
`Binding`, follow "Changing the format" in docs/storage.md.
"""

import zlib
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from hanmq.core.exchanges import Kind
from hanmq.core.segment import Origin, Segment
from hanmq.protocol.batch import Batch, Span, count_of
from hanmq.protocol.bindings import Binding

Value = TypeVar("Value")

QUEUE, EXCHANGE, ID_CEILING = "queue/", "exchange/", "id-ceiling"
"""The names of definitions. The first two are followed by the queue's or exchange's own."""
INCOMPLETE = "incomplete"
"""A definition with this name exists while `hanmq migrate` fills the store."""


class QueueDefinition(Struct, tag="queue"):
    settings: dict[str, Any]
    """Only those that were given, so that the rest follow the defaults."""
    bindings: dict[Binding, bool]
    """True for a binding that an admin gave."""
    configured: bool = False
    templated: bool = False
    table: bytes = b""
    """A digest of the file's table that was last applied."""
    owner: str | None = ""
    """The user who made it; None if an admin or the file defined it, and empty if it is not known."""


class ExchangeDefinition(Struct, tag="exchange"):
    kind: Kind


class IdCeiling(Struct, tag="id-ceiling"):
    above_every_id: int


Definition = QueueDefinition | ExchangeDefinition | IdCeiling


class Entry(Struct, array_like=True, gc=False):
    """All about a segment but its messages."""

    queue: str
    first: int
    end: int
    left: list[Span]
    size: int
    weight: int
    arrived: float
    due: float
    expiry: float | None
    origin: Origin | None
    retries: dict[int, tuple[int, float]] | None
    damaged: bool

    @classmethod
    def of(cls, queue: str, s: Segment, left: list[Span]) -> "Entry":
        return cls(
            queue, s.first, s.end, left, s.size, s.weight, s.arrived, s.due, s.expiry, s.origin, s.retries, s.damaged
        )

    def segment(self, record: int) -> Segment:
        return Segment(
            self.first, self.end, count_of(self.left), self.size, self.weight, self.arrived, self.due, self.expiry,
            self.origin, self.retries, record=record,
        )  # fmt: skip


class Payload(Struct, array_like=True, gc=False):
    entry: Entry
    """As it was first written, to stand in for a damaged one."""
    batch: Batch


class Damaged(Exception):
    pass


_encoder = msgspec.msgpack.Encoder()


def _checksum(place: int | str, data: bytes | bytearray | memoryview) -> bytes:
    return zlib.crc32(data, zlib.crc32(str(place).encode())).to_bytes(4)


def seal(place: int | str, value: Definition | Entry | Payload) -> bytes:
    data = _encoder.encode(value)
    return data + _checksum(place, data)


class Unsealer(Generic[Value]):
    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode

    def __call__(self, place: int | str, sealed: bytes | None) -> Value:
        view = memoryview(sealed or b"")
        if len(view) <= 4 or _checksum(place, view[:-4]) != view[-4:]:
            raise Damaged
        value: Value = self._decode(view[:-4])
        return value


unseal_definition: Unsealer[Definition] = Unsealer(Definition)
unseal_entry: Unsealer[Entry] = Unsealer(Entry)
unseal_payload: Unsealer[Payload] = Unsealer(Payload)
