"""Queues and exchanges that are declared over AMQP, in what the comparison with RabbitMQ cannot reach."""

import time
from itertools import pairwise

import pytest
from pika.spec import Basic, Channel, Exchange, Queue, Tx

from hanmq.testing import Broker
from tests.support.amqp import Closed
from tests.support.waiting import eventually
from tests.support.wire import Error

DYING = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


def bodies(messages):
    return [message.body.decode() for message in messages]


def test_only_what_is_durable_outlives_a_restart(tmp_path, amqp):
    config = {"storage": str(tmp_path), "min_free_disk": 0}
    with Broker(config) as broker:
        channel = amqp(broker).channel()
        channel.exchange("front", "topic")
        channel.exchange("back", "fanout", internal=True)
        channel.exchange("passing", durable=False)
        channel.call(Exchange.Bind(0, "back", "front", "a|b.#"))
        for name, flags in {"kept": {}, "used": {"auto_delete": True}, "transient": {"durable": False}}.items():
            channel.declare(name, DYING, **flags)
            channel.bind(name, "back")
            channel.bind(name, "passing")
        channel.declare("mine", exclusive=True)
        channel.consume("used")
        assert channel.publish("before", "a|b", "front", priority=3)
    with Broker(config) as broker:
        channel = amqp(broker).channel()
        assert channel.publish("after", "a|b.c", "front") and channel.publish("elsewhere", "a", "front")
        first, second = channel.get("kept"), channel.get("kept")
        assert (first.body, first.exchange, first.priority, first.redelivered) == (b"before", "front", 3, True)
        assert (second.body, second.redelivered, second.message_count) == (b"after", False, 0)
        assert channel.count("used") == 2
        for gone in (
            lambda: channel.count("transient"),
            lambda: channel.count("mine"),
            lambda: channel.publish("", "", "passing"),
        ):
            with pytest.raises(Closed, match="404"):
                gone()
            channel.open()
        with pytest.raises(Closed, match="406.*inequivalent arg 'x-dead-letter-exchange'"):
            channel.declare("kept")


def test_a_queue_from_the_file_or_a_template_keeps_its_settings(start, amqp, connect):
    broker = start(queues={"celery": {"transfer_size": 9}}, templates={"t.*": {"max_attempts": 1}})
    channel, wire = amqp(broker).channel(), connect(broker)
    for name, ttl in (("celery", 5000), ("t.a", 7000), ("t.a", 9000)):
        channel.declare(name, {"x-message-ttl": ttl})
    settings = [wire.queue(name)["settings"] for name in ("celery", "t.a")]
    assert [(one["transfer_size"], one["max_attempts"], one["ttl"]) for one in settings] == [(9, 10, None), (5, 1, 7)]
    channel.publish("fails", "t.a")
    channel.send(Basic.Nack(channel.get("t.a").delivery_tag))
    assert wire.dead_letters(1)[0]["headers"]["x-reason"] == "max_attempts"


def test_an_operator_can_pause_a_queue_that_a_program_declared(channel, wire):
    channel.declare("q", DYING)
    assert wire.queue("q")["settings"]["bindings"] == []
    wire.command("pause", queue="q")
    channel.declare("q", DYING)
    channel.publish("held", "q")
    assert channel.get("q") is None
    wire.command("resume", queue="q")
    assert channel.drain("q") == ["held"]


@pytest.mark.parametrize(
    "arguments",
    [{"x-max-priority": 5}, {"x-queue-type": "stream"}, {"x-message-ttl": "5"}, {"x-dead-letter-routing-key": "k"}],
    ids=str,
)
def test_an_argument_that_cannot_take_effect_is_refused_by_name(channel, arguments):
    with pytest.raises(Closed, match=f"channel 406.*{next(iter(arguments))}"):
        channel.declare("q", arguments)
    assert channel.open().declare("q", {"x-unknown": 1, "x-message-ttl": 2**62, "x-expires": 2**62}).queue == "q"


