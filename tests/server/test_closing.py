"""How a connection ends, and what that means for the message it held."""

import pytest
from websockets.exceptions import ConnectionClosed

from tests.support.waiting import eventually
from tests.support.wire import bare_socket, client_frame, read_until


@pytest.mark.parametrize(("code", "attempt"), [(1000, 1), (1001, 1), (None, 1), (1011, 2), (1008, 2), (4000, 2)])
def test_only_a_close_that_names_no_fault_is_clean(broker, wire, code, attempt):
    wire.declare("q", require_ack=True)
    wire.publish("held", "q")
    with bare_socket(broker) as sock:
        sock.sendall(client_frame(b'{"type":0,"extend":"q","ack":true}'))
        read_until(sock, b"held")
        sock.sendall(client_frame(code.to_bytes(2) if code else b"", 8))
        read_until(sock)
    wire.subscribe("q", ack=True)
    assert wire.receive()["attempt"] == attempt


def test_a_message_that_makes_its_consumer_raise_runs_out_of_attempts(broker, connect, wire):
    wire.declare("q", require_ack=True, max_attempts=2)
    wire.publish("poison", "q")
    for _ in range(2):
        consumer = connect(broker)
        with pytest.raises(KeyError), consumer.socket:
            consumer.subscribe("q", ack=True)
            raise KeyError(consumer.receive())
    assert wire.dead_letters(1)[0]["content"] == "poison"


def test_a_client_that_the_keepalive_drops_is_logged(serve):
    served = serve("keepalive = 0.1")
    with bare_socket(served):
        [event] = eventually(lambda: served.events("client_dropped"))
    assert event["reason"] == "it answered no ping for 0.3 s (keepalive)"


@pytest.mark.parametrize(
    "sent",
    [
        client_frame(b"x" * 600_000, length=2**24),
        client_frame(b"x", fin=False) + client_frame(b"x" * 999, 0, fin=False) * 99,
    ],
    ids=["unfinished", "fragments"],
)
def test_before_a_token_no_large_frame_is_gathered(start, sent):
    with bare_socket(start(token="t")) as sock:
        sock.sendall(sent)
        assert b"max_frame_before_auth" in read_until(sock)


def test_a_token_lifts_the_limit_on_frames(start, connect):
    broker = start(token="t", max_frame=200_000, max_content=150_000)
    wire = connect(broker)
    wire.command("auth", token="t")
    assert wire.publish("x" * 150_000, "k") == 0
    wire.send(" " * 200_001)
    assert "200000 (max_frame)" in wire.error()["content"]
    with pytest.raises(ConnectionClosed, match="1009"):
        wire.raw()
