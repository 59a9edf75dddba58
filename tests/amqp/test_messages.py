"""What a message carries, within AMQP and between protocols, and what becomes of one that cannot be stored."""

import ssl
import struct
from threading import Event

import pika
import pytest
import trustme
from pika.spec import Basic, Connection, Tx

from hanmq.storage import StorageFull
from hanmq.storage.sqlite import SQLiteStore
from hanmq_client import Producer
from tests.support.amqp import Closed, publish_frames
from tests.support.served import metric
from tests.support.waiting import eventually

REPLY_TO = "amq.rabbitmq.reply-to"
EVERY_TYPE = {
    "t": (b"t\1", True), "b": (b"b\xff", -1), "u": (b"u\xff\xff", 65535), "l": (b"l" + b"\x7f" * 8, 0x7F7F7F7F7F7F7F7F),
    "f": (b"f" + struct.pack("!f", 0.5), 0.5), "d": (b"d" + struct.pack("!d", 0.1), 0.1), "V": (b"V", None),
    "D": (b"D\2\0\0\1\0", "2.56"), "T": (b"T" + (9).to_bytes(8), 9), "S": (b"S\0\0\0\1\xff", "/w=="),
    "x": (b"x\0\0\0\1a", "YQ=="), "A": (b"A\0\0\0\3B\1V", [1, None]), "F": (b"F\0\0\0\3\1aV", {"a": None}),
}  # fmt: skip


def test_properties_pass_byte_for_byte_and_headers_reach_a_websocket(channel, wire):
    table = b"".join(b"\1" + name.encode() + value for name, (value, _) in EVERY_TYPE.items())
    raw = b"\x20\x80" + len(table).to_bytes(4) + table + b"\2id"
    channel.declare("q")
    for _ in range(2):
        assert channel.publish(bytes(range(256)) * 999, "q", raw=raw)
    peeked = wire.command("peek", queue="q")
    assert len(peeked) == 2 and peeked[0]["headers"] == {name: value for name, (_, value) in EVERY_TYPE.items()}
    content = channel.call(Basic.Get(0, "q"), Basic.GetOk).content
    assert (content.raw, content.body) == (raw, bytes(range(256)) * 999)


@pytest.mark.parametrize(
    ("content_type", "body", "content"),
    [
        ("application/json; charset=utf-8", '{"a": 1}\n', {"a": 1}),
        ("text/html", "é", "é"),
        (None, "{}", b"{}"),
        ("application/json", "{not", b"{not"),
        ("text/plain", b"\xff", b"\xff"),
    ],
)
def test_the_content_type_gives_the_kind(channel, wire, content_type, body, content):
    wire.subscribe("page", bindings=["news.#"])
    assert channel.publish(body, "news.a", "amq.topic", content_type=content_type)
    assert wire.receive()["content"] == content


def test_the_kind_gives_the_content_type(channel, wire):
    channel.declare("q")
    for exchange in ("amq.topic", "amq.direct"):
        channel.bind("q", exchange, "k")
    wire.publish({"a": 1}, "k", headers={"n": [1, 2**70, None]}, dedup_id="once")
    wire.publish("text", "k", exchange="amq.direct")
    wire.publish(b"\0", "q", exchange="amq.default")
    first, *others = messages = [channel.get("q") for _ in range(3)]
    assert [(one.exchange, one.content_type) for one in messages] == [
        ("amq.topic", "application/json"), ("amq.direct", "text/plain"), ("", "application/octet-stream"),
    ]  # fmt: skip
    assert (first.headers, first.message_id, first.delivery_mode) == ({"n": [1, str(2**70), None]}, "once", 2)
    assert [one.body for one in others] == [b"text", b"\0"]


def test_what_is_unroutable_is_returned_before_its_confirm_or_dropped_and_counted(broker, channel, wire):
    wire.subscribe("watcher", bindings=["#"], watch=True)
    channel.begin_publish("back", "k", "amq.topic", mandatory=True)
    assert [type(channel.wait(Basic.Return, Basic.Ack)) for _ in range(2)] == [Basic.Return, Basic.Ack]
    assert channel.publish("gone", "k", "amq.topic") and channel.publish("no way in", "dead-letter")
    assert (wire.contents(2), wire.depth("dead-letter")) == ([b"back", b"gone"], 0)
    assert metric(broker, "hanmq_unroutable_messages_total") == 3