def test_a_message_may_die_again_and_a_cycle_with_no_rejection_is_dropped(channel, wire):
    channel.declare("work", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "wait"})
    channel.declare("wait", {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "work", "x-message-ttl": 1})
    channel.consume("work")
    channel.publish("retried", "work", expiration="60000", headers={"x-death": "forged", "own": 1})
    for _ in range(2):
        channel.send(Basic.Reject(channel.receive().delivery_tag, False))
    message = channel.receive()
    deaths = [(death["queue"], death["reason"], death["count"]) for death in message.headers["x-death"]]
    assert (deaths, message.expiration) == ([("wait", "expired", 2), ("work", "rejected", 2)], None)
    assert (message.headers["own"], message.headers["x-first-death-queue"]) == (1, "work")
    assert message.headers["x-death"][1]["original-expiration"] == "60000"
    channel.declare("round", {"x-dead-letter-exchange": "", "x-message-ttl": 1})
    channel.publish("for ever", "round")
    eventually(lambda: wire.queue("round")["totals"]["dropped"] == 1)
    assert wire.depth("round") == wire.depth("dead-letter") == 0


def test_the_delivery_limit_counts_nacks_and_closed_channels(channel):
    channel.declare("dead")
    channel.declare("q", {"x-delivery-limit": 1, "x-queue-type": "quorum", **DYING})
    channel.publish("poison", "q")
    channel.send(Basic.Nack(channel.get("q").delivery_tag))
    assert channel.get("q").redelivered
    channel.close()
    assert (
        eventually(lambda: channel.open().get("dead") or channel.close()).headers["x-death"][0]["reason"]
        == "delivery_limit"
    )


def test_a_full_queue_nacks_at_once_and_others_still_get_the_message(channel, broker, amqp, wire):
    for name, arguments in {"small": {"x-max-length": 1, "x-overflow": "reject-publish"}, "large": {}}.items():
        channel.declare(name, arguments)
        channel.bind(name, "amq.fanout")
    assert [channel.publish(body, "", "amq.fanout") for body in "ab"] == [True, False]
    (careless := amqp(broker).channel(confirms=False)).publish("c", "", "amq.fanout")
    assert (careless.drain("small"), careless.drain("large")) == (["a"], ["a", "b", "c"])
    assert wire.queue("small")["totals"]["dropped"] == 2


def test_an_unused_queue_expires_with_its_messages(channel, wire):
    channel.declare("dead")
    channel.declare("q", {"x-expires": 1500, **DYING})
    channel.publish("a", "q")
    held = channel.get("q")
    eventually(lambda: wire.queue("q") is None)
    channel.send(Basic.Ack(held.delivery_tag))
    assert channel.count("dead") == 0


def test_a_delayed_exchange_heeds_x_delay(channel):
    channel.exchange("later", "x-delayed-message", {"x-delayed-type": "direct"})
    channel.declare("q")
    channel.bind("q", "later", "k")
    channel.consume("q")
    sent = time.monotonic()
    channel.publish("slow", "k", "later", headers={"x-delay": 200})
    channel.publish("elsewhere it means nothing", "q", headers={"x-delay": 10**9})
    assert sorted(bodies([channel.receive(), channel.receive()])) == ["elsewhere it means nothing", "slow"]
    assert time.monotonic() - sent >= 0.2


def test_an_exclusive_queue_is_locked_in_every_protocol_and_goes_with_its_connection(broker, amqp, wire):
    owner = amqp(broker)
    name = owner.channel().declare(exclusive=True).queue
    with pytest.raises(Error, match="conflict.*exclusive"):
        wire.subscribe(name)
    owner.drop()
    eventually(lambda: wire.queue(name) is None)


def test_one_consumer_is_active_at_a_time_or_has_the_queue_to_itself(channel, broker, amqp, wire):
    channel.declare("q", {"x-single-active-consumer": True})
    first, second = channel, amqp(broker).channel()
    tags = [each.consume("q", no_ack=True) for each in (first, second)]
    for body in "ab":
        channel.publish(body, "q")
    assert (bodies(first.settle()), second.settle()) == (["a", "b"], [])
    first.call(Basic.Cancel(tags[0]))
    channel.publish("c", "q")
    assert second.receive().body == b"c"
    with pytest.raises(Closed, match="403.*exclusive use"):
        first.consume("q", exclusive=True)
    second.call(Basic.Cancel(tags[1]))
    second.consume("q", exclusive=True)
    with pytest.raises(Error, match="exclusive use"):
        wire.subscribe("q")


def test_consumers_with_no_acks_compete(channel):
    channel.declare("q")
    for tag in "ab":
        channel.consume("q", tag, no_ack=True)
    for number in range(6):
        channel.publish(str(number), "q")
    messages = channel.settle()
    assert (bodies(messages), {message.consumer_tag for message in messages}) == (list("012345"), {"a", "b"})


