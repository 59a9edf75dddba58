"""Resends, `dedup_id` and `cancel`."""

import json

import jwt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hanmq.broker.persist import producers
from hanmq.broker.publish import intake
from hanmq.core.id_table import IdTable, digest_of, entry_of
from hanmq.testing import Broker
from tests.support.waiting import eventually
from tests.support.wire import Error, Wire

FIRST, REPEAT = {"routed": 1}, {"routed": 1, "duplicate": True}


def send(wire, content, key="q", **fields):
    return wire.request({"type": 1, "extend": key, "content": content, **fields})


def waiting(wire, queue="q"):
    return [message["content"] for message in wire.command("peek", queue=queue, limit=10_000)]


def numbered(wire, *refs, key="q"):
    wire.send([{"type": 1, "extend": key, "content": ref, "ref": ref} for ref in refs])
    return [json.loads(wire.raw())["type"] for _ in refs]


@pytest.fixture
def on_disk(tmp_path):
    return lambda **settings: Broker({"storage": str(tmp_path), "min_free_disk": 0, "queues": {"q": settings}})


@pytest.fixture
def producer(stack):
    def producer(broker, name="p", **options):
        stack.callback((wire := Wire(f"{broker.url}?producer={name}", **options)).drop)
        return wire

    return producer


def test_a_resend_is_stored_once_and_a_refused_one_is_judged_afresh(monkeypatch, on_disk, producer, connect):
    monkeypatch.setattr(intake, "ROOM_WAIT", 0.05)
    with on_disk(max_messages=2) as broker:
        assert sorted(numbered(producer(broker), 1, 2, 3)) == [4, 5, 5]
    with on_disk(max_messages=9) as broker:
        assert numbered(producer(broker), 1, 2, 3, 4) == [5] * 4
        assert numbered(producer(broker, "another"), 1) == [5]
        assert waiting(connect(broker)) == [1, 2, 3, 4, 1]


def test_many_producers_are_kept_across_a_restart_and_the_oldest_are_forgotten(monkeypatch, on_disk, producer, connect):
    monkeypatch.setattr(producers, "MOST_PRODUCERS", 50)
    monkeypatch.setattr(producers, "_ROW_COST", 12)
    with on_disk() as broker:
        for name in range(60):
            numbered(wire := producer(broker, name), 1)
            wire.close()
    with on_disk() as broker:
        for name in [*range(59, 10, -1), 0]:
            numbered(producer(broker, name), 1)
        assert connect(broker).depth("q") == 61


def test_a_producer_belongs_to_its_user(start, producer, connect):
    broker = start(token="admin", token_secret="s" * 32, queues={"q": {}})
    for user in ("ada", "bob", "ada"):
        token = jwt.encode({"exp": 2**33, "sub": user, "publish": ["q"]}, jwt.Key.from_secret("s" * 32))
        numbered(producer(broker, token=token), 1)
    assert connect(broker, token="admin").depth("q") == 2


@pytest.mark.parametrize("durable", [True, False])
def test_a_queue_takes_an_id_once(broker, wire, connect, durable):
    wire.declare("q", durable=durable)
    wire.send([{"type": 1, "extend": "q", "content": ref, "dedup_id": "x", "ref": ref} for ref in "ab"])
    assert [wire.answer(ref) for ref in "ab"] == [FIRST, REPEAT]
    wire.subscribe("q", ack=True)
    message = wire.receive()
    wire.ack(message)
    assert (message["content"], message["dedup_id"], send(connect(broker), "c", dedup_id="x")) == ("a", "x", REPEAT)
    wire.declare("later", bindings=["q"])
    assert send(wire, "d", dedup_id="x") == {"routed": 2, "duplicate": True}
    assert (wire.depth("q"), waiting(wire, "later")) == (0, ["d"])


def test_a_refused_or_unroutable_publish_takes_no_id(monkeypatch, wire):
    monkeypatch.setattr(intake, "ROOM_WAIT", 0.05)
    assert send(wire, 0, dedup_id="x") == send(wire, 0, dedup_id="x") == {"routed": 0}
    wire.declare("q", max_messages=1)
    send(wire, "fills it")
    wire.send([{"type": 1, "extend": "q", "content": 1, "dedup_id": "x", "ref": ref} for ref in "ab"])
    for ref in "ab":
        with pytest.raises(Error, match="queue_full"):
            wire.answer(ref)
    wire.command("purge", queue="q")
    assert send(wire, 2, dedup_id="x") == FIRST


@pytest.mark.parametrize("wait", [{}, {"delay": 86400}])
def test_past_the_window_an_id_counts_while_its_message_is_there(on_disk, connect, wait):
    with on_disk(dedup_window=0) as broker:
        assert send(connect(broker), 1, dedup_id="x", **wait) == FIRST
    with on_disk(dedup_window=0) as broker:
        wire = connect(broker)
        assert send(wire, 2, dedup_id="x") == REPEAT
        wire.command("purge", queue="q")
        assert send(wire, 3, dedup_id="x") == FIRST


