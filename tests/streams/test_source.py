import pytest

from hanmq.broker.publish import intake
from hanmq.config import ConfigError
from hanmq_client import Producer
from tests.support.waiting import eventually
from tests.support.wire import Error


@pytest.mark.parametrize(("fields", "history"), [({}, []), ({"after": 0}, [0, 2, 4, 6, 8]), ({"last": 2}, [6, 8])])
def test_it_is_an_ordinary_queue_that_starts_where_it_was_told(chat, wire, fields, history):
    wire.subscribe("mine", ack=True, source="chat", keys=["room.a"], **fields)
    wire.publish("other", "room.b")
    assert (wire.publish("live", "room.a"), wire.publish("lost", "mine")) == (1, 0)
    *earlier, live = wire.take(len(history) + 1)
    assert [message["content"] for message in earlier] == history
    wire.nack(live, delay=0)
    again = wire.receive()
    assert again == live | {"attempt": 2}
    wire.nack(again, requeue=False)
    assert {letter["content"] for letter in wire.dead_letters(2)} == {"lost", "live"}


def test_keys_and_start_apply_once(chat, broker, wire, connect):
    wire.declare("mine", source="chat", keys="room.a", last=1)
    for fields in ({}, {"source": "chat"}, {"source": "chat", "keys": ["room.a"], "after": 0}):
        wire.subscribe("mine", ack=True, **fields)
    assert (wire.contents(1), wire.settle()) == ([8], [])
    with pytest.raises(Error, match="conflict.*made with the `keys`.*room.a"):
        wire.subscribe("mine", ack=True, source="chat", keys=["room.b"])
    with pytest.raises(Error, match="conflict.*no bindings"):
        wire.command("bind", queue="mine", bindings=["k"])
    settings = wire.queue("mine")["settings"]
    assert (settings["source"], settings["keys"], settings["bindings"]) == ("chat", ["room.a"], [])


@pytest.mark.parametrize("limit", ["max_messages", "max_bytes"])
def test_a_stream_keeps_what_such_a_queue_has_yet_to_take(monkeypatch, wire, limit):
    monkeypatch.setattr(intake, "ROOM_WAIT", 0.2)
    wire.declare("s", retain=0.01, **{limit: 3})
    wire.declare("slow", source="s", **{limit: 2})
    for number in range(5):
        wire.publish(number, "s")
    with pytest.raises(Error, match=f"queue_full.*'s'.*{limit} is 3.*'slow'"):
        wire.publish(5, "s")
    for command in ("purge", "delete"):
        with pytest.raises(Error, match="conflict.*source of 'slow'"):
            wire.command(command, queue="s")
    assert (wire.depth("slow"), wire.queue("slow")["behind"] >= 0.2) == (2, True)
    wire.subscribe("slow", ack=True)
    for number in range(5):
        message = wire.receive()
        assert message["content"] == number
        wire.ack(message)
    eventually(lambda: not wire.depth("s"))
    wire.command("delete", queue="slow")
    wire.command("delete", queue="s")


def test_a_burst_far_larger_than_the_stream_reaches_the_queue_whole(broker, wire):
    wire.declare("s", retain=60, max_messages=500)
    wire.declare("mine", source="s")
    with Producer(broker.url) as producer:
        producer.send_many(range(5000), "s")
    eventually(lambda: wire.depth("mine") == 5000 and wire.depth("s") == 500)


def test_a_start_that_has_been_dropped_is_refused(chat, wire):
    wire.command("purge", queue="chat", limit=5)
    with pytest.raises(Error, match="conflict.*has dropped.*`after` 0"):
        wire.declare("mine", source="chat", after=chat[0])


def test_from_the_file_and_through_kills(serve, connect):
    config = '[queues.mine]\nsource = "s"\nsince = 2001-01-01T00:00:00Z\n[queues.s]\nretain = 600\n'
    broker = serve(config)
    for first in range(0, 300, 100):
        connect(broker).fill("s", range(first, first + 100))
        broker.crash_and_restart()
    (wire := connect(broker)).subscribe("mine", ack=True, prefetch=1000)
    assert (wire.contents(300), wire.settle()) == ([*range(300)], [])
    wire = connect(broker.restart("[queues.s]\nretain = 600\n"))
    assert (wire.command("delete", queue="s"), wire.depth("mine")) == (300, 300)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"queues": {"q": {"source": "s"}}}, "queues.q.*no stream 's'"),
        ({"queues": {"q": {"keys": ["k"]}}}, "queues.q.*Name a stream as `source`"),
        ({"queues": {"s": {"retain": 1}, "q": {"source": "s", "bindings": ["k"]}}}, "queues.q.*no bindings"),
        ({"queues": {"s": {"retain": 1, "prepare": "os:getcwd"}}}, "queues.s.*no `prepare`"),
        ({"templates": {"q": {"source": "s"}}}, "templates.q.*no `source`"),
    ],
)
def test_a_bad_table_names_its_fault(start, config, words):
    with pytest.raises(ConfigError, match=words):
        start(**config)
