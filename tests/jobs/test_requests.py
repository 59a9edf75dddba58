import pytest

from tests.support.waiting import eventually
from tests.support.wire import Error


def ask(wire, content, key="math", **fields):
    return wire.begin({"type": 1, "extend": key, "content": content, "request": True, **fields})


def reply(wire, request, **fields):
    wire.request({"type": 8, "extend": request["reply_to"], **fields})


@pytest.fixture
def worker(broker, connect):
    (worker := connect(broker)).subscribe("math", ack=True)
    return worker


def test_the_first_reply_answers_the_ref_and_only_consumers_learn_the_address(broker, wire, worker, connect):
    (listener := connect(broker)).subscribe("math")
    ref = ask(wire, [1, 2])
    request = worker.receive()
    assert "reply_to" not in listener.receive().keys() | wire.command("peek", queue="math")[0].keys()
    assert not wire.answered(ref)
    for content in (3, "too late"):
        reply(connect(broker), request, content=content)
    reply(worker, {"reply_to": "nobody's"}, content=1)
    assert (wire.answer(ref), wire.settle(), list(wire.errors)) == (3, [], [])


def test_what_a_caller_may_get_in_place_of_a_reply(wire, worker):
    wire.declare("stream", retain=60)
    for key in ("nowhere", "stream"):
        with pytest.raises(Error, match=f"unroutable.*{key}"):
            wire.answer(ask(wire, 0, key))
    refs = [ask(wire, 1), ask(wire, 2), ask(wire, 3, ttl=0.3)]
    first, second, _ = worker.take(3)
    reply(worker, first, error="no good")
    worker.ack(first)
    worker.nack(second, error="broke")
    for ref, words in zip(refs, ("failed: no good", "failed: broke", "timeout.*0.3 s")):
        with pytest.raises(Error, match=words):
            wire.answer(ref)
    worker.close()
    eventually(lambda: not wire.depth("math"))
    assert (wire.depth("dead-letter"), wire.depth("stream")) == (0, 0)


def test_a_request_is_never_stored_and_keeps_its_place(serve, connect):
    (wire := connect(broker := serve())).declare("math")
    envelopes = [{"type": 1, "extend": "math", "content": n, "ref": f"r{n}", "request": n % 2 == 1} for n in range(5)]
    wire.send(envelopes)
    wire.answer("r4")
    wire.subscribe("math", ack=True)
    messages = wire.take(5)
    assert [(one["content"], "reply_to" in one) for one in messages] == [(n, n % 2 == 1) for n in range(5)]
    wire.nack(messages[1], failed=False, delay=0.01)
    assert wire.contents(1) == [1]
    wire.publish(5, "math")
    wire = connect(broker.crash_and_restart())
    assert [message["content"] for message in wire.command("peek", queue="math")] == [0, 2, 4, 5]


def test_a_reply_to_a_caller_that_has_gone_is_harmless_and_needs_no_grant(start, connect):
    users = {"caller": {"token": "c", "publish": ["math"]}, "worker": {"token": "w", "subscribe": ["math"]}}
    (worker := connect(broker := start(users=users), token="w")).subscribe("math", ack=True)
    gone, staying = connect(broker, token="c"), connect(broker, token="c")
    ask(gone, 1)
    gone.close()
    reply(worker, worker.receive(), content="for nobody")
    ref = ask(staying, 2)
    reply(worker, worker.receive(), content="AP8=", encoding="base64")
    assert staying.answer(ref) == "AP8="


def test_bad_requests_and_replies(start, connect):
    (wire := connect(start(max_memory=40_000, max_content=1000))).subscribe("math", ack=True)
    wire.send({"type": 1, "extend": "math", "content": 1, "request": True})
    assert "needs a `ref`" in wire.error()["content"]
    refs = [ask(wire, "x" * 900) for _ in range(12)]
    request = wire.receive()
    with pytest.raises(Error, match="limit_reached.*max_memory"):
        wire.answer(ask(wire, "one more"))
    for fields in ({}, {"content": 1, "error": "e"}):
        with pytest.raises(Error, match="either"):
            reply(wire, request, **fields)
    reply(wire, request, content=None)
    assert wire.answer(refs[0]) is None


def test_requests_that_come_together_are_held_to_the_limit_one_by_one(start, connect):
    (wire := connect(start(max_memory=40_000, max_content=1000))).subscribe("math", ack=True)
    wire.send([{"type": 1, "extend": "math", "content": "x" * 900, "request": True, "ref": f"r{n}"} for n in range(12)])
    for request in wire.take(7):
        reply(wire, request, content="done")
    assert [wire.answer(f"r{n}") for n in range(7)] == ["done"] * 7
    for n in range(7, 12):
        with pytest.raises(Error, match="limit_reached.*max_memory"):
            wire.answer(f"r{n}")
    assert wire.settle() == []


def test_both_sides_are_told_of_a_reply_that_is_too_large(start, connect):
    (wire := connect(start(max_content=1000))).subscribe("math", ack=True)
    ref = ask(wire, 1)
    with pytest.raises(Error, match="too_large.*max_content"):
        reply(wire, wire.receive(), content="x" * 1001)
    with pytest.raises(Error, match="failed.*reply was refused.*max_content"):
        wire.answer(ref)


def test_the_caller_of_a_purged_request_is_told(start, connect):
    (wire := connect(start(queues={"math": {}}))).command("queues")
    ref = ask(wire, 1)
    assert wire.command("purge", queue="math") == 1
    with pytest.raises(Error, match="failed.*purged"):
        wire.answer(ref)