def test_direct_reply_to(broker, channel, amqp):
    server = amqp(broker).channel()
    server.declare("rpc")
    assert channel.declare(REPLY_TO, passive=True).consumer_count == 1
    with pytest.raises(Closed, match="406.*reply consumer"):
        channel.publish("too soon", "rpc", reply_to=REPLY_TO)
    tag = channel.open().consume(REPLY_TO, no_ack=True)
    channel.publish("ask", "rpc", reply_to=REPLY_TO)
    address = server.get("rpc").reply_to
    for body in "ab":
        assert server.publish(body, address, mandatory=True, correlation_id=body)
    assert [(one.body, one.correlation_id) for one in channel.settle()] == [(b"a", "a"), (b"b", "b")]
    channel.call(Basic.Cancel(tag))
    assert server.publish("late", address, mandatory=True) and len(server.take(Basic.Return)) == 1
    with pytest.raises(Closed, match="404"):
        server.declare(address, passive=True)


def test_an_amqp_worker_answers_a_request_from_the_websocket(channel, wire):
    wire.declare("math")
    ref = wire.begin({"type": 1, "extend": "math", "content": [1, 2], "request": True})
    channel.consume("math")
    channel.publish("3", channel.receive().reply_to, content_type="application/json")
    assert wire.answer(ref) == 3


def test_a_publish_that_cannot_be_stored_is_nacked_or_blocks_and_never_vanishes(start, amqp, impatient):
    broker = start(queues={"q": {"max_messages": 2}})
    channel = amqp(broker).channel()
    assert [channel.publish(body, "q") for body in "abc"] == [True, True, False]
    (transacting := amqp(broker).channel(confirms=False)).call(Tx.Select())
    transacting.publish("x", "q")
    with pytest.raises(Closed, match="406.*max_messages"):
        transacting.call(Tx.Commit())
    careless = (client := amqp(broker)).channel(confirms=False)
    careless.publish("d", "q")
    assert "max_messages" in client.wait(0, Connection.Blocked).reason
    for body in "efg":
        careless.publish(body, "q")
    channel.consume("q", no_ack=True)
    assert b"".join(channel.receive().body for _ in range(6)) == b"abdefg"
    client.wait(0, Connection.Unblocked)


def test_a_publish_that_waits_for_room_is_not_overtaken_by_one_that_would_fit(start, amqp, impatient):
    broker = start(queues={"q": {"max_bytes": 10}})
    (channel := amqp(broker).channel()).publish("12345678", "q")
    careless = (client := amqp(broker)).channel(confirms=False)
    client.socket.sendall(publish_frames(1, "large", "q") + publish_frames(1, "a", "q"))
    careless.publish("b", "q")
    client.wait(0, Connection.Blocked)
    channel.consume("q", no_ack=True)
    assert [channel.receive().body for _ in range(4)] == [b"12345678", b"large", b"a", b"b"]


def test_a_publish_that_the_disk_refuses_is_not_overtaken_by_the_next_commit(start, amqp, impatient, monkeypatch):
    broker, commit, begun, refuse = start(queues={"q": {}}), SQLiteStore.commit, Event(), Event()

    def full_once(store, change):
        if change.grows and not begun.is_set():
            begun.set()
            refuse.wait(20)
            raise StorageFull("The disk is full.")
        commit(store, change)

    monkeypatch.setattr(SQLiteStore, "commit", full_once)
    (channel := amqp(broker).channel()).consume("q", no_ack=True)
    (careless := amqp(broker).channel(confirms=False)).publish("first", "q")
    assert begun.wait(20)
    careless.publish("second", "q")
    careless.send(Basic.Qos(0, 1, False))  # so that the publish does not wait for more to share its sync
    channel.settle()
    refuse.set()
    assert [channel.receive().body for _ in range(2)] == [b"first", b"second"]


