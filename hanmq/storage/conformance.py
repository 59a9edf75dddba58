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

from hanmq.storage.base import Change, Snapshot, Store, StoreBusy

MakeStore = Callable[[], Store]


def _reopened(make_store: MakeStore, *changes: Change) -> tuple[Snapshot, dict[int, bytes]]:
    with closing(make_store()) as store:
        store.open()
        for change in changes:
            store.commit(change)
        store.maintain()
    with closing(make_store()) as store:
        snapshot = store.open()
        return snapshot, store.read([*snapshot.entries, *(number for change in changes for number in change.removed)])


class StoreConformance:
    """The fixture `make_store` gives a function that makes an unopened store, always on the same data."""

    def test_a_new_store_is_empty(self, make_store: MakeStore) -> None:
        assert _reopened(make_store, Change()) == (Snapshot({}, {}), {})

    def test_any_bytes_and_names_come_back_as_they_were(self, make_store: MakeStore) -> None:
        names = {"": b"", "a'\"\\\0;": bytes(range(256)), "汉" * 100: b"1", "A": b"2", "a": b"3"}
        entries, payloads = {1: b"\0", 2**62: b"123"}, {1: b"", 2**62: random.Random(0).randbytes(20 * 2**20)}
        assert _reopened(make_store, Change(dict(names), entries, payloads)) == (Snapshot(names, entries), payloads)

    def test_entries_and_definitions_are_replaced_and_removed(self, make_store: MakeStore) -> None:
        first = Change({"kept": b"old", "gone": b"x"}, {1: b"old", 2: b"x"}, {1: b"one", 2: b"two"})
        second = Change({"kept": b"new", "gone": None, "never": None}, {1: b"new"}, removed=[2, 3])
        assert _reopened(make_store, first, second) == (Snapshot({"kept": b"new"}, {1: b"new"}), {1: b"one"})

    def test_a_change_may_hold_very_many_records(self, make_store: MakeStore) -> None:
        records = {number: str(number).encode() for number in range(1, 70_001)}
        changes = Change(entries=records, payloads=records), Change(removed=list(range(2, 70_001)))
        assert _reopened(make_store, *changes) == (Snapshot({}, {1: b"1"}), {1: b"1"})

    def test_a_commit_can_be_read_at_once(self, make_store: MakeStore) -> None:
        with closing(make_store()) as store:
            store.open()
            store.commit(Change(entries={5: b"entry"}, payloads={5: b"payload"}))
            assert store.read([4, 5]) == {5: b"payload"}

    def test_a_commit_that_fails_applies_nothing(self, make_store: MakeStore) -> None:
        with closing(make_store()) as store:
            if not store.durable:
                pytest.skip("nothing of it is opened again after a failure")
            store.open()
            with pytest.raises(Exception):  # noqa: B017
                store.commit(Change({"name": b"x"}, {1: b"x"}, {1: object()}))  # type: ignore[dict-item]
        assert _reopened(make_store) == (Snapshot({}, {}), {})

    def test_a_second_broker_is_refused_until_the_first_closes(self, make_store: MakeStore) -> None:
        with closing(make_store()) as first:
            if not first.durable:
                pytest.skip("no other broker can reach it")
            first.open()
            with closing(make_store()) as second, pytest.raises(StoreBusy):
                second.open()
            first.commit(Change({"name": b"x"}))
        assert _reopened(make_store)[0].definitions == {"name": b"x"}
