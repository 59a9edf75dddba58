import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from websockets.frames import Close, Opcode

from hanmq.protocol import hanmq_pb2 as pb
from tests.fuzzing.targets import AMQP_STEPS, HTTP_STEPS, PROBE, Harness
from tests.support.wire import HANDSHAKE, client_frame

words = st.sampled_from(["q", "#", "", "declare", "peek", "auth", "queue", "base64", "bindings", "exchange", "headers"])
leaves = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text() | words
)
values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner), max_leaves=6)
fields = st.sampled_from(
    ["date", "headers", "exchange", "ttl", "delay", "encoding", "ack", "prefetch", "bindings", "error", "typ", "x"]
)
envelopes = st.builds(
    lambda usual, more: usual | more,
    st.fixed_dictionaries(
        {"type": st.integers(0, 8), "extend": words | values, "ref": values}, optional={"content": values}
    ),
    st.dictionaries(fields, values, max_size=2),
)


@pytest.fixture(scope="module")
def harness():
    harness = Harness()
    yield harness
    harness.close()


def chunked(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]


def close_code(frames):
    assert frames[-1].opcode is Opcode.CLOSE
    return Close.parse(frames[-1].data).code


@given(envelopes | st.lists(envelopes | values, max_size=4))
def test_every_json_request_with_a_ref_is_answered_once(harness, request_):
    harness.json(json.dumps(request_).encode())


def test_of_a_repeated_ref_the_last_counts(harness):
    harness.json(b'[{"type":6,"extend":[],"ref":{},"ref":1},{"type":6,"extend":[],"ref":2}]')


@given(
    st.lists(st.tuples(words, st.binary(max_size=6) | values.map(lambda v: json.dumps(v).encode()), st.integers(0, 3))),
    st.lists(st.sampled_from([b"", b"{}", b"1", b"{"]), max_size=2),
    st.floats(),
    st.binary(max_size=4),
)
def test_every_binary_request_with_a_ref_is_answered_once(harness, messages, headers, ttl, junk):
    keys, contents, kinds = zip(*messages) if messages else ((), (), ())
    batch = pb.Batch(keys=keys, contents=contents, kinds=bytes(kinds), headers=headers)
    for frame in (pb.Publish(batch=batch, ref=1), pb.Publish(batch=batch, ref=1, ttl=ttl)):
        data = pb.Frame(publish=frame).SerializeToString()
        harness.binary(data)
        harness.binary(data + junk)


@given(st.binary(max_size=60))
@example(b"\xff" + HANDSHAKE.replace(b"Upgrade: websocket", b"Upgrade: a\r\nUpgrade: b") + PROBE)
@example(b"\xffGET / HTTP/1.1\r\nHost: localhost\r\n\r\n" + client_frame(b"", 3))
@example(b"\xffGET / HTTP/1.1\r\nHost: localhost\r\n\r\n" + client_frame(b"", length=2**40))
def test_any_bytes_leave_the_broker_serving(harness, data):
    harness.websocket(data)
    assert harness.answers(b"") == []


@given(st.text(max_size=20), st.sets(st.integers(0, 60)), st.binary(max_size=125), st.integers(1, 99))
def test_fragments_may_split_anywhere_with_pings_between_them(harness, ref, cuts, ping, read_size):
    data = json.dumps({"ref": ref, "type": 6, "extend": []}, ensure_ascii=False).encode()
    edges = [0, *sorted(cuts), 999]
    parts = [data[start:end] for start, end in zip(edges, edges[1:])]  # noqa: RUF007
    frames = [client_frame(part, 0 if at else 1, fin=at == len(parts) - 1) for at, part in enumerate(parts)]
    replies = harness.converse(chunked(client_frame(ping, 9).join(frames), read_size))
    assert [reply.data for reply in replies if reply.opcode is Opcode.PONG] == [ping] * len(cuts)
    assert [json.loads(reply.data)["ref"] for reply in replies if reply.opcode is Opcode.TEXT] == [ref]


@given(st.text(max_size=5), st.sampled_from([b"\xff", b"\xc0\x80", b"\xed\xa0\x80", b"\xe6\xb1"]), st.integers(0, 9))
def test_text_that_is_not_utf8_closes_with_1007_and_nothing_after_it_is_served(harness, good, bad, cut):
    data = good.encode() + bad
    for frames in (client_frame(data), client_frame(data[:cut], fin=False) + client_frame(data[cut:], 0)):
        replies = harness.converse([frames + PROBE])
        assert (len(replies), close_code(replies)) == (1, 1007)


@pytest.mark.parametrize(
    "frames",
    [
        client_frame(b"x", 0),
        client_frame(b"x", fin=False) + client_frame(b"y"),
        client_frame(b"", 9, fin=False),
        client_frame(b"x" * 126, 9),
        client_frame(b"", 3),
        client_frame(b"", 0x41),
        b"\x81\x01x",
        client_frame(b"\x03", 8),
        client_frame((1005).to_bytes(2), 8),
    ],
)
def test_a_breach_of_rfc_6455_closes_with_1002(harness, frames):
    assert close_code(harness.converse([frames, PROBE])) == 1002


@given(st.sampled_from([1000, 1001, 1011]) | st.integers(3000, 4999), st.text(max_size=20), st.integers(1, 99))
def test_a_close_is_echoed_and_nothing_after_it_is_served(harness, code, reason, read_size):
    before = client_frame(b'{"type":6,"extend":[],"ref":1}')
    replies = harness.converse(chunked(before + client_frame(code.to_bytes(2) + reason.encode(), 8) + PROBE, read_size))
    assert (len(replies), json.loads(replies[0].data)["ref"], close_code(replies)) == (2, 1, code)


def test_fragments_count_together_against_the_frame_limit(harness):
    part = b"x" * 40_000
    replies = harness.converse([client_frame(part, fin=False), client_frame(part, 0)])
    assert (json.loads(replies[0].data)["extend"], close_code(replies)) == ("too_large", 1009)


@pytest.mark.parametrize(("target", "steps"), [("amqp", AMQP_STEPS), ("http", HTTP_STEPS)], ids=["amqp", "http"])
@given(data=st.data())
def test_steps_in_any_order_with_bytes_changed_leave_the_broker_serving(harness, target, steps, data):
    sent = bytearray(b"".join([b"\xff", *steps[:3], *data.draw(st.lists(st.sampled_from(steps), max_size=12))]))
    for at, byte in data.draw(st.dictionaries(st.integers(0, len(sent) - 1), st.integers(0, 255), max_size=2)).items():
        sent[at] = byte
    getattr(harness, target)(bytes(sent))
    assert harness.answers(b"") == []
