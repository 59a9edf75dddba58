"""Groups, `at`, defer, pause, `rate_limit`, `move` and the paging filters."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from hanmq.core.delivery.pace import Pace
from hanmq_client import Producer
from tests.support.served import hanmq
from tests.support.waiting import eventually
from tests.support.wire import Error


def put(wire, *names, **fields):
    """Each name's first letter is its group."""
    wire.send([{"type": 1, "extend": "q", "content": name, "group": name[0], **fields} for name in names])
    wire.command("overview")


def contents(messages):
    return [message["content"] for message in messages]


def test_a_group_goes_one_at_a_time_and_holds_back_no_other(broker, wire, connect):
    wire.declare("q")
    put(wire, "a1", "a2", "b1", "a3", "b2")
    wire.publish("plain", "q")
    wire.subscribe("q", ack=True)
    (listener := connect(broker)).subscribe("q")
    a1, b1, plain = wire.take(3)
    assert (contents([a1, b1, plain]), a1["group"], wire.settle()) == (["a1", "b1", "plain"], "a", [])
    assert listener.contents(6) == ["a1", "a2", "b1", "a3", "b2", "plain"]
    wire.nack(a1, delay=0.05)
    wire.nack(b1, requeue=False)
    again = {message["content"]: message for message in wire.take(2)}
    assert (sorted(again), again["a1"]["attempt"], wire.dead_letters(1)[0]["group"]) == (["a1", "b2"], 2, "b")
    wire.command("purge", queue="q", ids=[a1["id"] + 1])
    wire.ack(again["a1"])
    assert wire.contents(1) == ["a3"]


def test_a_head_that_waits_stays_the_head_across_a_kill(serve, connect):
    (wire := connect(broker := serve())).subscribe("q", ack=True)
    put(wire, "a1", "a2")
    wire.nack(wire.receive(), failed=False, delay=3600)
    put(wire, "b1")
    (wire := connect(broker.crash_and_restart())).subscribe("q", ack=True)
    assert (wire.contents(1), wire.settle(), wire.queue("q")["delayed"]) == (["b1"], [], 1)
    head = wire.command("peek", queue="q")[0]
    assert (head["attempt"], head["due"] > head["date"]) == (1, True)
    wire.command("purge", queue="q", ids=[head["id"]])
    assert wire.contents(1) == ["a2"]


def test_delayed_and_replayed_messages_join_at_the_tail_and_an_expired_head_leaves(wire):
    wire.declare("q")
    put(wire, "a-replayed", ttl=0)
    job = {"type": 1, "extend": "q", "group": "a"}
    wire.send([job | {"content": "a-delayed", "delay": 0.3}, job | {"content": "a-prompt"}])
    wire.dead_letters(1)
    eventually(lambda: not wire.queue("q")["delayed"])
    wire.command("replay")
    wire.subscribe("q", ack=True)
    for wanted in ("a-prompt", "a-delayed", "a-replayed"):
        message = wire.receive()
        assert (message["content"], wire.settle()) == (wanted, [])
        wire.ack(message)


def test_a_blocked_group_of_100_000_delays_no_other(start, connect):
    (wire := connect(broker := start(max_memory=4 * 2**20))).declare("q")
    with Producer(broker.url) as producer:
        producer.send_many(range(100_000), "q", group="long")
        producer.send("other", "q", group="other")
    wire.subscribe("q", ack=True)
    held = wire.take(2)
    assert contents(held) == [0, "other"]
    wire.ack(*held)
    assert wire.contents(1) == [1]


def test_a_head_whose_hook_fails_stays_the_head(start, connect):
    wire = connect(start(queues={"q": {"prepare": "tests.support.hooks:fail_once", "retry_delay": 0.05}}))
    put(wire, "a-fails", "a2", "b1")
    wire.subscribe("q", ack=True)
    held = wire.take(2)
    assert (sorted(contents(held)), wire.settle()) == (["a-fails", "b1"], [])
    wire.ack(*held)
    assert wire.contents(1) == ["a2"]


def test_at_is_a_time_and_a_past_one_is_now(wire):
    wire.declare("q")
    wire.publish("later", "q", at="2999-01-01T02:00:00+02:00")
    wire.publish("soon", "q", at=(datetime.now(UTC) + timedelta(seconds=0.2)).isoformat())
    wire.publish("past", "q", at="2001-01-01T00:00:00Z")
    wire.subscribe("q", ack=True)
    assert sorted(wire.contents(2)) == ["past", "soon"]
    assert [message.get("due") for message in wire.command("peek", queue="q")] == [
        "2999-01-01T00:00:00.000Z",
        None,
        None,
    ]


def test_a_deferred_message_counts_no_attempt(wire):
    wire.declare("q", max_attempts=1)
    wire.subscribe("q", ack=True)
    wire.publish(1, "q")
    for delay in (0, 0.01, 0.01):
        message = wire.receive()
        assert message["attempt"] == 1
        wire.nack(message, failed=False, delay=delay)
    assert (wire.receive()["attempt"], wire.queue("q")["totals"]["failed"]) == (1, 0)


