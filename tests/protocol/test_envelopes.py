import json
import re

import pytest

from hanmq.protocol import hanmq_pb2 as pb
from tests.support.waiting import eventually
from tests.support.wire import Error

CONTENTS = ["plain", "", 'quote " \\ \n \0', "汉字 🙂", b"\x00\xff", b"", {"a": [1, None]}, 2**70, 0.1, None, False]


def test_the_documented_exchange_of_frames(start, connect):
    wire = connect(start(queues={"China": {"bindings": ["China.*.*"]}}))
    wire.send('{"type":0,"extend":["China"]}')
    wire.send('{"type":1,"content":"hello","extend":"China.daily.com","ref":1}')
    assert wire.raw() == '{"type":5,"ref":1,"content":{"routed":1}}'
    assert re.fullmatch(
        r'{"type":1,"content":"hello","extend":"China.daily.com","date":"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z",'
        r'"queue":"China","id":1,"attempt":1}',
        wire.raw(),
    )


@pytest.mark.parametrize("reader", ["json", "protobuf"])
def test_content_keeps_its_value_and_kind_across_encodings(broker, connect, codec, reader):
    producer, consumer = connect(broker, codec), connect(broker, reader)
    consumer.subscribe("队列", ack=True)
    for content in CONTENTS:
        producer.publish(content, "队列")
    received = consumer.contents(len(CONTENTS))
    assert [(value, type(value)) for value in received] == [(value, type(value)) for value in CONTENTS]


def test_numbers_are_not_rounded(wire):
    wire.subscribe("q")
    wire.send('{"type":1,"extend":"q","content":[1.10,1e999,12345678901234567890123.4567890]}')
    assert '"content":[1.10,1e999,12345678901234567890123.4567890]' in wire.raw()


def test_dates_and_headers_pass_through(broker, connect, codec):
    wire = connect(broker, codec)
    wire.subscribe("q", ack=True)
    dates = ["Sat Jan 02 2027", "02/01/27", 1798884000.5, ""]
    for ref in [wire.begin_publish(1, "q", date=date, headers={"é": [1]}) for date in dates]:
        wire.answer(ref)
    wire.publish(2, "q")
    *dated, plain = wire.take(5)
    assert [(m["date"], m["headers"]) for m in dated] == [(date, {"é": [1]}) for date in dates]
    assert "headers" not in plain
    assert plain["date"].endswith("Z")


def test_each_envelope_of_an_array_is_judged_alone(wire):
    wire.subscribe("q")
    good = {"type": 1, "extend": "q"}
    wire.send([{**good, "content": 1, "ref": "a"}, {**good, "contnet": 2, "ref": "b"}, 7, {**good, "content": 3}])
    assert wire.answer("a") == {"routed": 1}
    with pytest.raises(Error, match="Unknown field `contnet`; did you mean `content`"):
        wire.answer("b")
    assert "JSON object" in wire.error()["content"]
    assert wire.contents(2) == [1, 3]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        ("hello", "not a JSON envelope"),
        ("", "not a JSON envelope"),
        ('{"type":1,"extend":"q","content":1', "truncated"),
        ("{'type':1}", "not a JSON envelope"),
        ('{"extend":"q"}', "`type` must be"),
        ('{"type":9,"extend":"q"}', "`type` must be"),
        ('{"type":"1","extend":"q","content":1}', "`type` must be"),
        ('{"type":1,"extend":"q"}', "`content`"),
        ('{"type":1,"extend":5,"content":1}', "extend"),
        ('{"type":1,"extend":"q","content":1,"ttl":-1}', "ttl"),
        ('{"type":1,"extend":"q","content":1,"prefetch":1}', "`prefetch`"),
        ('{"type":1,"extend":"q","content":1,"headers":[]}', "`headers` must be a JSON object"),
        ('{"type":1,"extend":"q","content":"%","encoding":"base64"}', "base64"),
        ('{"type":1,"extend":"q","content":"\\ud83d"}', "surrogate"),
        ('{"type":0,"extend":"q","prefech":1}', "did you mean `prefetch`"),
        ('{"type":0,"extend":"q","bindings":[{"kee":"a"}]}', "`kee`"),
        ('{"type":0,"extend":""}', "must not be empty"),
        ('{"type":2,"extend":"q","content":"1"}', "content"),
        ('{"type":7,"extend":"queuse"}', "did you mean `queues`"),
        ('{"type":7,"extend":"declare","content":{"queue":"q","tll":1}}', "did you mean `ttl`"),
        ('{"type":7,"extend":"declare","content":{"queue":"q","transfer_size":11}}', "transfer_size"),
        ('{"type":7,"extend":"declare","content":{"queue":"q","prepare":"os:system"}}', "config file"),
        (b"\x01", "subprotocol"),
    ],
)
def test_a_bad_frame_gets_its_cause_and_the_connection_carries_on(start, connect, frame, cause):
    wire = connect(start(storage="memory"))
    wire.send(frame)
    error = wire.error()
    assert error["extend"] == "bad_frame"
    assert cause in error["content"]
    wire.subscribe("q")
    assert wire.publish("fine", "q") == 1


