import sqlite3
from contextlib import closing

import pytest

from hanmq.broker.streams import keys
from hanmq.config import ConfigError
from hanmq.testing import Broker
from hanmq_client import Producer
from tests.support.served import metric
from tests.support.waiting import eventually
from tests.support.wire import Error


def kept(wire, stream="s", **arguments):
    return [message["content"] for message in wire.command("history", queue=stream, **arguments)]


@pytest.fixture
def on_disk(tmp_path):
    def on_disk(**queues):
        return Broker({"storage": str(tmp_path), "min_free_disk": 0, "queues": queues})

    return on_disk


@pytest.mark.parametrize("durable", [True, False])
@pytest.mark.parametrize("limit", [{"max_messages": 3}, {"max_bytes": 7}])
def test_past_a_limit_the_oldest_go_and_a_live_listener_still_gets_all(wire, limit, durable):
    wire.declare("s", retain=3600, durable=durable, **limit)
    wire.subscribe("s")
    wire.fill("s", range(10, 20))
    assert (wire.contents(10), kept(wire), list(wire.errors)) == ([*range(10, 20)], [17, 18, 19], [])


def test_old_messages_go_and_give_their_space_back(broker, wire):
    wire.declare("s", retain=3600)
    with Producer(broker.url) as producer:
        producer.send_many([bytes(100_000)] * 500, "s")
    eventually(lambda: wire.command("overview")["disk"] > 45e6)
    assert metric(broker, 'hanmq_queue_ready_messages{queue="s"') == 0
    wire.declare("s", retain=0.05)
    eventually(lambda: wire.command("overview")["disk"] < 20e6)
    assert (kept(wire), wire.depth("dead-letter")) == ([], 0)


def test_a_stream_in_memory_gives_way(start, connect):
    broker = start(storage="memory", max_memory=2**20)
    (wire := connect(broker)).declare("s", retain=3600)
    with Producer(broker.url) as producer:
        producer.send_many([str(number).ljust(1000) for number in range(5000)], "s")
    assert int(kept(wire, limit=1)[0]) == 4999
    assert 100 < wire.depth("s") < 1000


def test_a_delayed_message_enters_when_due_and_a_ttl_is_ignored(wire):
    wire.declare("s", retain=3600, max_messages=2)
    wire.subscribe("s")
    wire.fill("s", ["much later"] * 5, delay=3600)
    wire.send(
        [{"type": 1, "extend": "s", "content": c, **f} for c, f in (("later", {"delay": 0.2}), ("now", {"ttl": 0}))]
    )
    now, later = wire.take(2)
    assert (kept(wire), now["id"] < later["id"]) == (["now", "later"], True)
    assert wire.queue("s")["totals"]["published"] == 7


def test_a_gap_is_told_once_and_only_if_something_is_missing(broker, wire, connect):
    wire.declare("s", retain=3600, max_messages=2)
    empty = wire.subscribe("s")["position"]
    wire.fill("s", range(4))
    first, second, *_ = messages = wire.take(4)
    for start, gaps in [({"after": empty}, 1), ({"after": first["id"]}, 1), ({"since": first["date"]}, 1),
                        ({"after": second["id"]}, 0), ({"after": 0}, 0), ({"last": 50}, 0),
                        ({"after": 2**52, "resume": True}, 1)]:  # fmt: skip
        (listener := connect(broker)).subscribe("s", **start)
        assert listener.take(2) == messages[2:]
        told = [
            (error["extend"], error["subscription"], error["position"], "queue" in error) for error in listener.errors
        ]
        assert told == [("gap", "s", second["id"], False)] * gaps


def test_a_listener_whose_keys_are_quiet_has_no_gap(wire):
    wire.declare("s", bindings=["#"], retain=3600, max_messages=2)
    wire.subscribe("s", keys=["quiet"])
    wire.fill("busy", range(100))
    wire.publish("mine", "quiet")
    assert (wire.contents(1), list(wire.errors)) == (["mine"], [])


@pytest.mark.parametrize(("settings", "gap"), [({}, False), ({"max_messages": 1}, True), ({"durable": False}, True)])
def test_across_a_restart(on_disk, connect, settings, gap):
    with on_disk(s={"retain": 3600, **settings}) as broker:
        position = (wire := connect(broker)).subscribe("s")["position"]
        wire.fill("s", range(2))
    with on_disk(s={"retain": 3600, **settings}) as broker:
        (wire := connect(broker)).subscribe("s", after=position)
        wire.publish("new", "s")
        eventually(lambda: "new" in wire.settle())
        assert (bool(wire.errors), 0 in wire.settle()) == (gap, not gap)


@pytest.mark.parametrize("in_memory", [True, False])
def test_a_stream_whose_store_was_lost_tells_of_the_gap(start, connect, tmp_path, in_memory):
    def anew(name):
        return connect(start(storage="memory" if in_memory else str(tmp_path / name), queues={"s": {"retain": 60}}))

    position = anew("first").subscribe("s")["position"]
    (wire := anew("second")).fill("s", range(5))
    wire.subscribe("s", after=position)
    assert (wire.error()["extend"], wire.contents(5)) == ("gap", [*range(5)])


def test_a_message_that_could_never_stay_is_refused(wire):
    wire.declare("s", retain=60, max_bytes=10)
    wire.publish("one", "s")
    with pytest.raises(Error, match="queue_full.*max_bytes is 10"):
        wire.publish("x" * 11, "s")
    assert kept(wire) == ["one"]