@pytest.mark.parametrize("kind", [{}, {"retain": 60}])
def test_a_paused_queue_delivers_nothing_even_after_a_restart(serve, connect, kind):
    connect(broker := serve()).declare("q", **kind)
    assert hanmq("pause", "q", "--url", broker.url).returncode == 0
    (wire := connect(broker.restart())).subscribe("q", ack=not kind)
    assert (wire.publish(1, "q"), wire.settle()) == (1, [])
    wire.command("resume", queue="q")
    assert wire.contents(1) == [1]
    with pytest.raises(Error, match="not_found"):
        wire.command("pause", queue="missing")


def test_a_rate_limit_is_shared_by_all_consumers_whatever_their_prefetch(broker, wire, connect):
    wire.declare("q", rate_limit=0.001)
    wire.fill("q", range(20))
    for worker in (workers := [wire, connect(broker)]):
        worker.subscribe("q", ack=True, prefetch=100)
    assert [worker.settle() for worker in workers] == [[0], []]
    wire.declare("q", rate_limit=100)
    eventually(lambda: wire.queue("q")["unacked"] == 20)
    assert min(len(worker.settle()) for worker in workers) >= 5


@pytest.mark.parametrize("rate", [0.5, 10, 1000, 50_000])
def test_the_pace_is_even_and_saves_nothing_up(rate):
    pace, sent = Pace(), []
    for tick in [100 + step * 0.0013 for step in range(4000)] + [200]:
        if count := pace.allowed(rate, tick):
            pace.spend(rate, tick, count)
            sent.append((tick, count))
    assert sum(count for _, count in sent[:-1]) == pytest.approx(5.2 * rate, rel=0.01, abs=1)
    assert max(count for _, count in sent) <= 1 + rate / 200
    assert min(later - earlier for (earlier, _), (later, _) in pairwise(sent)) >= 1 / rate - 0.005


def test_move_keeps_all_but_the_attempts(wire):
    wire.declare("q")
    wire.declare("to")
    wire.subscribe("q", ack=True)
    wire.publish("held", "q")
    wire.publish("failed", "q", headers={"h": 1}, date="then", group="g", dedup_id="x")
    wire.publish("delayed", "q", at="2999-01-01T00:00:00Z")
    wire.nack(wire.take(2)[1], delay=3600)
    before = wire.command("peek", queue="q")[1:]
    assert [wire.command("move", queue="q", to="to", dry_run=dry_run) for dry_run in (True, False)] == [2, 2]
    failed, delayed = wire.command("peek", queue="to")
    same = ("content", "extend", "headers", "date", "group", "dedup_id")
    assert [failed[name] for name in (*same, "attempt")] == [*map(before[0].get, same), 1]
    assert (delayed["due"], contents(wire.command("peek", queue="q"))) == (before[1]["due"], ["held"])
    assert wire.command("cancel", dedup_id="x", key="to") == 1


def test_a_move_stops_at_a_full_queue_and_names_a_bad_target(wire):
    wire.declare("q")
    wire.declare("small", max_messages=2)
    wire.declare("stream", retain=5)
    wire.subscribe("temporary")
    wire.fill("q", range(5))
    with pytest.raises(Error, match="queue_full: There is room for 2 of them"):
        wire.command("move", queue="q", to="small", dry_run=True)
    refusals = {"small": "queue_full: 2 messages were moved", "q": "itself", "missing": "not_found"}
    for to, words in (refusals | {"stream": "conflict.*stream", "temporary": "conflict.*temporary"}).items():
        with pytest.raises(Error, match=words):
            wire.command("move", queue="q", to=to)
    assert [contents(wire.command("peek", queue=name)) for name in ("small", "q")] == [[0, 1], [2, 3, 4]]


def test_filters_by_id_and_key(wire):
    wire.declare("q", bindings=["k.*"])
    for number in range(8):
        wire.publish(number, f"k.{number % 2}", delay=3600 * (number > 4))
    ids = [message["id"] for message in wire.command("peek", queue="q")]
    assert contents(wire.command("peek", queue="q", after=ids[1], up_to=ids[6], key="*.1")) == [3, 5]
    assert contents(wire.command("peek", queue="q", after=ids[2], key="k.0", limit=1)) == [4]
    assert wire.command("purge", queue="q", key="k.1|none", up_to=ids[5]) == 3
    assert contents(wire.command("peek", queue="q")) == [0, 2, 4, 6, 7]


def test_the_command_line(start, connect):
    wire = connect(broker := start(max_buffer=3000, queues={"q": {}, "to": {}}))

    def run(*arguments):
        return hanmq(*arguments, "--url", broker.url)

    job = ["publish", "q", "remind", "--dedup-id", "x", "--group", "g", "--at", "2999-01-01T00:00Z"]
    assert (run(*job).stderr, "taken already" in run(*job).stderr) == ("", True)
    assert run("peek", "q").stdout.splitlines()[1].split("\t")[2:] == ["remind", "2999-01-01T00:00:00.000Z", "g", "x"]
    assert [run("cancel", "x", "q").returncode for _ in range(2)] == [0, 1]
    assert "offset" in run("publish", "q", "x", "--at", "2999-01-01T00:00").stderr
    wire.fill("q", ["x" * 1000] * 30)
    assert run("move", "q", "to", "--limit", 25).stdout == "Moved 25 messages to to.\n"
    assert run("peek", "to", "--limit", 20).stdout.count("\n") == 21
