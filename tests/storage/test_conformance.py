import shutil
import sqlite3
import threading
from contextlib import closing

import pytest

from hanmq.storage import StorageError, Store, StoreOptions, make_store
from hanmq.storage.conformance import StoreConformance
from hanmq.storage.memory import MemoryStore
from tests.support.served import ROOT, get
from tests.support.waiting import eventually


class TestSQLite(StoreConformance):
    @pytest.fixture
    def make_store(self, tmp_path):
        return lambda: make_store(StoreOptions(str(tmp_path / "odd ?#% é folder")))


def test_an_old_sqlite_that_takes_999_variables_will_do(tmp_path, monkeypatch):
    def connect(*arguments, connect=sqlite3.connect, **options):
        connection = connect(*arguments, **options)
        connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect)
    StoreConformance().test_a_change_may_be_very_large(lambda: make_store(StoreOptions(str(tmp_path))))


class TestMemory(StoreConformance):
    @pytest.fixture
    def make_store(self):
        store = make_store(StoreOptions("memory"))
        return lambda: store


class Counting(MemoryStore):
    durable = True
    payloads = 0

    def commit(self, change):
        Counting.payloads += len(change.payloads)
        super().commit(change)


def test_a_store_of_ones_own_is_named_by_module_and_class(start, connect):
    wire = connect(start(storage=f"{__name__}:Counting"))
    wire.declare("q")
    wire.publish(1, "q")
    assert Counting.payloads == 1


class Ported(MemoryStore):
    """Shows what it held in format 1 as docs/storage.md says."""

    durable = True

    def open(self):
        with closing(sqlite3.connect("hanmq.db")) as old:
            self.rows |= {b"1d" + name.encode(): data for name, data in old.execute("SELECT * FROM definitions")}
            self.rows |= {b"1e%020d" % number: data for number, data in old.execute("SELECT * FROM entries")}
            self.payloads |= dict(old.execute("SELECT * FROM payloads"))


def test_the_old_data_of_a_ported_store_is_converted(start, connect, tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/data/format-1.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    messages = connect(start(storage=f"{__name__}:Ported")).command("peek", queue="orders")
    assert [message["id"] for message in messages] == [2, 4, 5, 6]


class Unported(Store):
    open = commit = read = close = print


def test_a_store_that_has_not_been_ported_is_told_so(start):
    with pytest.raises(StorageError, match="lacks scan"):
        start(storage=f"{__name__}:Unported")


class Hanging(MemoryStore):
    released = threading.Event()
    calls = 0

    def maintain(self):
        self.calls += 1
        return 0 if self.calls == 1 else int(self.released.wait(30))


def test_health_fails_while_the_store_does_not_answer(start, monkeypatch):
    monkeypatch.setattr("hanmq.broker.persist.journal.STALLED_AFTER", 1.5)
    broker = start(storage=f"{__name__}:Hanging")
    eventually(lambda: "storage_stalled" in get(broker, "/healthz").text)
    Hanging.released.set()
    eventually(lambda: get(broker, "/healthz").status == 200)
