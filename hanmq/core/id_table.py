"""A table from `dedup_id`s to message ids, at 18 bytes each, where a dict would take 200.

An entry is a digest and then the message's id. A bucket is a run of entries, which `find` searches at the speed
of C. The table grows by splitting one bucket at a time, so it never stops to be rebuilt.
"""

from collections.abc import Iterator
from hashlib import blake2b

DIGEST, ENTRY = 11, 18
_BUCKET_ENTRIES = 96


def digest_of(dedup_id: str) -> bytes:
    return blake2b(dedup_id.encode(), digest_size=DIGEST).digest()


def entry_of(dedup_id: str, message_id: int) -> bytes:
    return digest_of(dedup_id) + message_id.to_bytes(ENTRY - DIGEST)


def id_in(entry: bytes) -> int:
    return int.from_bytes(entry[DIGEST:])


def entries_in(packed: bytes) -> Iterator[bytes]:
    return (packed[at : at + ENTRY] for at in range(0, len(packed), ENTRY))


class IdTable:
    # A bucket is replaced and not extended, as a `bytearray` keeps an eighth to spare.
    __slots__ = ("_buckets", "_mask", "count")

    def __init__(self) -> None:
        self._buckets, self._mask, self.count = [b""], 0, 0

    def ids_of(self, digest: bytes) -> list[int]:
        bucket, ids = self._buckets[self._index(digest)], []
        at = bucket.find(digest)
        while at >= 0:
            ids.append(id_in(bucket[at : at + ENTRY]))
            at = bucket.find(digest, at + ENTRY)
        return ids

    def add(self, entry: bytes) -> None:
        self._buckets[self._index(entry)] += entry
        self.count += 1
        if self.count > _BUCKET_ENTRIES * len(self._buckets):
            self._split()

    def remove(self, entry: bytes) -> None:
        bucket = self._buckets[index := self._index(entry)]
        self._buckets[index] = bucket.replace(entry, b"")
        self.count -= (len(bucket) - len(self._buckets[index])) // ENTRY

    def _index(self, digest: bytes) -> int:
        index = int.from_bytes(digest[:4]) & self._mask
        return index if index < len(self._buckets) else index & self._mask >> 1

    def _split(self) -> None:
        if (new := len(self._buckets)) > self._mask:
            self._mask = 2 * self._mask + 1
        old = new & self._mask >> 1
        byte, bit = 3 - (new.bit_length() - 1) // 8, 1 << (new.bit_length() - 1) % 8
        entries = list(entries_in(self._buckets[old]))
        self._buckets[old] = b"".join([entry for entry in entries if not entry[byte] & bit])
        self._buckets.append(b"".join([entry for entry in entries if entry[byte] & bit]))
