import json
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import pytest

from hanmq.broker.queues import upkeep
from hanmq.broker.runtime import Clock
from hanmq_client import Producer
from tests.support.served import ROOT, hanmq, metric
from tests.support.waiting import eventually


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "hanmq.db", isolation_level=None)) as database:
        return database.execute(statement).fetchall()


def damage(folder, mark):
    path = folder / "hanmq.db"
    data = path.read_bytes()
    assert mark in data
    path.write_bytes(data.replace(mark, mark[:-1] + b"?"))


@pytest.fixture
def stopped(serve, connect):
    """A stopped broker whose queue holds three records of two messages each."""
    served = serve()
    wire = connect(served)
    wire.declare("orders", require_ack=False)
    for record in ("first", "second", "third"):
        wire.fill("orders", [f"{record}-{n}" for n in (1, 2)])
    assert served.stop() == 0
    served.data = served.folder / "hanmq-data"
    return served


def test_a_damaged_record_is_reported_set_aside_and_never_delivered(stopped, connect):
    damage(stopped.data, b"second-1")
    wire = connect(stopped.start())
    wire.subscribe("orders")
    assert wire.contents(4) == ["first-1", "first-2", "third-1", "third-2"]
    [event] = stopped.events("corrupt_record")
    assert (event["queue"], event["messages"]) == ("orders", 2)
    assert metric(stopped, 'hanmq_queue_corrupt_messages_total{queue="orders"') == 2
    assert connect(stopped.restart()).depth("orders") == 0
    assert stopped.stop() == 0
    [(kept,)] = sql(stopped.data, "SELECT data FROM payloads")
    assert b"second-2" in kept


def test_a_payload_in_the_wrong_place_counts_as_damaged(stopped, connect):
    last = "SELECT data FROM payloads ORDER BY number DESC LIMIT 1"
    sql(stopped.data, f"UPDATE payloads SET data = ({last}) WHERE number = (SELECT min(number) FROM payloads)")
    wire = connect(stopped.start())
    wire.subscribe("orders")
    assert wire.contents(4) == ["second-1", "second-2", "third-1", "third-2"]


def test_a_damaged_entry_costs_no_message(stopped, connect):
    sql(stopped.data, "UPDATE rows SET data = 'junk' WHERE key = (SELECT max(key) FROM rows)")
    assert len(connect(stopped.start()).command("peek", queue="orders")) == 6
    assert stopped.events("corrupt_entry_rebuilt")[0]["queue"] == "orders"


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda data: sql(data, "PRAGMA user_version = 3"), "storage format 3"),
        (lambda data: damage(data, b"settings"), "is damaged"),
        (lambda data: damage(data, b"SQLite format"), "is damaged"),
        (lambda data: sql(data, "DELETE FROM rows WHERE instr(data, 'orders') AND key >= x'64'"), "is missing"),
        (lambda data: (data / "hanmq.db").write_bytes((data / "hanmq.db").read_bytes()[:20_000]), "is damaged"),
        (lambda data: (data / "hanmq.db").write_bytes(b""), "is damaged"),
    ],
)
def test_worse_stops_the_start_and_leaves_the_files_alone(stopped, harm, message):
    harm(stopped.data)
    before = (stopped.data / "hanmq.db").read_bytes()
    result = hanmq("serve", "--port", 0, cwd=stopped.folder)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert (stopped.data / "hanmq.db").read_bytes() == before


def test_a_second_broker_on_the_folder_is_refused(serve, connect):
    served = serve()
    result = hanmq("serve", "--port", 0, cwd=served.folder)
    assert (result.returncode, "Another broker is using" in result.stderr) == (1, True)
    assert connect(served).declare("q")["name"] == "q"


def test_a_backup_under_load_holds_all_that_was_confirmed_before_it(serve, connect, tmp_path):
    served = serve(folder=tmp_path / "live")
    connect(served).declare("q")
    done, sent = threading.Event(), []

    def load():
        with Producer(served.url) as producer:
            while not done.is_set():
                producer.send(len(sent), "q")
                sent.append(None)

    (thread := threading.Thread(target=load)).start()
    confirmed = eventually(lambda: len(sent) > 200 and len(sent))
    assert hanmq("backup", tmp_path / "copy", cwd=served.folder).returncode == 0
    done.set()
    thread.join()
    assert "already holds" in hanmq("backup", tmp_path / "copy", cwd=served.folder).stderr
    wire = connect(serve('storage = "../copy"', folder=tmp_path / "restored"))
    count = wire.depth("q")
    wire.subscribe("q", batch=True)
    assert count >= confirmed
    assert wire.contents(count) == list(range(count))


def test_a_backlog_that_trickles_in_comes_out_whole_and_in_few_frames(broker, wire, connect):
    wire.declare("q")
    for number in range(300):
        wire.publish(number, "q", **({"date": "mine"} if number == 7 else {}))
    listener = connect(broker)
    listener.subscribe("q", batch=True)
    frames = []
    while sum(map(len, frames)) < 300:
        frames.append(json.loads(listener.raw()))
    messages = [message for frame in frames for message in frame]
    assert [(m["id"], m["content"]) for m in messages] == [(n + 1, n) for n in range(300)]
    assert messages[7]["date"] == "mine"
    assert messages[0]["date"] < messages[127]["date"]
    assert len(frames) < 60


