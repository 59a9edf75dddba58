import time
from collections import Counter

import pytest

from tests.support.waiting import eventually
from tests.support.wire import Error


@pytest.mark.parametrize(("pattern", "keys"), [("item.*", ["item.a"]), ("item.#", ["item", "item.a", "item.a.b"])])
def test_wildcards_match_whole_words(wire, pattern, keys):
    wire.subscribe(pattern)
    for key in ["item", "item.a", "item.a.b", "items.a"]:
        wire.publish(key, key)
    assert wire.settle() == keys


def test_a_queue_gets_one_copy_however_many_bindings_match(wire):
    wire.subscribe("q", bindings=["a.*|#.b", "a.b"])
    assert wire.publish(1, "a.b") == 1
    assert wire.settle() == [1]


def test_mixed_keys_in_one_frame_keep_their_order_in_each_queue(wire):
    wire.declare("evens", bindings=["0", "2"])
    wire.declare("low", bindings=["0", "1"], durable=False)
    wire.send([{"type": 1, "extend": str(n % 3), "content": n} for n in range(300)])
    for queue, kept in (("evens", (0, 2)), ("low", (0, 1))):
        arrived = wire.command("peek", queue=queue, limit=999)
        assert [message["content"] for message in arrived] == [n for n in range(300) if n % 3 in kept]


@pytest.mark.parametrize("storage", [{}, {"storage": "memory"}])
def test_consumers_share_a_queue_and_listeners_each_get_a_copy(start, connect, codec, storage):
    broker = start(**storage)
    first, second, *listeners = [connect(broker, codec) for _ in range(4)]
    for consumer in (first, second):
        consumer.subscribe("q", ack=True)
    for listener in listeners:
        listener.subscribe("q")
    first.fill("q", range(10))
    assert [listener.contents(10) for listener in listeners] == [list(range(10))] * 2
    assert sorted(first.contents(5) + second.contents(5)) == list(range(10))
    assert first.queue("q")["unacked"] == 10


def test_a_trickle_goes_to_each_consumer_in_turn(broker, connect):
    consumers = [connect(broker) for _ in range(3)]
    for consumer in consumers:
        consumer.subscribe("q", ack=True)
    for number in range(9):
        consumers[0].publish(number, "q")
    assert [len(consumer.settle()) for consumer in consumers] == [3, 3, 3]


def test_a_listener_takes_what_it_is_sent_unless_acks_are_required(wire):
    wire.declare("plain", require_ack=False)
    wire.declare("jobs")
    for queue in ("plain", "jobs"):
        wire.publish(queue, queue)
    wire.subscribe(["plain", "jobs"])
    assert sorted(wire.contents(2)) == ["jobs", "plain"]
    assert (wire.depth("plain"), wire.depth("jobs")) == (0, 1)


def test_a_message_stays_until_a_paused_listener_has_it(broker, connect, wire):
    listener = connect(broker)
    wire.subscribe("q", ack=True)
    listener.subscribe("q", prefetch=0)
    wire.fill("q", ["acked", "rejected"])
    acked, rejected = wire.take(2)
    wire.ack(acked)
    wire.nack(rejected, requeue=False)
    assert (listener.settle(), len(wire.dead_letters(1))) == ([], 1)
    listener.subscribe([], prefetch=1)
    assert listener.contents(2) == ["acked", "rejected"]
    assert wire.depth("q") == 0


@pytest.mark.parametrize("busy", ["with another queue", "paused"])
def test_a_job_offered_to_a_busy_consumer_goes_on_to_an_idle_one(broker, connect, busy):
    first, idle = connect(broker), connect(broker)
    first.subscribe(["q", "other"], ack=True, prefetch=0 if busy == "paused" else 1)
    idle.subscribe("q", ack=True)
    first.publish("long job", "other")
    first.settle()
    first.publish("job", "q")
    assert idle.contents(1) == ["job"]


def test_no_longer_requiring_acks_lets_go_of_what_listeners_have_had(wire):
    wire.declare("q", require_ack=True)
    wire.subscribe("q")
    wire.publish(1, "q")
    wire.receive()
    wire.declare("q", require_ack=False)
    assert wire.depth("q") == 0


