from datetime import UTC, datetime, timedelta

import pytest

from hanmq.broker.streams import keys
from hanmq.testing import Broker
from hanmq_client import Producer
from tests.support.waiting import eventually
from tests.support.wire import Error, bare_socket, client_frame, read_until


def contents(messages):
    return [message["content"] for message in messages]


@pytest.mark.parametrize(
    ("fields", "history"),
    [
        ({}, []),
        ({"after": 0}, range(10)),
        ({"last": 3}, [7, 8, 9]),
        ({"last": 0}, []),
        ({"last": 2, "keys": ["room.a"]}, [6, 8]),
        ({"last": 99, "keys": "room.a|nothing.#"}, [0, 2, 4, 6, 8]),
        ({"after": 0, "keys": ["*.a", "room.a"]}, [0, 2, 4, 6, 8]),
        ({"since": "2001-01-01T00:00:00+02:00", "keys": ["room.*"]}, range(10)),
    ],
)
def test_history_runs_into_live_messages(chat, broker, wire, connect, codec, fields, history):
    listener = connect(broker, codec)
    listener.subscribe("chat", **fields)
    wire.publish("live", "room.a")
    assert listener.contents(len(history) + 1) == [*history, "live"]
    assert listener.settle() == [] == list(listener.errors)


def test_the_position_is_where_to_resume(chat, broker, wire, connect):
    assert wire.subscribe("chat", last=2) == {"position": chat[7], "stream": True}
    assert connect(broker).subscribe("chat") == {"position": chat[-1], "stream": True}
    wire.publish("meanwhile", "room.b")
    (later := connect(broker)).subscribe("chat", after=chat[-1])
    assert later.contents(1) == ["meanwhile"]


