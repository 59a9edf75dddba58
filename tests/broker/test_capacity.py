import json
import threading

import pytest

from hanmq.broker.publish import intake
from hanmq.broker.queues import subscribers
from hanmq_client import Producer
from tests.support.waiting import eventually
from tests.support.wire import Error, bare_socket, client_frame, read_until


@pytest.fixture
def short_wait(monkeypatch):
    monkeypatch.setattr(intake, "ROOM_WAIT", 0.1)


@pytest.mark.parametrize("limit", [{"max_messages": 2}, {"max_bytes": 5}])
def test_a_full_queue_refuses_and_the_message_enters_no_queue(short_wait, broker, connect, codec, limit):
    wire = connect(broker, codec)
    wire.declare("small", bindings=["k"], **limit)
    wire.declare("big", bindings=["k", "other"])
    refs = [wire.begin_publish("ab", key) for key in ("k", "k", "k", "other", "k")]
    assert [wire.answer(refs[n])["routed"] for n in (0, 1, 3)] == [2, 2, 1]
    for n in (2, 4):
        with pytest.raises(Error, match=f"queue_full.*'small'.*{next(iter(limit))}"):
            wire.answer(refs[n])
    assert (wire.depth("small"), wire.depth("big")) == (2, 3)
    wire.command("purge", queue="small", limit=1)
    assert wire.publish("ab", "k") == 2


def test_after_one_wait_a_full_queue_refuses_at_once(short_wait, wire, monkeypatch):
    wire.declare("q", max_messages=1)
    wire.publish(0, "q")
    for wait in (0.1, 3600):
        monkeypatch.setattr(intake, "ROOM_WAIT", wait)
        with pytest.raises(Error, match="queue_full"):
            wire.publish(1, "q")


def test_acks_overtake_a_publish_that_waits_for_the_room_they_make(wire):
    wire.declare("q", max_messages=1)
    wire.subscribe("q", ack=True)
    refs = [wire.begin_publish(number, "q") for number in range(20)]
    for number in range(20):
        wire.ack(message := wire.receive())
        assert message["content"] == number
    assert [wire.answer(ref) for ref in refs] == [{"routed": 1}] * 20


def test_drop_oldest_keeps_the_newest_and_counts_the_rest(wire):
    wire.declare("q", max_messages=3, overflow="drop_oldest")
    wire.declare("sized", max_bytes=6, overflow="drop_oldest")
    wire.fill("q", range(10))
    wire.fill("sized", ["aaaa", "b", "ccc", "dd"])
    eventually(lambda: wire.queue("q")["totals"]["dropped"] == 7 and wire.queue("sized")["totals"]["dropped"] == 1)
    assert [message["content"] for message in wire.command("peek", queue="q")] == [7, 8, 9]


def test_in_memory_queues_are_full_at_max_memory_and_durable_ones_page(short_wait, start, connect):
    wire = connect(start(max_memory=200_000))
    wire.declare("volatile", durable=False)
    wire.declare("durable")
    with pytest.raises(Error, match="queue_full.*max_memory"):
        wire.fill("volatile", ["x" * 10_000] * 30)
    for batch in range(30):
        wire.fill("durable", [f"{batch:02}{n:02}" * 2500 for n in range(10)])
    assert wire.command("overview")["memory"] < 350_000
    wire.subscribe("durable")
    assert [content[:4] for content in wire.contents(300)] == [f"{b:02}{n:02}" for b in range(30) for n in range(10)]


def test_unroutable_messages_cannot_fill_the_disk(start, connect):
    wire = connect(start(max_unroutable=2500))
    assert [wire.publish("x" * 1000, "nowhere") for _ in range(2)] == [0, 0]
    with pytest.raises(Error, match="unroutable.*2500.*max_unroutable"):
        wire.publish("x" * 1000, "nowhere")
    wire.command("purge", queue="dead-letter")
    assert wire.publish("x" * 1000, "nowhere") == 0


def test_a_publisher_held_back_for_longer_than_the_keepalive_stays_connected(start, connect, stack):
    broker = start(keepalive=0.15, max_buffer=100_000)
    wire = connect(broker)
    wire.declare("q", max_messages=1)
    wire.subscribe("q", ack=True)
    producer = stack.enter_context(Producer(broker.url, "held"))
    [address] = [c["address"] for c in wire.command("connections") if c["name"] == "held"]
    sender = threading.Thread(target=producer.send_many, args=([f"{n:02}" * 50_000 for n in range(20)], "q"))
    sender.start()
    for number in range(20):
        message = wire.receive()
        threading.Event().wait(0.08)  # the slow consumer's work
        wire.ack(message)
        assert message["content"][:2] == f"{number:02}"
    sender.join()
    assert address in [c["address"] for c in wire.command("connections")]


def stalled_listener(broker, wire, queue):
    sock = bare_socket(broker)
    before = (wire.queue(queue) or {"subscribers": 0})["subscribers"]
    sock.sendall(client_frame(json.dumps({"type": 0, "extend": queue}).encode()))
    eventually(lambda: (found := wire.queue(queue)) and found["subscribers"] > before)
    return sock