def test_prefetch_bounds_a_connection_and_can_be_changed(broker, connect, codec):
    wire = connect(broker, codec)
    wire.subscribe(["a", "b"], ack=True, prefetch=3)
    wire.fill("a", range(10))
    wire.fill("b", range(10))
    assert len(wire.settle()) == 3
    wire.ack(wire.receive())
    assert len(wire.settle()) == 3
    wire.subscribe("a", prefetch=6)
    assert len(wire.settle()) == 6
    wire.subscribe([], prefetch=0)
    wire.ack(wire.receive())
    assert len(wire.settle()) == 5


@pytest.mark.parametrize("leave", ["close", "drop", "unsubscribe"])
def test_what_a_consumer_held_comes_back_in_order_with_no_attempt_counted(broker, connect, leave):
    first, second = connect(broker), connect(broker)
    first.subscribe("q", ack=True, prefetch=5)
    first.fill("q", range(5))
    held = first.take(5)
    first.ack(held.pop(1))
    second.subscribe("q", ack=True)
    first.request({"type": 6, "extend": "q"}) if leave == "unsubscribe" else getattr(first, leave)()
    assert second.take(4) == held


def test_an_ack_for_what_another_holds_changes_nothing(broker, connect, codec):
    holder, other = connect(broker), connect(broker, codec)
    holder.subscribe("q", ack=True)
    holder.publish(1, "q")
    message = holder.receive()
    other.subscribe("q", ack=True)
    other.ack(message, {"id": 999})
    other.nack(message, requeue=False)
    other.ack({"queue": "missing", "id": 1})
    assert holder.queue("q")["unacked"] == 1


@pytest.mark.parametrize("prefetch", [1, 100])
@pytest.mark.parametrize("restarted", [False, True])
def test_backlogged_queues_are_served_by_transfer_size(serve, connect, prefetch, restarted):
    served = serve()
    wire = connect(served)
    for queue, size in (("high", 10), ("low", 1)):
        wire.declare(queue, transfer_size=size, require_ack=True)
        wire.fill(queue, range(1500))
    if restarted:
        wire = connect(served.restart())
        for queue in ("high", "low"):
            wire.command("peek", queue=queue, limit=1)
    wire.subscribe(["high", "low"], ack=True, prefetch=prefetch)
    counts = Counter()
    for _ in range(1100):
        message = wire.receive()
        counts[message["queue"]] += 1
        wire.send({"type": 2, "extend": message["queue"], "content": message["id"]})
    assert abs(counts["low"] - 100) <= 1 + prefetch // 11  # room for many rounds is taken in runs


def test_large_messages_do_not_starve_the_smaller_transfer_size(wire):
    for queue, size in (("high", 3), ("low", 1)):
        wire.declare(queue, transfer_size=size)
        wire.fill(queue, ["x" * 600_000] * 12)
    wire.subscribe(["high", "low"])
    assert Counter(message["queue"] for message in wire.take(12)) == {"high": 9, "low": 3}


def test_a_delayed_message_waits_and_its_ttl_starts_when_it_is_due(broker, connect, codec):
    wire = connect(broker, codec)
    wire.subscribe("q", ack=True)
    sent = time.time()
    wire.publish("later", "q", delay=1.0, ttl=0.9)
    wire.publish("now", "q")
    assert wire.contents(2) == ["now", "later"]
    assert time.time() - sent >= 1.0


def test_subscribing_without_create(wire):
    with pytest.raises(Error, match="not_found"):
        wire.subscribe(["new", "missing"], create=False)
    assert wire.queue("new") is None


def test_connections_lists_who_holds_what(broker, connect, wire):
    worker = connect(broker, headers={"HanMQ-Name": "w%C3%A9"})
    worker.subscribe("q", ack=True)
    worker.publish(1, "q")
    worker.receive()
    busiest = wire.command("connections")[0]
    assert (busiest["name"], busiest["queues"], busiest["unacked"]) == ("wé", ["q"], 1)
    assert eventually(lambda: wire.command("connections")[0]["oldest_unacked_age"]) > 0


def test_a_consumer_that_has_had_its_share_gets_what_another_leaves(broker, connect, wire):
    wire.declare("q")
    stays, leaves = connect(broker), connect(broker)
    for consumer in (stays, leaves):
        consumer.subscribe(["q"], ack=True, prefetch=1)
    wire.fill("q", [1, 2])
    held, _ = stays.receive(), leaves.receive()
    wire.fill("q", [3, 4, 5])
    leaves.close()
    eventually(lambda: wire.queue("q")["ready"] == 4)
    for _ in range(4):
        stays.ack(held)
        held = stays.receive()
    assert wire.queue("q")["ready"] == 0