@pytest.mark.parametrize("together", [False, True])
def test_a_new_prefetch_reaches_running_consumers_and_flow_pauses_them(channel, together):
    for name in "pq":
        channel.declare(name)
        for _ in range(6):
            channel.publish("", name)
    channel.qos(2, together)
    for name in "pq":
        channel.consume(name)
    assert len(channel.settle()) == (2 if together else 4)
    channel.qos(3, together)
    assert len(channel.settle()) == (1 if together else 2)
    channel.call(Channel.Flow(False))
    channel.send(Basic.Ack(0, True))
    assert channel.settle() == []
    channel.call(Channel.Flow(True))
    assert len(channel.settle()) == (3 if together else 6)


def test_what_a_lost_consumer_held_comes_to_the_next_all_at_once(channel, broker, amqp):
    channel.declare("q")
    for _ in range(3):
        lost = amqp(broker)
        for body in "ab":
            channel.publish(body, "q")
        (reading := lost.channel()).consume("q")
        while channel.count("q"):
            reading.settle()
        lost.drop()
    channel.consume("q")
    assert all(channel.receive().redelivered for _ in range(6))


def test_acks_in_a_transaction_count_only_once_committed(broker, amqp, wire):
    channel = amqp(broker).channel(confirms=False)
    channel.declare("q")
    channel.call(Tx.Select())
    channel.publish("a", "q")
    assert channel.count("q") == 0
    channel.call(Tx.Commit())
    tag = channel.get("q").delivery_tag
    for end, depth in ((Tx.Rollback(), 1), (Tx.Commit(), 0)):
        channel.send(Basic.Ack(tag))
        channel.call(end)
        assert wire.depth("q") == depth


def test_deleting_a_queue_cancels_its_consumers_after_the_answer(channel):
    channel.declare("q")
    channel.publish("held", "q")
    channel.consume("q", "c")
    tag = channel.receive().delivery_tag
    channel.send(Queue.Delete(0, "q"))
    assert [type(channel.wait(Queue.DeleteOk, Basic.Cancel)) for _ in range(2)] == [Queue.DeleteOk, Basic.Cancel]
    channel.send(Basic.Ack(tag))
    assert channel.settle() == []


def test_get_reads_from_disk_and_waits_for_a_hook(start, amqp):
    broker = start(max_memory=200_000, queues={"hooked": {"prepare": "tests.support.hooks:shout"}})
    channel = amqp(broker).channel()
    channel.declare("q")
    for number in range(40):
        channel.publish(f"{number:10000}", "q")
    assert list(map(int, channel.drain("q"))) == list(range(40))
    channel.publish("quiet", "hooked", content_type="text/plain")
    assert channel.drain("hooked") == ["QUIET"]


def test_a_deleted_queue_of_the_file_is_made_again_from_its_table(start, amqp, connect):
    broker = start(queues={"events": {"retain": 60}, "fed": {"source": "events"}})
    (channel := amqp(broker).channel()).call(Queue.Delete(0, "fed"))
    channel.declare("fed")
    assert connect(broker).queue("fed")["settings"]["source"] == "events"


def test_a_long_history_of_deaths_stays_within_a_frame(channel):
    names = [f"{number:0250}" for number in range(41)]
    for name, following in pairwise([*names, "end"]):
        channel.exchange(following, "fanout")
        channel.declare(name, {"x-dead-letter-exchange": following})
        channel.bind(name, name) if name != names[0] else None
    channel.publish("", names[0], headers={"CC": ["k" * 250] * 20})
    for name in names[:-1]:
        channel.send(Basic.Reject(eventually(lambda name=name: channel.get(name)).delivery_tag, False))
    last = eventually(lambda: channel.get(names[-1]))
    assert len(last.raw) < 131_000 and last.headers["x-death"][0]["queue"] == names[-2]


def test_a_binding_with_both_a_key_and_headers_can_be_unbound_as_it_is_listed(channel, wire):
    channel.exchange("sorting", "headers")
    channel.declare("q")
    channel.bind("q", "sorting", "ignored", {"kind": "pdf"})
    [listed] = wire.queue("q")["settings"]["bindings"]
    assert listed == {"exchange": "sorting", "key": "ignored", "headers": {"kind": "pdf"}, "match": "all"}
    assert wire.command("unbind", queue="q", bindings=[listed]) == 1
    assert wire.queue("q")["settings"]["bindings"] == []
