import time
from itertools import pairwise

import pytest

from tests.support.waiting import eventually
from tests.support.wire import Error


def origin(letter):
    return tuple(letter["headers"][f"x-{name}"] for name in ("reason", "queue", "attempts", "error"))


def test_a_failing_message_is_retried_with_growing_pauses_and_then_dead_lettered(wire):
    wire.declare("q", max_attempts=4, retry_delay=0.1)
    wire.subscribe("q", ack=True)
    wire.publish("bad", "q", date="then", headers={"mine": 1, "x-queue": "forged"})
    seen = []
    while len(seen) < 4:
        message = wire.receive()
        seen.append((message["attempt"], time.time()))
        wire.nack(message, error="boom")
    assert [attempt for attempt, _ in seen] == [1, 2, 3, 4]
    for ((_, before), (_, after)), least in zip(pairwise(seen), [0.1, 0.2, 0.4]):
        assert after - before >= least
    [letter] = wire.dead_letters(1)
    assert origin(letter) == ("max_attempts", "q", 4, "boom")
    assert (letter["content"], letter["extend"], letter["date"], letter["headers"]["mine"]) == ("bad", "q", "then", 1)
    assert wire.queue("q")["last_error"] == "boom"


def test_later_messages_go_on_while_one_waits_for_its_retry(wire):
    wire.subscribe("q", ack=True, prefetch=1)
    wire.fill("q", ["bad", "good"])
    wire.nack(wire.receive(), delay=3600)
    assert wire.contents(1) == ["good"]
    assert wire.queue("q")["delayed"] == 1


def test_an_ack_timeout_blames_the_oldest_and_leaves_the_connection_open(wire):
    wire.declare("q", ack_timeout=0.3)
    wire.subscribe("q", ack=True)
    wire.fill("q", range(3))
    held = wire.take(3)
    eventually(lambda: wire.queue("q")["ready"] == 3)
    assert wire.settle() == []
    wire.ack(held[0])
    assert [(message["content"], message["attempt"]) for message in wire.take(3)] == [(0, 2), (1, 1), (2, 1)]


def test_prefetched_jobs_do_not_time_out_while_they_wait_their_turn(wire):
    wire.declare("q", ack_timeout=0.5)
    wire.subscribe("q", ack=True)
    wire.fill("q", range(50))
    wire.nack(wire.receive(), delay=0)  # it comes again, as the last in line
    for message in wire.take(50):
        time.sleep(0.1)  # the job
        wire.ack(message)
    totals = wire.queue("q")["totals"]
    assert (totals["acked"], totals["failed"]) == (50, 1)


def test_only_the_message_that_kills_its_consumer_is_dead_lettered(broker, connect, wire):
    wire.declare("q", max_attempts=3, require_ack=True)
    wire.fill("q", [*range(10), "poison", *range(10, 20)])
    done = []
    while not wire.depth("dead-letter"):
        worker = connect(broker)
        worker.subscribe("q", ack=True, prefetch=1)
        worker.subscribe("q", prefetch=50)
        # Like a real one, it dies before its acks are sent, unless it has had to wait for more.
        while (held := worker.settle()) and "poison" not in held:
            worker.ack(*worker.take(len(held)))
            done += held
        worker.drop()
        eventually(lambda: not wire.queue("q")["subscribers"])
    assert [letter["content"] for letter in wire.dead_letters(1)] == ["poison"]
    assert sorted(done + [message["content"] for message in wire.command("peek", queue="q")]) == list(range(20))


def test_a_message_expires_behind_one_that_does_not(broker, connect, codec):
    wire = connect(broker, codec)
    wire.declare("q")
    wire.publish("long", "q", ttl=3600)
    wire.publish("short", "q", ttl=0.2)
    [letter] = wire.dead_letters(1)
    assert (letter["content"], origin(letter)) == ("short", ("expired", "q", 0, ""))
    assert wire.depth("q") == 1


def test_the_shorter_ttl_applies_and_a_held_message_expires_once_returned(wire):
    wire.declare("q", ttl=0.5)
    wire.declare("clock")
    wire.subscribe("q", ack=True)
    wire.publish("held", "q", ttl=3600)
    held = wire.receive()
    wire.publish("tick", "clock", ttl=0.5)
    assert len(wire.dead_letters(1)) == 1
    wire.nack(held, delay=0)
    assert [letter["content"] for letter in wire.dead_letters(2)] == ["tick", "held"]
    assert wire.settle() == []


@pytest.mark.parametrize(("setting", "home"), [("mine", "mine"), ("missing", "dead-letter"), ("q", "dead-letter")])
def test_dead_letters_go_to_the_named_queue_whatever_its_limits(wire, setting, home):
    wire.declare("mine", max_messages=1, ttl=0)
    wire.declare("q", dead_letter=setting, ttl=0)
    wire.fill("q", range(3))
    eventually(lambda: wire.depth(home) == 3)
    assert wire.queue("q")["totals"]["dead_lettered"] == 3


