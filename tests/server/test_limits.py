"""Each limit, just below and just above, on a broker with capped memory and with a bystander."""

import json
import resource
import threading
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from hanmq.protocol import hanmq_pb2 as pb
from tests.support.served import Served
from tests.support.waiting import eventually
from tests.support.wire import HANDSHAKE, Error, Wire, bare_socket, client_frame, read_until

MIB = 2**20
SUBSCRIBE = client_frame(b'{"type":0,"extend":"flood"}')


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    config = 'storage = "memory"\nunroutable = "drop"\nhandshake_timeout = 1\nkeepalive = 1'
    served = Served(tmp_path_factory.mktemp("capped"), config).start()
    resource.prlimit(served.process.pid, resource.RLIMIT_DATA, (700 * MIB, 700 * MIB))
    yield served
    served.kill()


@pytest.fixture
def broker(capped):
    bystander, done, passed = Wire(capped.url), threading.Event(), []
    bystander.subscribe("bystander")

    def flow():
        while not done.wait(0.01):
            bystander.publish(len(passed), "bystander")
            passed.append(bystander.receive()["content"])

    (thread := threading.Thread(target=flow)).start()
    yield capped
    so_far = len(passed)
    try:
        eventually(lambda: len(passed) > so_far)
    finally:
        done.set()
        thread.join()
    bystander.close()
    assert passed == list(range(len(passed)))


def nested(depth):
    return json.loads("[" * depth + '"[{\\\\\\"["' + "]" * depth)


@pytest.mark.parametrize(
    ("setting", "limit", "publish"),
    [
        ("max_content", 16 * MIB, lambda wire, n: wire.publish("é" + "x" * (n - 2), "k")),
        ("max_content", 16 * MIB, lambda wire, n: wire.publish(bytes(n), "k")),
        ("max_name", 255, lambda wire, n: wire.publish(1, "汉" + "x" * (n - 3))),
        ("max_name", 255, lambda wire, n: wire.subscribe("汉" + "x" * (n - 3))),
        ("max_name", 255, lambda wire, n: wire.subscribe("q", bindings=["x" * n])),
        ("max_name", 255, lambda wire, n: wire.command("declare", exchange="x" * n)),
        ("max_headers", 65536, lambda wire, n: wire.publish(1, "k", headers={"h": "x" * (n - len('{"h": ""}'))})),
        ("max_nesting", 128, lambda wire, n: wire.publish(nested(n), "k")),
        ("max_nesting", 128, lambda wire, n: wire.publish(1, "k", headers={"h": nested(n - 1)})),
    ],
)
def test_limits_on_a_request(broker, connect, codec, setting, limit, publish):
    wire = connect(broker, codec)
    publish(wire, limit)
    with pytest.raises(Error, match=rf"too_large.*{limit} \({setting}\)"):
        publish(wire, limit + 1)
    publish(wire, 20)


def test_nesting_far_past_the_limit(wire):
    wire.send('{"type":1,"extend":"k","content":' + "[" * 10**6 + "]" * 10**6 + "}")
    assert "max_nesting" in wire.error()["content"]


def test_a_frame(wire):
    for ref, size in enumerate((32 * MIB, 32 * MIB + 1)):
        with suppress(ConnectionClosed):
            wire.send(json.dumps({"type": 6, "extend": [], "ref": ref}).ljust(size))
        assert ref or wire.answer(0) is None
    assert f"{32 * MIB} (max_frame)" in wire.error()["content"]
    with pytest.raises(ConnectionClosed, match="1009"):
        wire.raw()


def test_a_frame_is_refused_by_its_header_alone(broker):
    with bare_socket(broker) as sock:
        sock.sendall(client_frame(b"", length=2**60))
        assert b"max_frame" in read_until(sock)


def test_messages_in_a_frame(broker, connect):
    wire = connect(broker, "protobuf")
    for count, fits in ((100_000, True), (100_001, False)):
        wire.send([{"type": 2, "extend": "q", "content": 1}] * count)
        batch = pb.Batch(keys=["k"] * count, contents=[b""] * count, kinds=bytes(count))
        wire.send(pb.Frame(publish=pb.Publish(batch=batch)).SerializeToString())
        wire.settle()
        assert sum("(max_batch)" in error["content"] for error in wire.errors) == (0 if fits else 2)