def test_a_listener_far_behind_another_is_closed_with_the_reason(start, connect, monkeypatch):
    monkeypatch.setattr(subscribers, "SLOW_FOR", 0.3)
    broker = start(max_lag=1_000_000)
    wire = connect(broker)
    wire.subscribe("q")
    with stalled_listener(broker, wire, "q") as slow:
        for _ in range(12):
            wire.fill("q", ["x" * 100_000] * 10)
            wire.take(10)
        eventually(lambda: wire.queue("q")["subscribers"] == 1)
        assert b"slow_consumer" in read_until(slow, b"slow_consumer")
    assert wire.depth("q") == 0


def test_a_stalled_listener_of_a_temporary_queue_never_gets_a_publish_refused(short_wait, start, connect):
    broker = start(max_memory=2_000_000)
    wire = connect(broker)
    wire.declare("durable", bindings=["q"])
    with stalled_listener(broker, wire, "q"):
        assert {wire.publish("x" * 100_000, "q") for _ in range(120)} == {2}
        assert wire.queue("q")["subscribers"] == 0


def test_nor_one_to_another_queue(short_wait, start, connect):
    broker = start(max_memory=3_000_000)
    paused, wire = connect(broker), connect(broker)
    paused.subscribe("hog", prefetch=0)
    wire.subscribe("healthy")
    wire.fill("hog", ["x" * 1_000_000] * 3)
    assert wire.publish(1, "healthy") == 1
    assert paused.error()["extend"] == "slow_consumer"


def test_a_message_whose_copies_together_exceed_memory_still_enters_in_memory_queues(start, connect):
    wire = connect(start(max_memory=1_000_000))
    wire.subscribe([f"q{number}" for number in range(30)], bindings=["k"])
    wire.fill("k", ["x" * 100_000] * 3)
    assert len(wire.take(90)) == 90


def test_a_wide_durable_fan_out_is_stored_in_steps_and_refused_past_memory(start, connect, monkeypatch):
    monkeypatch.setattr(intake, "COMMIT_WEIGHT", 100_000)
    wire = connect(start(max_memory=1_000_000, queues={f"q{number}": {"bindings": ["k"]} for number in range(50)}))
    wire.fill("k", [f"{number:04}" * 250 for number in range(40)])
    assert [message["content"][:4] for message in wire.command("peek", queue="q7")] == [f"{n:04}" for n in range(40)]
    with pytest.raises(Error, match="too_large.*copies.*max_memory"):
        wire.publish("x" * 30_000, "k")
    assert wire.depth("q7") == 40


def test_a_paused_listener_is_closed_sooner_than_a_publish_is_refused(short_wait, broker, connect, wire):
    paused = connect(broker)
    wire.declare("q", max_messages=4)
    wire.subscribe("q", ack=True)
    paused.subscribe("q", prefetch=0)
    for number in range(10):
        assert wire.publish(number, "q") == 1
        wire.ack(wire.receive())
    assert paused.error()["extend"] == "slow_consumer"


def test_temporary_queues_that_nobody_reads_give_way(start, connect):
    wire = connect(start(max_memory=2_000_000))
    wire.declare("volatile", durable=False)
    names = [f"tab{number}" for number in range(10)]
    wire.subscribe(names)
    wire.request({"type": 6, "extend": names})
    for name in names:
        wire.fill(name, ["x" * 100_000] * 9)
    wire.fill("volatile", ["x" * 100_000] * 15)
    assert wire.depth("volatile") == 15
    assert wire.command("overview")["memory"] < 2_300_000


def test_temporary_queues_that_nobody_reads_share_what_they_keep(wire):
    names = [f"tab{number}" for number in range(500)]
    wire.subscribe(names, bindings=["news"])
    wire.request({"type": 6, "extend": names})
    for number in range(5):
        assert wire.publish(f"{number}" * 100_000, "news") == 500
    assert wire.command("overview")["memory"] < 2_000_000
    wire.subscribe("tab7")
    assert [content[0] for content in wire.contents(5)] == list("01234")


def test_publishes_that_scatter_over_many_queues_keep_their_order_and_their_refusals(wire):
    names = [f"q{number}" for number in range(300)]
    wire.subscribe(names, ack=True, prefetch=0)
    for frame in range(4):
        envelopes = [{"type": 1, "extend": name, "content": [frame, "x" * 300]} for name in names]
        wire.send([*envelopes, {"type": 1, "extend": "k" * 256, "content": 0, "ref": frame + 100}])
    for frame in range(4):
        with pytest.raises(Error, match="too_large"):
            wire.answer(frame + 100)
    wire.subscribe([], prefetch=1200)
    frames = {name: [] for name in names}
    for message in wire.take(1200):
        frames[message["queue"]].append(message["content"][0])
    assert frames == {name: [0, 1, 2, 3] for name in names}
