"""Each fault closes its channel or its connection with the right code, and others carry on."""

import pytest
from pika import frame
from pika.spec import Basic, Channel, Connection, Exchange, Queue, Tx

from hanmq.testing import Broker
from tests.support.amqp import GREETING, Amqp, Closed, header_frame, publish_frames, raw_frame
from tests.support.waiting import eventually
from tests.support.wire import bare_socket, read_until


def method(one, channel=1):
    return frame.Method(channel, one).marshal()


def nested(depth):
    table = b""
    for _ in range(depth):
        table = b"\1aF" + len(table).to_bytes(4) + table
    return len(table).to_bytes(4) + table


PUBLISH = method(Basic.Publish(0, "", "q"))
FAULTS = {
    "connection 501.*0xCE": PUBLISH[:-1] + b"\0",
    "connection 501.*frame_max": b"\3\0\1\xff\xff\xff\xff",
    "connection 501.*type 9": raw_frame(9, 1, b""),
    "connection 501.*type 8": raw_frame(8, 1, b""),
    "connection 501.*too short for queue.declare": raw_frame(1, 1, b"\0\x32\0\x0a\0\0\x09q"),
    "connection 501.*too long": raw_frame(1, 1, b"\0\x5a\0\x0a!"),
    "connection 501.*flags": PUBLISH + header_frame(1, 0, b"\x80\0\x09x"),
    "connection 501.*longer than": PUBLISH + header_frame(1, 1) + raw_frame(3, 1, b"ab"),
    "connection 502.*unknown type": publish_frames(1, "", "q", raw=b"\x20\0\0\0\0\3\1a?"),
    "connection 502.*middle": publish_frames(1, "", "q", raw=b"\x20\0\0\0\0\4\1aS\xff"),
    "connection 503.*basic.deliver": method(Basic.Deliver("c", 1, False, "", "")),
    "connection 503.*connection.open": method(Connection.Open("/"), 0),
    "connection 504.*second": method(Channel.Open()),
    "connection 504.*channel 5": method(Queue.Declare(0, "q"), 5),
    "connection 505.*expected a method, got a content body": raw_frame(3, 1, b"x"),
    "connection 505.*expected a content header": PUBLISH + PUBLISH,
    "connection 530.*channel_max": method(Channel.Open(), 11),
    "connection 530.*consumer tag": method(Basic.Consume(0, "q", "c")) * 2,
    "connection 540 NOT_IMPLEMENTED - immediate=true": method(Basic.Publish(0, "", "q", False, True)),
    "connection 540.*no method 60.99": raw_frame(1, 1, b"\0\x3c\0\x63"),
    "connection 540.*prefetch_size": method(Basic.Qos(1, 1)),
    "channel 406.*max_content": PUBLISH + header_frame(1, 2**62),
    "channel 406.*max_nesting": publish_frames(1, "", "q", raw=b"\x20\0" + nested(5000)),
    "channel 406.*nested": raw_frame(1, 1, b"\0\x32\0\x0a\0\0\1q\0" + nested(5000)),
    "channel 406.*max_headers": publish_frames(1, "", "q", headers={"h": "x" * 70_000}),
    "channel 406.*not UTF-8": raw_frame(1, 1, b"\0\x3c\0\x28\0\0\0\1\xff\0"),
    "channel 406.*expiration": publish_frames(1, "", "q", expiration="-1"),
    "channel 406.*user_id": publish_frames(1, "", "q", user_id="somebody"),
    "channel 406.*CC": publish_frames(1, "", "q", headers={"CC": "q"}),
    "channel 406.*delivery tag 7": method(Basic.Ack(7)),
    "channel 406.*confirm to tx": method(Tx.Select()),
    "channel 406.*exchange type": method(Exchange.Declare(0, "x", "x-consistent-hash")),
    "channel 406.*is a stream": method(Basic.Consume(0, "stream")),
    "channel 404.*no exchange": publish_frames(1, "", "q", "missing"),
}


@pytest.fixture(scope="module")
def broker():
    with Broker({"queues": {"q": {}, "stream": {"retain": 9}}, "max_frame": 200_000, "max_content": 100_000}) as broker:
        yield broker


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named_and_what_came_before_it_is_kept(broker, amqp, words):
    client, other = amqp(broker, channel_max=10), amqp(broker).channel()
    channel, second = client.channel(), client.channel()
    client.socket.sendall(publish_frames(1, "before", "q") + FAULTS[words])
    with pytest.raises(Closed, match=words) as closed:
        channel.wait()
    if not closed.value.whole:
        second.settle()
    assert eventually(lambda: other.drain("q")) == ["before"]


def test_a_frame_is_held_to_the_size_agreed_and_deliveries_too(broker, amqp):
    channel = (client := amqp(broker, frame_max=4096)).channel()
    channel.publish("x" * 50_000, "q")
    client.send(1, Basic.Get(0, "q", True))
    sizes = [len(client._read_frame()) for _ in range(15)]
    assert max(sizes) == 4096
    client.socket.sendall(publish_frames(1, "", "q", headers={"h": "x" * 5000}))
    with pytest.raises(Closed, match="501"):
        channel.wait()


@pytest.mark.parametrize(
    ("body", "headers"), [("x" * 99_000, None), ("", {"BCC": ["k" * 250] * 250})], ids=["body", "BCC"]
)
def test_unfinished_messages_and_transactions_are_bounded(broker, amqp, body, headers):
    channel = amqp(broker).channel(confirms=False)
    channel.call(Tx.Select())
    for _ in range(5):
        channel.publish(body, "q", headers=headers)
    with pytest.raises(Closed, match="406.*max_frame"):
        channel.call(Tx.Commit())
    assert channel.open().count("q") == 0


@pytest.mark.parametrize("greeting", [b"AMQP\0\1\0\0", b"AMQP\3\1\0\0", b"AMQP\1\1\x08\0"])
def test_another_version_is_told_which_is_spoken(broker, greeting):
    with bare_socket(broker, handshake=False) as sock:
        for byte in greeting:
            sock.sendall(bytes([byte]))
        assert read_until(sock) == GREETING


@pytest.mark.parametrize(
    ("sent", "words"),
    [(b"", b"HanMQ"), (method(Channel.Open()), b"expected connection.start-ok"), (b"\1\0\0\0\1\0\0", b"frame_max")],
)
def test_a_bad_or_endless_handshake_is_ended(start, sent, words):
    with bare_socket(start(handshake_timeout=10 if sent else 1), handshake=False) as sock:
        sock.sendall(GREETING + sent)
        assert words in read_until(sock, words if sent else None)


@pytest.mark.parametrize("options", [{"vhost": "other"}, {"frame_max": 100}], ids=str)
def test_terms_that_cannot_be_met_are_not_allowed(broker, options):
    with pytest.raises(Closed, match="connection 530"):
        Amqp(broker.url, **options)


def test_too_many_connections(start, amqp):
    amqp(broker := start(max_connections=1))
    with pytest.raises(Closed, match="530.*max_connections"):
        amqp(broker)


def test_a_silent_client_gets_heartbeats_and_then_loses_what_it_held(broker, amqp):
    channel = (silent := amqp(broker, heartbeat=1)).channel()
    channel.publish("held", "q")
    channel.get("q")
    with pytest.raises(ConnectionError):
        channel.wait()
    assert silent.heartbeats >= 2
    assert amqp(broker).channel().drain("q") == ["held"]