def test_discarding_is_counted(start, connect):
    wire = connect(start(unroutable="drop"))
    wire.declare("q", dead_letter=False, ttl=0)
    wire.publish(1, "q")
    assert wire.publish(2, "nowhere") == 0
    eventually(lambda: wire.queue("q")["totals"]["dropped"] == 1)
    assert wire.depth("dead-letter") == 0


def test_a_dead_letter_leaves_only_by_ack(broker, connect, wire):
    wire.declare("dead-letter", max_attempts=1, retry_delay=0)
    wire.publish("lost", "nowhere", ttl=0)
    listener = connect(broker)
    listener.subscribe("dead-letter")
    assert listener.contents(1) == ["lost"]
    wire.subscribe("dead-letter", ack=True)
    wire.nack(wire.receive(), requeue=False)
    wire.nack(wire.receive())
    wire.ack(letter := wire.receive())
    assert (letter["attempt"], origin(letter)[0]) == (3, "unroutable")
    assert wire.depth("dead-letter") == 0


def test_a_rejected_dead_letter_stays_and_backs_off(wire):
    wire.declare("dead-letter", retry_delay=0.01, max_attempts=30)
    wire.fill("nowhere", ["rejected", "clock"])
    wire.subscribe("dead-letter", ack=True)
    rejected, clock = wire.take(2)
    wire.nack(rejected, requeue=False, delay=0)
    wire.nack(clock, delay=1.2)
    assert wire.contents(1) == ["clock"]
    assert wire.queue("dead-letter")["delayed"] == 1


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("delete", {}), ("bind", {"bindings": ["#"]}), ("declare", {"require_ack": False}), ("declare", {"expires": 1})],
)
def test_the_dead_letter_queue_cannot_be_undone(wire, name, arguments):
    with pytest.raises(Error, match="conflict"):
        wire.command(name, queue="dead-letter", **arguments)


@pytest.fixture
def graveyard(wire):
    """Dead letters a0 a1 b0 b1, rejected from the queues a and b, and u, which was unroutable."""
    for queue in "ab":
        wire.subscribe(queue, ack=True)
        wire.fill(queue, [f"{queue}0", f"{queue}1"], headers={"x-reason": "mine"})
        for message in wire.take(2):
            wire.nack(message, requeue=False)
        wire.request({"type": 6, "extend": queue})
        eventually(lambda queue=queue: wire.queue(queue)["totals"]["dead_lettered"] == 2)
    wire.publish("u", "later", headers={"x-queue": "a", "x-reason": "rejected"})
    return wire


@pytest.mark.parametrize(
    ("filters", "chosen"),
    [
        ({"from": "b"}, ["b0", "b1"]),
        ({"reason": "unroutable"}, ["u"]),
        ({"limit": 3}, ["a0", "a1", "b0"]),
        ({"ids": [5, 2, 77]}, ["a1", "u"]),
        ({"from": "a", "limit": 1}, ["a0"]),
    ],
)
def test_peek_and_purge_take_the_same_filters(graveyard, filters, chosen):
    def peek(**filters):
        return [letter["content"] for letter in graveyard.command("peek", queue="dead-letter", **filters)]

    assert peek(**filters) == chosen
    assert graveyard.command("purge", queue="dead-letter", dry_run=True, **filters) == len(chosen)
    assert graveyard.command("purge", queue="dead-letter", **filters) == len(chosen)
    assert sorted(peek() + chosen) == ["a0", "a1", "b0", "b1", "u"]


def test_replay_returns_what_it_can_place_and_reports_the_rest(graveyard):
    wire = graveyard
    wire.declare("b", max_messages=1)
    reasons = {"the queue 'b' is full": 1, "no queue is bound to the key": 1}
    for dry_run in (True, False):
        assert wire.command("replay", dry_run=dry_run) == {"replayed": 3, "remaining": 2, "reasons": reasons}
    back = wire.command("peek", queue="a")
    assert [(m["content"], m["attempt"], m["headers"]) for m in back] == [
        (f"a{n}", 1, {"x-reason": "mine"}) for n in "01"
    ]
    wire.declare("later")
    wire.command("delete", queue="b")
    assert wire.command("replay") == {"replayed": 1, "remaining": 1, "reasons": {"the queue 'b' is gone": 1}}
    assert wire.depth("later") == 1


def test_a_watcher_does_not_keep_a_message_from_being_a_dead_letter(wire):
    wire.subscribe("#", watch=True)
    assert (wire.publish("x", "nowhere"), wire.contents(1)) == (1, ["x"])
    assert wire.command("replay")["remaining"] == 1
    wire.declare("#")
    assert (wire.publish("y", "nowhere"), wire.depth("dead-letter")) == (1, 1)


def test_replay_ends_though_its_messages_die_again(wire):
    wire.declare("q", ttl=0)
    wire.fill("q", ["x" * 100_000] * 100)
    eventually(lambda: wire.depth("dead-letter") == 100)
    assert wire.command("replay")["replayed"] == 100
    eventually(lambda: wire.queue("q")["totals"]["dead_lettered"] == 200)
