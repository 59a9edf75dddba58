"""Clusters and folders that release 0.1.0 wrote."""

import sqlite3
from contextlib import closing

import psycopg
import pytest

from tests.cluster.brokers import health, settled
from tests.cluster.databases import query
from tests.released import old_data
from tests.released.old_data import report
from tests.support import released
from tests.support.history import History
from tests.support.served import HANMQ, hanmq

pytestmark = pytest.mark.cluster


@pytest.fixture
def old(database, node, connect):
    """A stopped cluster, with what 0.1.0 `reported` of it. The next start is of this release."""
    served = node(database, old_data.CONFIG, command=old_data.OLD_HANMQ)
    payloads = "SELECT data FROM hanmq.payloads"
    served.reported = old_data.fill(served, connect, lambda: [data for (data,) in query(database, payloads)])
    assert served.stop() == 0
    served.command = HANMQ
    return served


def upgrade(broker):
    broker.command = HANMQ
    return broker.restart()


def test_all_is_as_it_was_and_happens_when_it_was_to(old, database, connect):
    assert report(connect(old.start())) == old.reported
    assert report(connect(old.restart())) == old.reported
    assert old.stop() == 0
    old_data.check_times(database)


def test_kills_during_the_conversion_lose_nothing(old, database, connect):
    end_lease = "UPDATE hanmq.clusters SET lease_ends = now(), epoch = epoch + 1"
    old_data.kill_while_converting(old, "hanmq.storage.postgres:PostgresStore", lambda: query(database, end_lease))
    assert report(connect(old.start())) == old.reported


def test_a_rolling_upgrade_under_load_loses_nothing(database, node):
    active, *standbys = brokers = [node(database, command=released.HANMQ) for _ in range(3)]
    history = History([broker.url for broker in reversed(brokers)])
    for standby in standbys:
        history.wait_for_progress()
        upgrade(standby)
    history.wait_for_progress()
    assert (settled(brokers)[0], health(active)["epoch"]) == (active, 1)
    assert query(database, "SELECT version, (SELECT count(*) FROM hanmq.rows) FROM hanmq.format") == [(1, 0)]
    upgrade(active)
    history.wait_for_progress()
    counts = history.finish()
    assert (counts["lost"], counts["invented"]) == (0, 0)
    assert sum(len(broker.events("upgrading_storage")) for broker in brokers) == 1
    assert query(database, "SELECT version FROM hanmq.format") == [(2,)]


def test_a_new_standby_does_not_wait_for_a_dump_of_the_database(database, node):
    node(database, command=released.HANMQ)
    with psycopg.connect(database) as dump:
        dump.execute("LOCK hanmq.payloads, hanmq.entries, hanmq.definitions IN ACCESS SHARE MODE")
        assert health(node(database)) == {"status": "ok", "role": "standby", "epoch": 1}


def test_an_old_standby_cannot_take_a_converted_cluster(database, node, connect):
    new = node(database, "[queues.q]", command=released.HANMQ)
    other = node(database, 'cluster = "other"', command=released.HANMQ)
    connect(upgrade(new)).publish("kept", "q")
    forgotten = node(database, command=released.HANMQ)
    assert new.stop() == 0
    assert (forgotten.process.wait(20), "storage format 2, so upgrade HanMQ" in forgotten.log) == (1, True)
    assert connect(new.start()).depth("q") == 1
    upgrade(other)
    with pytest.raises(AssertionError, match="The database is in storage format 2"):
        node(database, command=released.HANMQ)


def test_another_cluster_in_the_database_stays_on_the_old_release(old, database, node, connect):
    other = node(database, 'cluster = "other"\n[queues.q]', command=released.HANMQ)
    connect(other).publish("before", "q")
    assert report(connect(old.start())) == old.reported
    connect(other.restart()).publish("after", "q")
    assert [message["content"] for message in connect(upgrade(other)).command("peek", queue="q")] == ["before", "after"]
    assert report(connect(old.restart())) == old.reported


def test_an_old_folder_moves_into_a_cluster_and_stays_as_it_was(database, serve, node, connect, tmp_path):
    def payloads():
        with closing(sqlite3.connect(files[0])) as folder:
            return [data for (data,) in folder.execute("SELECT data FROM payloads")]

    files = [tmp_path / "hanmq-data" / name for name in ("hanmq.db", "hanmq.db-wal")]
    single = serve(old_data.CONFIG, command=old_data.OLD_HANMQ)
    reported = old_data.fill(single, connect, payloads)
    single.kill()
    before, count = [file.read_bytes() for file in files], sum(len(held) for _, held in reported[0].values())
    assert f"{count} messages" in hanmq("migrate", "hanmq-data", "--storage", database, cwd=tmp_path).stderr
    assert [file.read_bytes() for file in files] == before
    assert report(connect(node(database, old_data.CONFIG))) == reported


def test_a_cluster_that_migrate_refuses_is_not_converted(old, database, serve, tmp_path):
    (folder := tmp_path / "single").mkdir()
    assert serve(folder=folder).stop() == 0
    assert "storage format 1" in hanmq("migrate", "hanmq-data", "--storage", database, cwd=folder).stderr
    assert query(database, "SELECT version FROM hanmq.format") == [(1,)]
