import re
from contextlib import closing

import pytest

from hanmq.storage import Change, StorageError, StoreOptions, make_store
from hanmq.storage.conformance import StoreConformance
from hanmq.storage.database import PAGE
from tests.cluster.brokers import settled
from tests.cluster.databases import query
from tests.support.served import free_port, hanmq
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster


class TestPostgres(StoreConformance):
    @pytest.fixture
    def make_store(self, database):
        return lambda: make_store(StoreOptions(database.replace("@", f"@127.0.0.1:{free_port()},"), holder="me"))


def test_a_deposed_store_neither_commits_nor_reports_damage(database):
    with closing(make_store(StoreOptions(database))) as old, closing(make_store(StoreOptions(database))) as new:
        old.open()
        query(database, "UPDATE hanmq.clusters SET lease_ends = now()")
        new.open()
        for call in (
            lambda: old.commit(Change({b"key": b"x"}, {1: b""})),
            lambda: old.scan(b"a", b"z", 1),
            lambda: old.read([1]),
            old.maintain,
        ):
            with pytest.raises(StorageError, match="taken over"):
                call()
        old.close()
        assert query(database, "SELECT epoch, lease_ends > now() FROM hanmq.clusters") == [(2, True)]
        assert query(database, "SELECT 1 FROM hanmq.rows UNION SELECT 1 FROM hanmq.payloads") == []


def test_the_lease_is_renewed_while_a_snapshot_is_being_loaded(database):
    with closing(make_store(StoreOptions(database))) as store:
        store.open()
        [(first,)] = query(database, "SELECT lease_ends FROM hanmq.clusters")
        eventually(lambda: query(database, "SELECT lease_ends FROM hanmq.clusters")[0][0] > first)


def test_a_newer_format_is_refused(database, node, tmp_path):
    node(database).stop()
    query(database, "UPDATE hanmq.format SET version = 3")
    assert "storage format 3" in hanmq("serve", "--port", 0, "--storage", database, cwd=tmp_path).stderr


def test_an_unreachable_database_is_named_without_its_password(tmp_path):
    result = hanmq(
        "serve", "--port", 0, "--storage", f"postgresql://me:hunter2@127.0.0.1:{free_port()}/db", cwd=tmp_path
    )
    assert (result.returncode, "refused" in result.stderr, "hunter2" in result.stderr) == (1, True, False)


@pytest.mark.parametrize(("encoding", "name"), [("SQL_ASCII", "汉"), ("LATIN1", "é"), ("EUC_TW", "漢")])
def test_the_databases_encoding_does_not_matter(database_in, node, connect, encoding, name):
    url, config = database_in(encoding), f'host = "0.0.0.0"\nadvertise = "127.0.0.1"\ncluster = "{name}"'
    active, standby = (node(url, config) for _ in range(2))
    [token] = re.findall(r"once: (\S+)", active.printed)
    wire = connect(standby, token=token)
    wire.declare("🙂")
    wire.publish("汉🙂", "🙂")
    active.stop()
    wire = connect(settled([standby])[0], token=token)
    wire.subscribe("🙂", ack=True)
    assert wire.contents(1) == ["汉🙂"]


def test_the_clients_encoding_does_not_matter(database, monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "SQL_ASCII")
    for url in (database, f"{database}?client_encoding=SQL_ASCII"):
        with closing(make_store(StoreOptions(url))) as store:
            assert store.admin_token("token") == "token"


def test_a_cluster_name_that_the_database_cannot_hold_is_named(database_in, tmp_path):
    result = hanmq("serve", "--port", 0, "--storage", database_in("LATIN1"), cwd=tmp_path, env={"HANMQ_CLUSTER": "汉"})
    assert (result.returncode, "encoding cannot hold the name of the `cluster`" in result.stderr) == (1, True)


def test_named_clusters_share_nothing(database, node, connect):
    one, other = (connect(node(database, f'cluster = "{name}"')) for name in ("one", "other"))
    one.declare("q")
    assert (one.publish(1, "q"), other.publish(1, "q"), one.depth("dead-letter")) == (1, 0, 0)


def test_a_folder_moves_into_a_cluster_whole(database, serve, node, connect, tmp_path):
    single = serve('host = "0.0.0.0"')
    [token] = re.findall(r"once: (\S+)", single.printed)
    wire = connect(single, token=token)
    wire.command("declare", exchange="x", kind="fanout")
    wire.subscribe("q", ack=True, prefetch=2, bindings=["q", {"exchange": "x"}])
    for number in range(40):
        wire.publish([number, "x" * 10**6], "q")
    wire.ack(wire.receive())
    wire.nack(wire.receive(), requeue=False)
    wire.dead_letters(1)

    def contents(wire):
        return [
            (q["name"], q["settings"], wire.depth(q["name"]), wire.command("peek", queue=q["name"]))
            for q in wire.command("queues")
        ]

    before, move = contents(wire), ["migrate", "hanmq-data", "--storage", database]
    assert "Another broker is using" in hanmq(*move, cwd=tmp_path).stderr
    single.stop()
    assert "1 queue and 39 messages" in hanmq(*move, cwd=tmp_path).stderr
    assert "already" in hanmq(*move, cwd=tmp_path).stderr
    query(database, "INSERT INTO hanmq.rows VALUES (1, 'incomplete', '1')")
    assert "interrupted" in hanmq("serve", "--port", 0, "--storage", database, cwd=tmp_path).stderr
    assert hanmq(*move, cwd=tmp_path).returncode == 0
    wire = connect(node(database, 'host = "0.0.0.0"'), token=token)
    assert contents(wire) == before
    wire.subscribe("q")
    assert [content[0] for content in wire.contents(38)] == list(range(2, 40))


@pytest.mark.parametrize(("file", "message"), [("hanmq.db-wal", "lost its last commits"), ("hanmq.db", "is damaged")])
def test_a_damaged_folder_is_neither_moved_nor_changed(database, serve, connect, tmp_path, file, message):
    single = serve("[queues.q]")
    connect(single).publish("the last", "q")
    single.kill() if file.endswith("wal") else single.stop()
    data = bytearray((path := tmp_path / "hanmq-data" / file).read_bytes())
    data[data.index(b"the last") if file.endswith("wal") else 2 * PAGE] ^= 1
    path.write_bytes(data)
    result = hanmq("migrate", "hanmq-data", "--storage", database, cwd=tmp_path)
    assert (result.returncode, message in result.stderr, path.read_bytes()) == (1, True, data)


def test_dead_rows_are_vacuumed_without_waiting_for_autovacuum(database, node, connect):
    wire = connect(node(database))
    wire.declare("q", max_messages=1, overflow="drop_oldest")
    for _ in range(80):
        wire.publish("x" * 2**20, "q")
    eventually(
        lambda: query(database, "SELECT 1 FROM pg_stat_user_tables WHERE relname = 'payloads' AND vacuum_count > 0")
    )