@pytest.mark.parametrize(
    ("batch", "cause"),
    [
        ({"contents": [b"\xff"], "kinds": b"\1"}, "UTF-8"),
        ({"contents": [b'"\xff"'], "kinds": b"\2"}, "UTF-8"),
        ({"contents": [b'1,"id":7'], "kinds": b"\2"}, "not valid JSON"),
        ({"contents": [b""], "kinds": b"\2"}, "not valid JSON"),
        ({"contents": [b"x"], "kinds": b"\3"}, "kind"),
        ({"contents": [], "kinds": b"\0"}, "one length"),
        ({"contents": [b"x"], "kinds": b"\0", "dates": [b"today"]}, "`date`"),
        ({"contents": [b"x"], "kinds": b"\0", "headers": [b"1"]}, "`headers`"),
        ({"contents": [b"x"], "kinds": b"\0", "stamp": b"}"}, "`stamp`"),
    ],
)
def test_binary_content_is_validated_on_entry(start, connect, batch, cause):
    wire = connect(start(storage="memory"), "protobuf")
    wire.subscribe("q")
    wire.send(pb.Frame(publish=pb.Publish(batch=pb.Batch(keys=["q"], **batch), ref=99)).SerializeToString())
    with pytest.raises(Error, match=f"bad_frame.*{cause}"):
        wire.answer(99)
    assert wire.settle() == []


def test_pretty_printed_and_fragmented_frames_mean_the_same(wire):
    wire.subscribe("é")
    text = json.dumps({"type": 1, "extend": "é", "content": {"a": "汉"}}, indent=2, ensure_ascii=False)
    data = f"\r\n {text}\r\n".replace("\n", "\r\n").encode()
    wire.socket.send((data[at : at + 1] for at in range(len(data))), text=True)
    assert wire.contents(1) == [{"a": "汉"}]


def test_scala_clients_work_unchanged(broker, connect):
    subscriber, publisher = connect(broker), connect(broker)
    subscriber.send('{"typ":0,"content":null,"extend":"[\\"China.#\\"]","date":"2024-01-01"}')
    eventually(lambda: (queue := publisher.queue("China.#")) and queue["subscribers"])
    publisher.send('{"typ":1,"content":"hello","extend":"China.daily.com","date":"Mon Jan 01"}')
    assert subscriber.raw() == '"hello"'


def test_deliveries_come_in_arrays_only_if_asked(broker, connect):
    wire = connect(broker)
    wire.declare("q")
    wire.fill("q", range(3))
    wire.send({"type": 0, "extend": "q", "batch": True})
    assert [message["content"] for message in json.loads(wire.raw())] == [0, 1, 2]


@pytest.mark.parametrize(
    ("refs", "keys", "answers"),
    [
        ([5, 6, 7], "qqq", [{"type": 5, "ref": 5, "content": {"routed": 1}, "count": 3}]),
        ([5], "q", [{"type": 5, "ref": 5, "content": {"routed": 1}}]),
        ([5, 7], "qq", [{"type": 5, "ref": ref, "content": {"routed": 1}} for ref in (5, 7)]),
        ([5, "6"], "qq", [{"type": 5, "ref": ref, "content": {"routed": 1}} for ref in (5, "6")]),
        ([5, 6], "qx", [{"type": 5, "ref": ref, "content": {"routed": routed}} for ref, routed in ((5, 1), (6, 0))]),
    ],
)
def test_one_ok_answers_a_run_of_publishes_that_fared_alike(wire, refs, keys, answers):
    wire.declare("q")
    wire.subscribe([], runs=True)
    wire.send([{"type": 1, "extend": key, "content": 0, "ref": ref} for ref, key in zip(refs, keys)])
    assert [json.loads(wire.raw()) for _ in answers] == answers
    assert wire.depth("q") == keys.count("q")


def test_an_unroutable_publish_is_reported_once_a_second_without_a_ref(wire):
    assert wire.publish(0, "nowhere") == 0
    wire.fill("nowhere", range(50))
    wire.settle()
    assert [(error["extend"], "'nowhere'" in error["content"]) for error in wire.errors] == [("unroutable", True)]


def test_requests_take_effect_in_order(wire):
    wire.send(
        [
            {"type": 7, "extend": "declare", "content": {"queue": "q"}, "ref": "declared"},
            {"type": 1, "extend": "q", "content": "purged"},
            {"type": 7, "extend": "purge", "content": {"queue": "q"}, "ref": "count"},
            {"type": 1, "extend": "q", "content": "kept"},
            {"type": 0, "extend": "q"},
        ]
    )
    assert wire.answer("count") == 1
    assert wire.contents(1) == ["kept"]


def test_what_was_sent_just_before_closing_is_carried_out(broker, connect, wire):
    hasty = connect(broker)
    hasty.send([{"type": 7, "extend": "declare", "content": {"queue": "q"}}, {"type": 1, "extend": "q", "content": 1}])
    hasty.close()
    eventually(lambda: wire.queue("q"))
    wire.subscribe("q")
    assert wire.contents(1) == [1]