def test_ids_give_their_memory_back_and_are_bounded(start, connect):
    (wire := connect(start(max_memory=40_000))).declare("q")
    wire.send([{"type": 1, "extend": "q", "content": 0, "dedup_id": str(number)} for number in range(2000)])
    wire.command("purge", queue="q")
    with pytest.raises(Error, match="limit_reached.*max_memory.*dedup_window"):
        send(wire, 0, dedup_id="one more")
    assert (send(wire, 0, dedup_id="7"), send(wire, "with no id")) == (REPEAT, FIRST)
    wire.command("purge", queue="q")
    wire.declare("q", dedup_window=0)
    eventually(lambda: not wire.command("overview")["memory"])


@pytest.mark.parametrize("queue", [{}, {"durable": False}])
@pytest.mark.parametrize("wait", [{}, {"delay": 30}, {"at": "2999-01-01T00:00:00Z"}, {"delay": 9000, "group": "g"}])
def test_cancel_removes_a_message_and_frees_its_id(wire, queue, wait):
    wire.declare("q", **queue)
    wire.send([{"type": 1, "extend": "q", "content": n, "dedup_id": str(n), "delay": 9000 + n} for n in range(3)])
    send(wire, "old", dedup_id="x", **wait)
    assert [wire.command("cancel", dedup_id=id_, key="q") for id_ in ("x", "x", "1", "unknown")] == [1, 0, 1, 0]
    assert (send(wire, "new", dedup_id="x"), waiting(wire)) == (FIRST, [0, 2, "new"])


def test_cancel_leaves_what_is_held_or_done_and_finds_a_retry(on_disk, connect):
    with on_disk() as broker:
        (wire := connect(broker)).subscribe("q", ack=True)
        for id_ in ("held", "done", "retried", "cancelled"):
            send(wire, id_, dedup_id=id_)
        _, done, retried, cancelled = wire.take(4)
        wire.ack(done)
        for message in (retried, cancelled):
            wire.nack(message, delay=5000)
        assert [wire.command("cancel", dedup_id=id_, key="q") for id_ in ("held", "done", "cancelled")] == [0, 0, 1]
    with on_disk() as broker:
        wire = connect(broker)
        assert wire.command("cancel", dedup_id="retried", key="q") == 1
        assert [send(wire, 0, dedup_id=id_) for id_ in ("held", "done", "cancelled")] == [REPEAT, REPEAT, FIRST]


def test_cancel_needs_only_the_right_to_publish(start, connect):
    user = connect(start(users={"u": {"token": "t", "publish": ["q"]}}, queues={"q": {}, "other": {}}), token="t")
    send(user, 1, dedup_id="x")
    assert user.command("cancel", dedup_id="x", key="q") == 1
    with pytest.raises(Error, match="forbidden"):
        user.command("cancel", dedup_id="x", key="other")


def test_a_stream_takes_an_id_once_and_its_source_queue_checks_none(wire):
    wire.declare("s", retain=60, dedup_window=0, max_messages=1)
    wire.declare("q", source="s")
    assert [send(wire, n, "s", dedup_id=id_) for n, id_ in enumerate("xxy")] == [FIRST, REPEAT, FIRST]
    eventually(lambda: wire.depth("s") == 1)
    assert (wire.command("cancel", dedup_id="y", key="s"), send(wire, 3, "s", dedup_id="x")) == (0, FIRST)
    eventually(lambda: waiting(wire) == [0, 2, 3])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"dedup_id": 7}, "bad_frame.*`dedup_id` is text"),
        ({"group": ""}, "bad_frame.*`group` is text"),
        ({"dedup_id": "é" * 128}, "too_large.*`dedup_id` is 256.*255"),
        ({"group": "g" * 256}, "too_large.*`group`"),
        ({"at": "2027-01-02T10:00"}, "bad_frame.*`at`.*offset"),
        ({"at": 1800000000}, "bad_frame.*`at` is a time in ISO 8601"),
        ({"at": "2027-01-02T10:00Z", "delay": 1}, "bad_frame.*either `at` or `delay`"),
        ({"request": True, "dedup_id": "x"}, "bad_frame.*request is not stored"),
        ({"request": True, "delay": 1}, "bad_frame.*request is not stored"),
    ],
)
def test_a_bad_field_refuses_its_own_message_only(wire, fields, words):
    wire.declare("q")
    wire.send(
        [{"type": 1, "extend": "q", "content": n, "ref": n, **(fields if n == 101 else {})} for n in (100, 101, 102)]
    )
    with pytest.raises(Error, match=words):
        wire.answer(101)
    assert waiting(wire) == [100, 102]


@given(st.lists(st.tuples(st.integers(0, 40), st.booleans()), max_size=30))
def test_the_table_is_a_set_of_entries(changes):
    table, model = IdTable(), {(str(number), number) for number in range(200)}
    for dedup_id, id_ in model:
        table.add(entry_of(dedup_id, id_))
    for id_, (number, adds) in enumerate(changes, 1000):
        entry = (str(number), id_ if adds else number)
        (table.add if adds else table.remove)(entry_of(*entry))
        (model.add if adds else model.discard)(entry)
    assert table.count == len(model)
    assert {(str(number), id_) for number in range(210) for id_ in table.ids_of(digest_of(str(number)))} == model
