"""The tests that every store passes. To run them on yours, with pytest:

class TestMyStore(StoreConformance):
    @pytest.fixture
    def make_store(self, tmp_path):
        return lambda: MyStore(StoreOptions(str(tmp_path)))
"""

import random
from collections.abc import Callable
from contextlib import closing

import pytest

from hanmq.storage.base import Change, Store, StoreBusy

MakeStore = Callable[[], Store]
_LAST = b"\xff" * 65


def _reopened(make_store: MakeStore, *changes: Change) -> tuple[dict[bytes, bytes], dict[int, bytes]]:
    with closing(make_store()) as store:
        store.open()
        for change in changes:
            store.commit(change)
        store.maintain()
    with closing(make_store()) as store:
        store.open()
        return dict(store.scan(b"", _LAST, 10**6)), store.read([1, *(n for change in changes for n in change.payloads)])


class StoreConformance:
    """The fixture `make_store` gives a function that makes an unopened store, always on the same data."""

    def test_a_new_store_is_empty(self, make_store: MakeStore) -> None:
        assert _reopened(make_store, Change()) == ({}, {})

    def test_any_bytes_come_back_as_they_were(self, make_store: MakeStore) -> None:
        rows = {b"\0": b"", b"a'\"\\\0;": bytes(range(256)), b"\xff" * 64: bytes(10**6), b"A": b"2", b"a": b"3"}
        payloads = {1: b"", 2**62: random.Random(0).randbytes(20 * 2**20)}
        assert _reopened(make_store, Change(dict(rows), dict(payloads))) == (rows, payloads)

    def test_rows_and_payloads_are_replaced_and_removed(self, make_store: MakeStore) -> None:
        first = Change({b"kept": b"old", b"gone": b"x"}, {1: b"old", 2: b"two"})
        second = Change({b"kept": b"new", b"gone": None, b"never": None}, {1: b"new", 2: None, 3: None})
        assert _reopened(make_store, first, second) == ({b"kept": b"new"}, {1: b"new"})

    def test_a_scan_is_in_order_and_within_its_bounds(self, make_store: MakeStore) -> None:
        keys = [b"\0", b"B", b"a", b"a\0", b"a\x7f", b"a\x80", b"b", b"\xff"]
        with closing(make_store()) as store:
            store.open()
            store.commit(Change({key: key for key in reversed(keys)}))
            assert store.scan(b"a", b"b", 9) == list(zip(keys, keys))[2:6]
            assert store.scan(b"", _LAST, 2) == list(zip(keys, keys))[:2]
            assert store.scan(b"c", b"d", 9) == []

    def test_a_change_may_be_very_large(self, make_store: MakeStore) -> None:
        numbers = range(1, 70_001)
        made = Change({b"%d" % number: b"row" for number in numbers}, dict.fromkeys(numbers, b"payload"))
        removed = Change({b"%d" % number: None for number in numbers[1:]}, dict.fromkeys(numbers[1:]))
        assert _reopened(make_store, made, removed) == ({b"1": b"row"}, {1: b"payload"})

    def test_a_commit_can_be_read_at_once(self, make_store: MakeStore) -> None:
        with closing(make_store()) as store:
            store.open()
            store.commit(Change(payloads={5: b"payload"}))
            assert store.read([4, 5]) == {5: b"payload"}

    def test_the_last_mark_is_that_of_a_commit_or_empty(self, make_store: MakeStore) -> None:
        _reopened(make_store, Change({b"a": b""}, mark=b"the first"), Change({b"b": b""}, mark=b"second"))
        with closing(make_store()) as store:
            store.open()
            assert store.last_mark() in (b"", b"the first", b"second")

    def test_a_commit_that_fails_applies_nothing(self, make_store: MakeStore) -> None:
        with closing(make_store()) as store:
            if not store.durable:
                pytest.skip("nothing of it is opened again after a failure")
            store.open()
            with pytest.raises(Exception):  # noqa: B017
                store.commit(Change({b"key": b"x"}, {1: b"x", 2: [object()]}))  # type: ignore[dict-item]
        assert _reopened(make_store) == ({}, {})

    def test_a_second_broker_is_refused_until_the_first_closes(self, make_store: MakeStore) -> None:
        with closing(make_store()) as first:
            if not first.durable:
                pytest.skip("no other broker can reach it")
            first.open()
            with closing(make_store()) as second, pytest.raises(StoreBusy):
                second.open()
            first.commit(Change({b"key": b"x"}))
        assert _reopened(make_store)[0] == {b"key": b"x"}