def test_purging_and_making_anew_are_gaps(wire):
    wire.declare("s", retain=60)
    position = wire.subscribe("s", prefetch=0)["position"]
    wire.fill("s", range(4))
    with pytest.raises(Error, match="conflict.*oldest"):
        wire.command("purge", queue="s", ids=[position + 2])
    assert wire.command("purge", queue="s", limit=3) == 3
    wire.subscribe([], prefetch=1)
    last = wire.receive()
    assert (wire.error()["extend"], last["content"]) == ("gap", 3)
    wire.command("delete", queue="s")
    wire.declare("s", retain=60)
    wire.subscribe("s", after=last["id"])
    assert [wire.error()["extend"] for _ in range(2)] == ["queue_deleted", "gap"]


@pytest.mark.parametrize(("count", "gap"), [(3, False), (2000, True)])
def test_on_a_temporary_queue_after_asks_whether_any_has_left_unseen(broker, wire, connect, count, gap):
    position = (away := connect(broker)).subscribe("t")["position"]
    away.close()
    eventually(lambda: not wire.queue("t")["subscribers"])
    for _ in range(count // 100 or 1):
        wire.fill("t", ["x" * 1000] * min(count, 100))
    (back := connect(broker)).subscribe("t", after=position)
    back.receive()
    assert [error["extend"] for error in back.errors] == ["gap"] * gap


def test_on_a_queue_after_skips_nothing_and_notices_one_made_anew(wire):
    wire.declare("q")
    wire.fill("q", range(2))
    wire.subscribe("q", after=wire.command("peek", queue="q")[-1]["id"])
    first, last = wire.take(2)
    assert (first["content"], list(wire.errors)) == (0, [])
    wire.command("delete", queue="q")
    wire.subscribe("q", after=last["id"])
    assert [wire.error()["extend"] for _ in range(2)] == ["queue_deleted", "gap"]


@pytest.mark.parametrize(
    ("queue", "settings", "words"),
    [
        ("plain", {"retain": 5}, "no stream.*Delete it first"),
        ("s", {"retain": None}, "must keep a `retain`"),
        ("s", {"ttl": 5}, "no `ttl`"),
        ("s", {"require_ack": True}, "no `require_ack`"),
        ("s", {"durable": False}, "`durable` cannot be changed"),
        ("new", {"retain": 5, "overflow": "reject"}, "no `overflow`"),
        ("new", {"retain": 5, "source": "s"}, "no `source`"),
        ("dead-letter", {"retain": 5}, "cannot be changed"),
    ],
)
def test_what_a_stream_cannot_be_given(wire, queue, settings, words):
    wire.declare("plain")
    wire.declare("s", retain=60)
    with pytest.raises(Error, match=f"conflict.*{words}"):
        wire.declare(queue, **settings)
    assert (wire.queue("new"), wire.queue("s")["settings"]["retain"]) == (None, 60)


def test_the_file_cannot_make_a_queue_a_stream(on_disk):
    with on_disk(q={}):
        pass
    with pytest.raises(ConfigError, match="queues.q.*no stream"), on_disk(q={"retain": 5}):
        pass


def test_a_template_makes_a_stream_for_its_first_listener_and_it_may_expire(start, connect):
    broker = start(templates={"feed.*": {"retain": 60, "expires": 0.1}})
    (wire := connect(broker)).subscribe("feed.a", last=5)
    wire.publish(1, "feed.a")
    assert wire.contents(1) == kept(wire, "feed.a") == [1]
    wire.request({"type": 6, "extend": "feed.a"})
    eventually(lambda: not wire.queue("feed.a"))
    assert wire.depth("dead-letter") == 0


def test_dead_letters_do_not_enter_a_stream(wire):
    wire.declare("s", retain=60)
    wire.declare("q", dead_letter="s", ttl=0)
    wire.publish(1, "q")
    assert (len(wire.dead_letters(1)), kept(wire)) == (1, [])


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        ("UPDATE payloads SET data = x'00' WHERE number = (SELECT min(number) FROM payloads)", [0]),
        ("UPDATE rows SET data = x'00' WHERE key >= x'6b' AND key < x'6c' AND substr(key, 8, 1) = x'00'", []),
        ("DELETE FROM rows WHERE key = (SELECT min(key) FROM rows WHERE key >= x'6b00000000000201')", []),
    ],
)
def test_a_damaged_payload_is_a_gap_and_a_damaged_index_is_made_again(
    monkeypatch, on_disk, tmp_path, connect, damage, lost
):
    monkeypatch.setattr(keys, "BLOCK_SEGMENTS", 2)
    with on_disk(s={"retain": 3600}) as broker:
        wire = connect(broker)
        for number in range(7):
            wire.publish(number, "s")
        assert len(kept(wire)) == 7
    with closing(sqlite3.connect(tmp_path / "hanmq.db")) as database, database:
        assert database.execute(damage).rowcount
    with on_disk(s={"retain": 3600}) as broker:
        for _ in range(2):
            (wire := connect(broker)).subscribe("s", keys=["s"], after=0)
            assert wire.contents(7 - len(lost)) == kept(wire, keys=["s"]) == [n for n in range(7) if n not in lost]
            assert [error["extend"] for error in wire.errors] == ["gap"] * len(lost)
        assert wire.queue("s")["totals"]["corrupt"] == len(lost)
