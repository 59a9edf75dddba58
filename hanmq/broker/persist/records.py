"""The bytes that the broker gives the store: MessagePack, followed by a CRC-32.

The checksum starts from the key or the payload's number, so bytes that turn up in the wrong place
count as damaged. Before you change any structure here, or `Batch`, `Extras`, `Origin`, `Tally` or
`Binding`, follow "Changing the format" in docs/storage.md, which also lists the keys.
"""

from math import ceil
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Raw, Struct

from hanmq.core.log.segment import Origin, Tally
from hanmq.protocol.batch import Batch, Span
from hanmq.protocol.bindings import Binding, Kind
from hanmq.protocol.reading import Keys, Start
from hanmq.protocol.terms import ExchangeTerms, Terms

BINDING, COUNTS, DEFINITION, KEYS, ROOT, SEGMENT, TIMER = b"b", b"c", b"d", b"k", b"r", b"s", b"t"
IDS, PRODUCER, RECENT_PRODUCERS = b"j", b"p", b"q"
INCOMPLETE = b"incomplete"
"""This row exists while `hanmq migrate` fills the store."""


class Root(Struct, array_like=True, gc=False):
    """Written in every commit, and as its mark."""

    commits: int = 0
    messages: int = 0
    """How many have ever been stored."""
    last_number: int = 0
    """Records, definitions, bindings and listeners all take theirs from here."""
    id_ceiling: int = 1
    definitions: int = 0
    """How many rows hold a definition or a binding."""


class Source(Struct, omit_defaults=True):
    """What a queue takes from a stream."""

    stream: str
    keys: Keys
    start: Start
    made_at: int
    """The stream's next id when the queue was made, which `last` counts back from."""
    exchanges: list[str] | None = None
    """The named ones that its maker could use; None for an admin."""


class QueueDefinition(Struct, tag="queue", omit_defaults=True):
    name: str
    settings: dict[str, Any]
    """Only those that were given, so that the rest follow the defaults."""
    owner: str | None = None
    """The user who made it; None if an admin or the file defined it, and empty if it is not known."""
    configured: bool = False
    templated: bool = False
    table: bytes = b""
    """A digest of the file's table that was last applied."""
    deleted: bool = False
    """Its messages are being removed."""
    source: Source | None = None
    terms: Terms | None = None


class ExchangeDefinition(Struct, tag="exchange", omit_defaults=True):
    name: str
    kind: Kind
    terms: ExchangeTerms | None = None


class Onward(Struct, tag="onward", frozen=True):
    """A binding that leads to another exchange."""

    destination: str
    binding: Binding


class Bound(Struct, array_like=True, gc=False):
    queue: int
    binding: Binding
    by_admin: bool


class Counts(Struct, array_like=True, gc=False):
    next_serial: int = 0
    lanes: list[Tally] = []
    next_id: int = 0
    gone: int = 0
    gone_at: float = 0
    taken: int = 0
    """The id, in its source, of the last message that it took."""
    last_retry: float = 0
    has_ids: bool = False


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """All about a segment but its messages."""

    length: int
    left: list[Span]
    """Counted from its first position."""
    size: int
    weight: int
    arrived: float
    origin: Origin | None = None
    id_range: tuple[int, int] | None = None
    due: float = 0
    expiry: float | None = None
    timer: float | None = None
    failures: list[int] | None = None
    grouped: bool = False
    pauses: dict[int, float] | None = None


class Chunk(Struct, array_like=True, gc=False):
    """The `dedup_id`s of messages that entered a queue together."""

    arrived: float
    entries: bytes
    """As `IdTable` has them, in the order of the messages' ids."""
    dues: dict[int, float]
    """By id, for the delayed ones."""


class Payload(Struct, array_like=True, gc=False):
    origin: Raw
    """Read only if the entry is damaged. A payload from format 1 has an array here."""
    batch: Batch


class Damaged(Exception):
    pass


def key_of(kind: bytes, number: int) -> bytes:
    return kind + number.to_bytes(6)


def segment_key(queue: int, last: int, record: int) -> bytes:
    """By its last position, so that a scan from any of them finds it. The key has a checksum of its own."""
    key = b"s%b" % ((queue << 128 | last) << 48 | record).to_bytes(28)
    return key + crc32(key).to_bytes(4)


def segment_bound(queue: int, position: int) -> bytes:
    return SEGMENT + (queue << 128 | position).to_bytes(22)


def read_segment_key(key: bytes) -> tuple[int, int]:
    """The last position and the record."""
    if len(key) != 33 or crc32(key[:29]).to_bytes(4) != key[29:]:
        raise Damaged
    return int.from_bytes(key[7:23]), int.from_bytes(key[23:29])


def timer_key(queue: int, when: float, position: int) -> bytes:
    return TIMER + ((queue << 48 | ceil(when * 1000 - 0.5)) << 128 | position).to_bytes(28)


def read_timer_key(key: bytes) -> tuple[float, int]:
    return int.from_bytes(key[7:13]) / 1000, int.from_bytes(key[13:29])


def keys_key(queue: int, bucket: int, end: int) -> bytes:
    return KEYS + ((queue << 16 | bucket) << 64 | end).to_bytes(16)


def ids_key(queue: int, last: int) -> bytes:
    return IDS + (queue << 64 | last).to_bytes(14)


encode = msgspec.msgpack.Encoder().encode


def seal(key: bytes, value: object) -> bytes:
    data = encode(value)
    return data + crc32(data, crc32(key)).to_bytes(4)


def seal_payload(record: int, origin: Origin | None, batch: Batch) -> bytes:
    return seal(b"%d" % record, (origin, batch))


class Unsealer[Value]:
    def __init__(self, kind: Any) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode

    def __call__(self, key: bytes, sealed: bytes | None) -> Value:
        view = memoryview(sealed or b"")
        if len(view) <= 4 or crc32(view[:-4], crc32(key)).to_bytes(4) != view[-4:]:
            raise Damaged
        value: Value = self._decode(view[:-4])
        return value


unseal_root: Unsealer[Root] = Unsealer(Root)
Definition = QueueDefinition | ExchangeDefinition | Onward
unseal_definition: Unsealer[Definition] = Unsealer(Definition)
unseal_binding: Unsealer[Bound] = Unsealer(Bound)
unseal_counts: Unsealer[Counts] = Unsealer(Counts)
unseal_entry: Unsealer[Entry] = Unsealer(Entry)
unseal_payload: Unsealer[Payload] = Unsealer(Payload)
unseal_block: Unsealer[tuple[int, bytes]] = Unsealer(tuple[int, bytes])
unseal_bucket: Unsealer[dict[int, Raw]] = Unsealer(dict[int, Raw])
unseal_chunk: Unsealer[Chunk] = Unsealer(Chunk)
unseal_producers: Unsealer[dict[bytes, list[int]]] = Unsealer(dict[bytes, list[int]])