@pytest.mark.parametrize("filler", ["1,", "{},", "[],"])
def test_a_frame_of_millions_of_bad_envelopes_gets_one_error(wire, filler):
    wire.send("[" + filler * (30 * MIB // len(filler)) + "1]")
    wire.settle()
    assert len(wire.errors) == 1


@pytest.mark.parametrize(
    "frame",
    [
        lambda filler: '{"type":7,"extend":"queues","content":{"x":[' + filler + "]}}",
        lambda filler: '{"type":0,"extend":"q","bindings":[' + filler + "]}",
        lambda filler: '{"type":0,"extend":[' + filler.replace("[],", '"ab",', 10**6) + "]}",
        lambda filler: '{"type":2,"extend":"q","content":[' + filler.replace("[]", "77") + "]}",
    ],
)
def test_a_huge_request_that_is_no_publish_is_refused_without_being_built(wire, frame):
    wire.send(frame("[]," * 9_000_000 + "[]"))
    assert wire.error()["extend"] == "too_large"


@pytest.mark.parametrize(
    "sent", [b"", HANDSHAKE[:30], b"\x16\x03\x01\n" * 9, HANDSHAKE[:-2] + b"X: y\r\n" * 999], ids=len
)
def test_a_handshake_that_never_ends_is_dropped(broker, sent):
    with bare_socket(broker, handshake=False) as sock:
        sock.sendall(sent)
        assert b" 101 " not in read_until(sock)


def test_half_a_frame_is_dropped_by_the_keepalive(broker):
    with bare_socket(broker) as sock:
        sock.sendall(client_frame(b"x" * 100, length=30 * MIB))
        assert set(read_until(sock)) == {0x89, 0}


@pytest.mark.parametrize(
    "request_", [client_frame(b'{"type":6,"extend":[],"ref":"%s"}' % (b"r" * 9000)), client_frame(b"p" * 125, 9)]
)
def test_a_client_that_never_reads_its_replies_is_held_back_and_dropped(broker, request_):
    before, sent = broker.resident, 0
    with bare_socket(broker) as sock, pytest.raises(ConnectionError):
        while sent < 200 * MIB:
            sock.sendall(request_ * 100)
            sent += len(request_) * 100
            assert broker.resident < before + 40 * MIB


def test_a_listener_that_never_reads_is_dropped_though_it_keeps_writing(broker, wire):
    with bare_socket(broker) as sock:
        sock.sendall(SUBSCRIBE)
        eventually(lambda: wire.queue("flood"))
        wire.fill("flood", ["x" * MIB] * 20)

        def dropped():
            with suppress(OSError):
                sock.sendall(client_frame(b"", 10))
            return not wire.queue("flood")["subscribers"]

        eventually(dropped)


def test_the_number_of_queues_and_bindings(start, connect):
    wire = connect(start(max_queues=3, max_bindings=4))
    wire.subscribe(["a", "b", "c"], bindings=["one"])
    for make in (wire.subscribe, wire.declare):
        with pytest.raises(Error, match=r"limit_reached.*3 queues \(max_queues\)"):
            make("d")
    with pytest.raises(Error, match=r"limit_reached.*4 bindings \(max_bindings\)"):
        wire.subscribe(["a", "b"], bindings=["two"])
    wire.subscribe("a", bindings=["two"])
    assert wire.publish(1, "two") == 1


def test_the_number_of_connections(start, connect):
    broker = start(max_connections=3)
    wires = [connect(broker) for _ in range(3)]
    with pytest.raises(InvalidStatus, match="503") as refusal:
        connect(broker)
    assert b"3 connections (max_connections)" in refusal.value.response.body
    wires.pop().close()
    eventually(lambda: len(broker._server.site.sockets) == 2)
    assert len(connect(broker).command("connections")) == 3


def test_before_a_token_frames_are_small_and_time_is_short(start, connect):
    broker = start(token="t", auth_timeout=0.5)
    auth = json.dumps({"type": 7, "extend": "auth", "content": {"token": "t"}, "ref": "in"})
    fits, too_big, silent = (connect(broker) for _ in range(3))
    fits.send(auth.ljust(65536))
    too_big.send(auth.ljust(65537))
    assert fits.answer("in")["admin"]
    assert "65536 (max_frame_before_auth)" in too_big.error()["content"]
    assert "auth_timeout" in silent.error()["content"]
    assert fits.publish("x" * 100_000, "k") == 0


def test_below_min_free_disk_publishes_fail_and_the_rest_goes_on(serve, connect):
    served = serve("[queues.q]")
    connect(served).publish("stored", "q")
    served.env = {"HANMQ_MIN_FREE_DISK": str(2**60)}
    wire = connect(served.restart())
    with pytest.raises(Error, match="storage_full.*min_free_disk"):
        wire.publish("refused", "q")
    wire.subscribe("q", ack=True)
    wire.ack(wire.receive())
    wire.subscribe("volatile")
    assert wire.publish(1, "volatile") == 1
    assert connect(served.restart()).depth("q") == 0


def test_the_open_file_limit_is_raised_and_a_low_one_is_reported(serve):
    served = serve(wrapper=["prlimit", "--nofile=100:2000"])
    assert resource.prlimit(served.process.pid, resource.RLIMIT_NOFILE) == (2000, 2000)
    assert served.events("open_file_limit_low")[0]["open_files"] == 2000


def test_a_stop_does_not_wait_for_a_subscriber_that_reads_nothing(serve, connect):
    served = serve("shutdown_timeout = 1")
    wire = connect(served)
    with bare_socket(served) as sock:
        sock.sendall(SUBSCRIBE)
        eventually(lambda: wire.queue("flood"))
        wire.fill("flood", ["x" * MIB] * 20)
        assert served.stop() == 0