def test_a_blocked_publish_is_stored_though_its_client_has_gone(start, amqp, impatient):
    broker = start(queues={"q": {"max_messages": 1}})
    careless = (client := amqp(broker)).channel(confirms=False)
    for body in "ab":
        careless.publish(body, "q")
    client.wait(0, Connection.Blocked)
    client.drop()
    (channel := amqp(broker).channel()).consume("q", no_ack=True)
    assert [channel.receive().body for _ in range(2)] == [b"a", b"b"]


def test_its_connections_show_with_what_they_hold(broker, channel, wire):
    channel.declare("q")
    channel.publish("a", "q")
    channel.get("q")
    row = wire.command("connections")[0]
    assert (row["protocol"], row["name"], row["queues"], row["unacked"]) == ("amqp", "test", ["q"], 1)
    assert metric(broker, 'hanmq_protocol_connections{protocol="amqp"}') == 1
    channel.client.close()
    eventually(lambda: metric(broker, "hanmq_connections") == 1)


def test_it_is_spoken_over_tls(start, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := str(tmp_path / "both.pem"))
    authority.configure_trust(context)
    parameters = pika.URLParameters(start(tls_cert=pem, tls_key=pem, token="a/b@c").amqp_url)
    parameters.ssl_options = pika.SSLOptions(context, "127.0.0.1")
    with pika.Connection(parameters) as connection:
        assert connection.channel().queue_declare("q").method.queue == "q"


def test_the_fixture_gives_a_broker_for_both_protocols(hanmq_broker):
    with pika.Connection(pika.URLParameters(hanmq_broker.amqp_url)) as connection:
        (channel := connection.channel()).queue_declare("q")
        channel.queue_bind("q", "amq.topic", "k")
        with Producer(hanmq_broker.url) as producer:
            producer.send("hello", "k")
        assert channel.basic_get("q")[2] == b"hello"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("hanmq.broker.publish.intake.ROOM_WAIT", 0.01)
    monkeypatch.setattr("hanmq.server.amqp.flights._RETRY_DELAY", 0.01)


def test_what_is_held_back_holds_up_no_other_queue_and_at_last_becomes_dead_letters(
    start, amqp, connect, impatient, monkeypatch
):
    broker = start(queues={"q": {"max_messages": 1}, "other": {}}, max_memory=4 * 2**20)
    (channel := amqp(broker).channel()).publish("first", "q")
    for _ in range(3):
        (client := amqp(broker)).channel(confirms=False).publish(bytes(500_000), "q")
        client.wait(0, Connection.Blocked)
        client.drop()
    assert channel.publish(bytes(300_000), "other")
    (late := amqp(broker).channel(confirms=False)).publish(bytes(900_000), "q")
    with pytest.raises(Closed, match="406.*max_messages"):
        late.wait()
    monkeypatch.setattr("hanmq.server.amqp.flights.ORPHANED_AFTER", 0)
    wire = connect(broker)
    eventually(lambda: wire.depth("dead-letter") == 3)
    channel.drain("q")
    eventually(lambda: wire.command("replay") and wire.depth("q"))


def test_what_can_never_fit_closes_its_channel_and_what_is_retried_dies_once(start, amqp, impatient):
    broker = start(queues={"q": {"max_bytes": 5, "bindings": ["k"]}})
    channel, careless = amqp(broker).channel(), (client := amqp(broker)).channel(confirms=False)
    careless.publish("too long", "q")
    with pytest.raises(Closed, match="406.*never"):
        careless.wait()
    channel.declare("dead")
    dying = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
    channel.declare("small", {"x-max-length": 1, "x-overflow": "reject-publish-dlx", **dying})
    channel.bind("small", "amq.topic", "k")
    channel.publish("first", "k", "amq.topic")
    careless.open().publish("next", "k", "amq.topic")
    client.wait(0, Connection.Blocked)
    channel.get("q", no_ack=True)
    client.wait(0, Connection.Unblocked)
    assert (channel.drain("q"), channel.drain("dead")) == (["next"], ["next"])
