"""Folders that release 0.1.0 wrote."""

import sqlite3
from contextlib import closing

import pytest

from tests.released import old_data
from tests.released.old_data import report
from tests.support import released
from tests.support.served import HANMQ, hanmq

pytestmark = pytest.mark.released


def sql(served, statement):
    with closing(sqlite3.connect(served.folder / "hanmq-data/hanmq.db", isolation_level=None)) as database:
        return [row[0] for row in database.execute(statement)]


@pytest.fixture
def old(serve, connect):
    """A folder as SIGKILL left it, with what 0.1.0 `reported` of it. The next start is of this release."""
    served = serve(old_data.CONFIG, command=old_data.OLD_HANMQ)
    served.reported = old_data.fill(served, connect, lambda: sql(served, "SELECT data FROM payloads"))
    served.kill()
    served.command = HANMQ
    return served


def test_all_is_as_it_was_and_happens_when_it_was_to(old, connect):
    assert report(connect(old.start())) == old.reported
    wire = connect(old.crash_and_restart())
    assert report(wire) == old.reported
    assert wire.publish("new", "shared.x") == 2
    wire.subscribe(["trickled", "split", "configured"])
    messages = wire.take(140 + 3 + 4)
    for queue in ("trickled", "split"):
        delivered = [(m["id"], m["content"], m["date"]) for m in messages if m["queue"] == queue]
        assert delivered == [(m["id"], m["content"], m["date"]) for m in old.reported[0][queue][1]]
    assert next(m["id"] for m in messages if m["content"] == "new") > 3
    assert old.stop() == 0
    assert len(old.events("upgrading_storage")) == 1
    old_data.check_times(old.folder / "hanmq-data")


def test_the_old_release_refuses_a_converted_folder(old):
    assert old.start().stop() == 0
    old.command = released.HANMQ
    with pytest.raises(AssertionError, match="storage format 2"):
        old.start()


def test_kills_during_the_conversion_lose_nothing(old, connect):
    old_data.kill_while_converting(old, "hanmq.storage.sqlite:SQLiteStore")
    assert report(connect(old.start())) == old.reported


@pytest.mark.parametrize("free", [0, 60, 150, 2000])
def test_a_full_disk_during_the_conversion_loses_nothing(old, connect, free):
    sql(old, "PRAGMA wal_checkpoint(TRUNCATE)")
    (old.folder / "hanmq-data/reserve").unlink()
    (old.folder / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size=32m tmpfs disk && mv hanmq-data disk/ && head -c {free}k /dev/zero >disk/spare
        cat /dev/zero >disk/hog 2>/dev/null; rm disk/spare
        HANMQ_STORAGE=disk/hanmq-data "$@"; mv disk/hanmq-data .
    """
    old.wrapper = ["unshare", "-rm", "sh", "-c", script, "sh"]
    with pytest.raises(AssertionError, match=r"disk .*Free some space"):
        old.start()
    assert (old.process.wait(20), "Traceback" in old.log) == (0, False)
    old.kill()
    old.wrapper = ()
    assert report(connect(old.start())) == old.reported


def test_damage_costs_what_it_did_and_is_counted(serve, connect):
    served = serve(command=released.HANMQ)
    wire = connect(served)
    wire.declare("q")
    for name in ("known", "sound", "entry", "payload", "both"):
        wire.fill("q", [f"{name} 1", f"{name} 2"])
    wire.fill("q", ["timed 1", "timed 2"], ttl=9999)
    assert served.stop() == 0

    def damage(table, name):
        number = f"SELECT number FROM payloads WHERE instr(data, CAST('{name} 1' AS BLOB))"
        sql(served, f"UPDATE {table} SET data = data || 'x' WHERE number = ({number})")

    damage("payloads", "known")
    assert len(connect(served.start()).command("peek", queue="q")) == 10
    assert served.stop() == 0
    for table, names in [("entries", ("entry", "both")), ("payloads", ("payload", "both", "timed"))]:
        for name in names:
            damage(table, name)
    served.command = HANMQ
    wire = connect(served.start())
    assert [m["content"] for m in wire.command("peek", queue="q")] == ["sound 1", "sound 2", "entry 1", "entry 2"]
    # Nothing tells how many a record held that has lost both its parts, so it counts as one.
    assert wire.command("overview")["totals"]["corrupt"] == 2 + 2 + 1


def test_a_backup_is_in_the_old_format_and_leaves_the_folder_alone(old, serve, connect):
    files = [old.folder / "hanmq-data" / name for name in ("hanmq.db", "hanmq.db-wal")]
    before = [file.read_bytes() for file in files]
    assert hanmq("backup", "copy", cwd=old.folder).returncode == 0
    assert [file.read_bytes() for file in files] == before
    for command in (released.HANMQ, HANMQ):
        copy = serve(f'storage = "copy"\n{old_data.CONFIG}', command=command)
        assert report(connect(copy)) == old.reported
        assert copy.stop() == 0
