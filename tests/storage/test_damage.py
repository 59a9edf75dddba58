"""Damage to SQLite's own structure, which no record's checksum covers."""

import re
import shutil
from contextlib import closing

import pytest

from hanmq.storage import Change, StorageError, StoreOptions, make_store
from hanmq.storage.base import rows_under
from hanmq.storage.database import PAGE
from hanmq.testing import Broker
from tests.support.served import hanmq
from tests.support.wire import Wire

ROWS_LEAF, PAYLOADS_LEAF = 10, 13
TYPE, CELL_COUNT = 0, 4


def flip(path, offset, mask=1):
    data = bytearray(path.read_bytes())
    data[offset] ^= mask
    path.write_bytes(data)


def pages(path, kind):
    data = path.read_bytes()
    return [page for page in range(2 * PAGE, len(data), PAGE) if data[page] == kind]


def corrupt(wire):
    return wire.command("overview")["totals"]["corrupt"]


@pytest.fixture(scope="module")
def backlog(tmp_path_factory):
    """A folder after a clean stop, with 600 messages that each had a commit."""
    folder = tmp_path_factory.mktemp("backlog")
    with Broker({"storage": str(folder), "min_free_disk": 0}) as broker, closing(Wire(broker.url)) as wire:
        wire.declare("q", require_ack=False)
        for number in range(600):
            wire.publish([number, f"<{number}>".ljust(100)], "q")
    return folder


@pytest.fixture
def file(backlog, tmp_path):
    return shutil.copytree(backlog, tmp_path / "data") / "hanmq.db"


def consume_all(wire):
    wire.subscribe("q", batch=True)
    wire.publish([600], "q")
    numbers = [wire.receive()["content"][0]]
    while numbers[-1] != 600:
        numbers.append(wire.receive()["content"][0])
    return numbers[:-1]


@pytest.mark.parametrize(("kind", "byte"), [(ROWS_LEAF, CELL_COUNT), (ROWS_LEAF, TYPE), (PAYLOADS_LEAF, TYPE)])
def test_a_broken_page_costs_only_its_messages_and_they_are_counted(file, start, connect, kind, byte):
    # The page after the first, which has the definitions, and before the last.
    page = pages(file, kind)[1]
    flip(file, page + byte, file.read_bytes()[page + byte] & -file.read_bytes()[page + byte])
    with Broker({"storage": str(file.parent), "min_free_disk": 0}) as broker:
        numbers = consume_all(wire := connect(broker))
        assert numbers == sorted(set(numbers))
        assert 0 < corrupt(wire) == 600 - len(numbers) < 300
    assert consume_all(connect(start())) == []


def test_damage_to_one_message_costs_no_other_that_was_confirmed_apart(file, start, connect):
    file.write_bytes(file.read_bytes().replace(b"<77>", b"<76>"))
    wire = connect(start())
    assert (consume_all(wire), corrupt(wire)) == ([number for number in range(600) if number != 77], 1)


def test_a_start_is_refused_when_all_the_definitions_are_gone(file, start):
    data = file.read_bytes()
    [first] = [page for page in pages(file, ROWS_LEAF) if b"require_ack" in data[page : page + PAGE]]
    flip(file, first)
    (file.parent / "last-commit").unlink()
    for _ in range(2):
        with pytest.raises(StorageError, match="definitions are missing. Restore a backup"):
            start()


def test_commits_after_damage_in_the_log_are_counted_even_by_a_backup(serve, connect, tmp_path):
    served = serve("[queues.q]")
    wire = connect(served)
    for number in range(100):
        wire.publish(f"<{number}>", "q")
    served.kill()
    log = tmp_path / "hanmq-data/hanmq.db-wal"
    flip(log, log.read_bytes().index(b"<24>"))
    assert hanmq("backup", "copy/hanmq-data", cwd=tmp_path).returncode == 0
    for broker in (served.start(), serve("[queues.q]", folder=tmp_path / "copy")):
        wire = connect(broker)
        assert (wire.depth("q"), corrupt(wire), broker.events("commits_lost")[0]["messages"]) == (24, 76, 76)
    assert corrupt(connect(served.crash_and_restart())) == 0


@pytest.fixture
def store(stack, tmp_path):
    """Unopened, with 3,000 rows on many pages."""
    with closing(make_store(StoreOptions(str(tmp_path)))) as store:
        store.open()
        store.commit(Change({b"key %04d" % number: bytes(100) for number in range(3000)}))
    return stack.enter_context(closing(make_store(StoreOptions(str(tmp_path)))))


@pytest.mark.parametrize("mask", [0x40, 0x10], ids=["lower", "higher"])
@pytest.mark.parametrize("number", [700, 1500])
def test_a_damaged_key_hides_no_other_row(store, mask, number):
    file = store.folder.database
    file.write_bytes(file.read_bytes().replace(key := b"key %04d" % number, bytes([key[0] ^ mask]) + key[1:]))
    store.open()
    for near in {*range(number - 140, number + 140)} - {number}:
        assert store.scan(b"key %04d" % near, b"l", 1)[0][0] == b"key %04d" % near
    assert len(list(rows_under(store, b"key"))) == 2999


def test_a_rebuild_keeps_the_rows_between_broken_pages_and_the_original(store):
    file = store.folder.database
    broken = pages(file, ROWS_LEAF)[2::6]
    lost = sum(int.from_bytes(file.read_bytes()[page + 3 : page + 5]) for page in broken)
    for page in broken:
        flip(file, page)
    original = file.read_bytes()
    store.open()
    # A page takes with it the row that leads to it.
    assert 3000 - lost - len(broken) <= len(list(rows_under(store, b"key"))) <= 3000 - lost
    assert (len(broken) > 2, file.with_suffix(".damaged").read_bytes()) == (True, original)


def test_a_wild_page_number_is_not_taken_for_a_full_disk(store):
    file, numbers = store.folder.database, range(1, 41)
    store.open()
    store.commit(Change(payloads={number: bytes([100 + number]) * 20_000 for number in numbers}))
    store.close()
    # What does not fit in a cell is on another page, whose number ends the cell.
    for cell in list(re.finditer(rb"x{2000}\0\0\0", file.read_bytes())):
        flip(file, cell.end() - 3, 0xFF)
    store.open()
    # An older SQLite meets it when it moves the cell, as a full disk; a newer one when it deletes it.
    for number in sorted(numbers, key=lambda number: number == 20):
        store.commit(Change(payloads={number: None}))
    assert file.with_suffix(".damaged").exists()