def test_one_unacked_message_does_not_pin_its_batch(wire, tmp_path, monkeypatch):
    monkeypatch.setattr(upkeep, "HOLLOW_AFTER", 0.05)
    wire.subscribe("q", ack=True)
    wire.fill("q", [f"{n:04}" * 1000 for n in range(100)])
    messages = wire.take(100)
    kept = messages.pop(40)
    wire.ack(*messages)
    eventually(lambda: sql(tmp_path / "data", "SELECT sum(length(data)) < 5000 FROM payloads") == [(1,)])
    wire.nack(kept, delay=0)
    assert wire.receive() == {**kept, "attempt": 2}


def test_space_is_given_back(wire, tmp_path):
    wire.declare("q")
    for _ in range(100):
        wire.publish("x" * 2**20, "q")
    wire.command("purge", queue="q")
    eventually(lambda: sum(path.stat().st_size for path in (tmp_path / "data").iterdir()) < 50 * 2**20)


def test_a_folder_in_format_1_opens_whole(start, connect, tmp_path):
    (tmp_path / "data").mkdir()
    shutil.unpack_archive(ROOT / "tests/data/format-1.tar.xz", tmp_path / "data", filter="data")
    wire = connect(start())
    queue = wire.queue("orders")
    assert queue["settings"]["bindings"] == ["orders.#", {"exchange": "h", "headers": {"n": 1}, "match": "any"}]
    assert (queue["settings"]["transfer_size"], queue["ready"], queue["delayed"]) == (7, 3, 1)
    messages = wire.command("peek", queue="orders")
    assert [(m["id"], m["content"], m["attempt"]) for m in messages] == [
        (2, "retried", 2),
        (4, "AP8=", 1),
        (5, {"n": 1}, 1),
        (6, "in a century", 1),
    ]
    assert (messages[2]["date"], messages[2]["headers"]) == ("then", {"h": 1})
    [letter] = wire.dead_letters(1)
    assert (letter["content"], letter["headers"]["x-queue"], letter["headers"]["x-error"]) == (
        "rejected",
        "orders",
        "no",
    )


def test_a_folder_in_format_2_opens_whole(start, connect, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    shutil.unpack_archive(ROOT / "tests/data/format-2.tar.xz", tmp_path / "data", filter="data")
    years = 0
    monkeypatch.setattr(Clock, "now", lambda _: time.time() + years * 365 * 86400)
    wire = connect(start())
    queue = wire.queue("orders")
    assert queue["settings"]["bindings"] == ["orders.#", {"exchange": "h", "headers": {"n": 1}, "match": "any"}]
    assert (queue["settings"]["transfer_size"], queue["ready"], queue["delayed"], queue["size"]) == (7, 5, 3, 82)
    messages = wire.command("peek", queue="orders")
    assert [(m["id"], m["content"], m["attempt"]) for m in messages] == [
        (2, "retried", 2),
        (4, "paused", 2),
        (5, "AP8=", 1),
        (6, {"n": 1}, 1),
        (7, "expires in a century", 1),
        (8, "was delayed", 1),
        (9, "in a century 1", 1),
        (10, "in a century 2", 1),
    ]
    assert (messages[3]["date"], messages[3]["headers"]) == ("then", {"h": 1})
    years = 101
    origins = [[m["headers"][f"x-{name}"] for name in ("reason", "queue", "error")] for m in wire.dead_letters(3)]
    assert origins == [["rejected", "orders", "no"], ["unroutable", "", ""], ["expired", "orders", ""]]
    wire.subscribe("orders", ack=True)
    assert sorted(message["id"] for message in wire.take(7)) == [2, 4, 5, 6, 8, 9, 10]
    assert wire.command("overview")["totals"]["corrupt"] == 0


def test_sizes_are_true_after_a_kill_while_a_listener_lags(serve, connect):
    served = serve()
    wire = connect(served)
    wire.subscribe("q", ack=True, prefetch=100)
    connect(served).subscribe("q", prefetch=0)
    wire.fill("q", ["x" * 100] * 100)
    wire.ack(*wire.take(100)[1:])
    assert wire.queue("q")["size"] > 100
    wire.declare("stored-with-the-acks")
    queue = connect(served.crash_and_restart()).queue("q")
    assert (queue["ready"], queue["size"]) == (1, 100)


def test_the_store_waits_for_another_program_that_holds_the_write_lock(broker, wire, tmp_path):
    wire.declare("q")
    hold = "import sqlite3, sys; (c := sqlite3.connect(sys.argv[1])).execute('BEGIN IMMEDIATE'); print(); input()"
    command = [sys.executable, "-uc", hold, tmp_path / "data/hanmq.db"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        ref = wire.begin_publish(1, "q")
        with pytest.raises(TimeoutError):
            wire.socket.recv(1.5)
        holder.communicate(b"\n")
    assert wire.answer(ref) == {"routed": 1}