def test_since_starts_at_a_message_s_own_date(chat, wire):
    eventually(
        lambda: wire.publish("filler", "room.a") and len({m["date"] for m in wire.command("peek", queue="chat")}) > 9
    )
    everything = wire.command("history", queue="chat", limit=10_000)
    date = everything[len(everything) // 2]["date"]
    wire.subscribe("chat", since=date)
    wanted = [message["id"] for message in everything if message["date"] >= date]
    assert [message["id"] for message in wire.take(len(wanted))] == wanted


def test_history_pages_back(chat, wire):
    page = wire.command("history", queue="chat", keys=["room.b"], limit=2)
    assert contents(page) == [7, 9]
    assert contents(wire.command("history", queue="chat", keys="room.b", before=page[0]["id"])) == [1, 3, 5]
    assert wire.command("history", queue="chat", before=chat[0]) == []


def test_one_connection_holds_many_subscriptions(chat, wire):
    for label, key in (("a", "room.a"), ("b", "room.b"), ("all", "#")):
        wire.subscribe("chat", keys=[key], subscription=label)
    wire.publish(1, "room.a")
    assert sorted(message["subscription"] for message in wire.take(2)) == ["a", "all"]
    wire.request({"type": 6, "extend": "chat", "subscription": "all"})
    wire.request({"type": 6, "extend": "chat", "subscription": ""})
    wire.publish(2, "room.b")
    assert (wire.receive()["subscription"], wire.queue("chat")["subscribers"]) == ("b", 2)
    wire.command("delete", queue="chat")
    assert {(error["queue"], error["subscription"]) for error in (wire.error(), wire.error())} == {
        ("chat", "a"),
        ("chat", "b"),
    }


def test_an_unsubscribe_with_no_label_ends_them_all(chat, wire):
    wire.subscribe("chat")
    wire.subscribe("chat", subscription="a")
    wire.request({"type": 6, "extend": "chat"})
    assert wire.queue("chat")["subscribers"] == 0


def test_listeners_who_share_frames_each_get_their_own_label_and_keys(chat, broker, wire, connect):
    asked = [("x", ["room.a", "room.b"]), ("x", ["room.a", "room.c"]), ("y", ["room.a", "room.b"])]
    listeners = [connect(broker) for _ in asked]
    for listener, (label, patterns) in zip(listeners, asked):
        listener.subscribe("chat", keys=patterns, subscription=label)
    wire.send([{"type": 1, "extend": f"room.{room}", "content": room} for room in "azbc"])
    got = [[(message["subscription"], message["content"]) for message in one.take(2)] for one in listeners]
    assert got == [[("x", "a"), ("x", "b")], [("x", "a"), ("x", "c")], [("y", "a"), ("y", "b")]]


def test_a_listener_is_told_its_position_while_others_messages_pass(chat, broker, wire, connect):
    (quiet := connect(broker)).subscribe("chat", keys=["room.quiet"], progress=True)
    wire.publish("for others", "room.a")
    [last] = wire.command("history", queue="chat", limit=1)
    eventually(lambda: quiet.error() == {"type": 5, "subscription": "chat", "content": {"position": last["id"]}})


def test_a_listener_that_reads_nothing_holds_nobody_back(start, connect):
    broker = start(max_memory=2**20, max_lag=1000)
    (wire := connect(broker)).declare("s", retain=3600)
    stalled = bare_socket(broker)
    stalled.sendall(client_frame(b'{"type":0,"extend":"s","ref":1}'))
    read_until(stalled, b"position")
    with Producer(broker.url) as producer:
        producer.send_many([f"<{number}>".ljust(2000) for number in range(5000)], "s")
    assert wire.command("overview")["memory"] < 2 * 2**20
    assert read_until(stalled, b"<4999>").count(b'"content":"<') == 5000
    stalled.close()


def test_a_rare_key_is_found_through_the_stored_index_after_a_restart(monkeypatch, tmp_path, connect):
    monkeypatch.setattr(keys, "BLOCK_WEIGHT", 300_000)
    config = {"storage": str(tmp_path), "min_free_disk": 0, "queues": {"s": {"retain": 3600, "bindings": ["#"]}}}
    with Broker(config) as broker, Producer(broker.url) as producer:
        for number in range(40_000):
            producer.send(number, "user.ada.mail" if number % 9000 == 5 else f"user.{number % 700}", wait=False)
        producer.flush()
        assert len(connect(broker).command("history", queue="s", keys="user.ada.#")) == 5
    with Broker(config) as broker:
        (wire := connect(broker)).subscribe("s", keys="user.ada.#", last=4)
        assert wire.contents(4) == [9005, 18005, 27005, 36005]
        assert wire.command("overview")["memory"] < 2 * 2**20, "it read far more than those four"


TOMORROW = (datetime.now(UTC) + timedelta(1)).isoformat()


@pytest.mark.parametrize(
    ("queue", "fields", "words"),
    [
        ("chat", {"after": 2**52}, "bad_frame.*past the end.*0 for its oldest"),
        ("chat", {"since": TOMORROW}, "bad_frame.*past the end.*clocks"),
        ("chat", {"since": "yesterday"}, "bad_frame.*ISO 8601.*'yesterday'"),
        ("chat", {"since": "2027-01-02T10:00"}, "bad_frame.*offset"),
        ("chat", {"since": 1700000000}, "bad_frame.*ISO 8601"),
        ("chat", {"after": "7"}, "bad_frame.*no quotes"),
        ("chat", {"last": -1}, "bad_frame.*number of messages"),
        ("chat", {"after": 0, "last": 5}, "bad_frame.*`after` and `last`. Keep one"),
        ("chat", {"keys": []}, "bad_frame.*Leave it out"),
        ("chat", {"keys": ["k"] * 257}, "too_large.*256"),
        ("chat", {"keys": ["k" * 256]}, "too_large.*max_name"),
        ("chat", {"ack": True}, "conflict.*`source` 'chat'"),
        ("chat", {"bindings": ["k"]}, "conflict.*`keys`"),
        (["chat", "plain"], {"last": 1}, "bad_frame.*each apart"),
        ("plain", {"keys": ["k"]}, "conflict.*`keys`.* needs a stream.*without `retain`"),
        ("plain", {"last": 1}, "conflict.*needs a stream"),
        ("plain", {"ack": True, "subscription": "a"}, "bad_frame.*labels a listener"),
        ("missing", {"keys": ["k"]}, "not_found.*Declare it, with `retain`"),
        ("missing", {"after": 0, "progress": True}, "not_found.*Declare it"),
        ("new", {"source": "missing"}, "not_found.*no stream 'missing'"),
        ("new", {"source": "plain"}, "conflict.*`source` needs a stream"),
        ("new", {"source": "chat", "after": 2**52}, "bad_frame.*past the end"),
        ("new", {"source": "chat", "bindings": ["k"]}, "conflict.*no bindings"),
        ("plain", {"source": "chat"}, "conflict.*no `source`"),
    ],
)
def test_a_bad_subscribe_is_told_the_cause_and_makes_nothing(wire, queue, fields, words):
    wire.declare("chat", retain=60)
    wire.declare("plain")
    with pytest.raises(Error, match=words):
        wire.subscribe(queue, **fields)
    found = {one["name"]: one["subscribers"] for one in wire.command("queues")}
    assert found == {"chat": 0, "plain": 0, "dead-letter": 0}


def test_listeners_keys_are_bounded(start, connect):
    (wire := connect(start(max_bindings=3))).declare("s", retain=60)
    wire.subscribe("s", keys=["a", "b"], subscription="1")
    with pytest.raises(Error, match="limit_reached.*max_bindings"):
        wire.subscribe("s", keys=["c", "d"], subscription="2")
    wire.request({"type": 6, "extend": [], "subscription": "1"})
    wire.subscribe("s", keys=["c", "d"], subscription="2")
