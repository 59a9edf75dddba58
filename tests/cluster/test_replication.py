"""What the broker confirms, and whom it counts as a standby, when the database is replicated."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from websockets.exceptions import ConnectionClosed

from hanmq.storage import Change, StorageError, StoreOptions, make_store
from hanmq_client import Producer
from tests.cluster.brokers import health, settled
from tests.cluster.databases import Postgres, query
from tests.support.served import hanmq
from tests.support.waiting import eventually

pytestmark = pytest.mark.cluster

WAITING = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


@pytest.fixture
def primary(stack):
    return stack.enter_context(Postgres()).start()


@pytest.fixture
def replicated(primary):
    primary.add_standby().make_synchronous()
    return primary


@pytest.fixture
def store(stack):
    return lambda url: stack.enter_context(closing(make_store(StoreOptions(url))))


def end_the_wait(postgres, how="pg_cancel_backend"):
    eventually(lambda: query(postgres.url, f"SELECT {how}(pid) {WAITING}"))


def assert_fails_when_its_wait_ends(postgres, call, how="pg_cancel_backend", match="standby was cancelled"):
    postgres.stop_standby()
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(call)
        end_the_wait(postgres, how)
        error = outcome.exception(20)
    postgres.start_standby()
    assert isinstance(error, StorageError) and re.search(match, str(error))


def test_a_publish_whose_wait_for_the_standby_is_cancelled_is_not_confirmed(replicated, node, connect):
    wire = connect(broker := node(replicated.url, "[queues.q]"))
    wire.publish("safe", "q")
    replicated.stop_standby()
    ref = wire.begin_publish("in doubt", "q")

    def cancelled():
        # A renewal of the lease may be waiting ahead of the publish.
        query(replicated.url, f"SELECT pg_cancel_backend(pid) {WAITING}")
        return wire.answered(ref)

    with pytest.raises(ConnectionClosed):
        eventually(cancelled)
    eventually(lambda: "standby was cancelled" in broker.log)
    replicated.fail_over()
    wire = connect(settled([broker])[0])
    assert [message["content"] for message in wire.command("peek", queue="q")] == ["safe"]


@pytest.mark.parametrize(
    ("how", "match"), [("pg_cancel_backend", "standby was cancelled"), ("pg_terminate_backend", "PostgreSQL|standby")]
)
def test_a_commit_fails_when_its_wait_is_ended(replicated, store, how, match):
    (opened := store(replicated.url)).open()
    opened.maintain()
    assert_fails_when_its_wait_ends(replicated, lambda: opened.commit(Change({b"key": b"x"})), how, match)


@pytest.mark.parametrize("call", [lambda s: s.open(), lambda s: s.admin_token("t")], ids=["lease", "admin token"])
def test_so_does_any_other_write(replicated, store, call):
    (connected := store(replicated.url)).read([])
    assert_fails_when_its_wait_ends(replicated, lambda: call(connected))


def test_the_databases_settings_can_neither_hide_nor_translate_the_warning(stack, store):
    postgres = stack.enter_context(Postgres())
    postgres.run("localedef", "-i", "de_DE", "-f", "UTF-8", postgres.folder / "de_DE.UTF-8")
    postgres.env = {"LOCPATH": str(postgres.folder)}
    postgres.start().add_standby().make_synchronous()
    query(postgres.url, "ALTER USER postgres SET lc_messages = 'de_DE.UTF-8'")
    query(postgres.url, "ALTER USER postgres SET client_min_messages = error")
    with pytest.raises(psycopg.Error, match="Division durch Null"):
        query(postgres.url, "SELECT 1 / 0")
    (opened := store(postgres.url)).open()
    opened.maintain()
    assert_fails_when_its_wait_ends(postgres, lambda: opened.commit(Change({b"key": b"x"})))


def test_nothing_is_built_on_a_cancelled_commit_until_the_standby_has_it(replicated, store):
    (old := store(replicated.url)).open()
    old.maintain()
    replicated.stop_standby()
    with ThreadPoolExecutor() as pool:
        outcome = pool.submit(old.commit, Change({b"key": b"x"}))
        end_the_wait(replicated)
        outcome.exception(20)
        eventually(lambda: query(replicated.url, "SELECT 1 FROM hanmq.clusters WHERE lease_ends < now()"))
        assert query(replicated.url, "SELECT data FROM hanmq.rows") == [(b"x",)]
        opening = pool.submit((new := store(replicated.url)).open)
        eventually(lambda: query(replicated.url, f"SELECT 1 {WAITING}"))
        too_soon = opening.done()
        replicated.start_standby()
        opening.result(20)
        assert (too_soon, new.scan(b"a", b"z", 9)) == (False, [(b"key", b"x")])


def test_other_warnings_do_no_harm(database, store):
    (opened := store(database)).open()
    query(
        database,
        "CREATE FUNCTION warn() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE WARNING 'hm'; RETURN NEW; END $$;"
        "CREATE TRIGGER warn AFTER UPDATE ON hanmq.clusters FOR EACH ROW EXECUTE FUNCTION warn()",
    )
    opened.commit(Change(payloads={1: b"x"}))
    assert opened.read([1]) == {1: b"x"}


def test_asynchronous_standbys_are_refused_unless_allowed(primary, node, tmp_path):
    plain = primary.add_standby().plain_url()
    for url in (plain, primary.url):
        refusal = hanmq("serve", "--port", 0, "--storage", url, cwd=tmp_path).stderr
        assert "'walreceiver' is not synchronous" in refusal and "allow_async_standby" in refusal
        assert ("pg_read_all_stats" in refusal) == (url == plain)
    assert node(plain, "allow_async_standby = true").stop() == 0
    primary.make_synchronous()
    assert node(plain).stop() == 0


def receive_wal(postgres, *options, name="pg_receivewal"):
    postgres.run("mkdir", name)
    postgres.spawn(name, ["pg_receivewal", "-D", name, "-d", f"{postgres.url}?application_name={name}", *options])
    streaming = f"SELECT 1 FROM pg_stat_replication WHERE application_name = '{name}' AND state = 'streaming'"
    eventually(lambda: query(postgres.url, streaming))


@pytest.mark.parametrize("user", ["plain", "superuser"])
def test_a_backup_tool_is_no_standby(primary, node, stack, user):
    url = primary.plain_url() if user == "plain" else primary.url
    broker = node(url, "[queues.q]")
    receive_wal(primary)
    slowly = ["--checkpoint=fast", "--max-rate=32k"]
    primary.spawn("copy", ["pg_basebackup", "-D", "copy", "-d", f"{primary.url}?application_name=nightly", *slowly])
    stack.enter_context(psycopg.connect(primary.url, replication="database"))
    eventually(lambda: query(primary.url, "SELECT count(*) FROM pg_stat_replication") == [(4,)])
    with Producer(node(url).url) as producer:
        for _ in range(2):
            renewed = query(url, "SELECT lease_ends FROM hanmq.clusters")
            eventually(lambda: query(url, "SELECT lease_ends FROM hanmq.clusters") != renewed)  # noqa: B023
        assert producer.send("x", "q") == 1
    assert health(broker) == {"status": "ok", "role": "active", "epoch": 1}


def test_a_tool_under_another_name_is_told_apart_with_the_grant_that_the_error_names(primary, store):
    url = primary.plain_url()
    receive_wal(primary, name="archive")
    with pytest.raises(StorageError, match="'archive'.*grant this user pg_read_all_stats"):
        store(url).open()
    query(primary.url, "GRANT pg_read_all_stats TO plain")
    (opened := store(url)).open()
    assert opened.scan(b"a", b"z", 1) == []


def test_a_backup_tool_may_not_confirm_commits_in_a_standbys_place(primary, store):
    receive_wal(primary, "--synchronous")
    primary.add_standby().make_synchronous("pg_receivewal, walreceiver")
    confirming = "SELECT application_name FROM pg_stat_replication WHERE sync_state = 'sync'"
    eventually(lambda: query(primary.url, confirming) == [("pg_receivewal",)])
    with pytest.raises(StorageError, match="'pg_receivewal' confirms commits"):
        store(primary.url).open()
