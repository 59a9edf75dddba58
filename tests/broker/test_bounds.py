"""Memory, reads and writes follow what a job needs, and large requests go in steps."""

import random
import threading

import pytest

from hanmq.storage.memory import MemoryStore
from hanmq_client import Consumer, Producer
from tests.support import hooks
from tests.support.waiting import eventually


class Metered(MemoryStore):
    durable = True
    last = None

    def open(self):
        Metered.last, self.bytes_read, self.changes = self, 0, []

    def commit(self, change):
        self.changes.append(sum(map(len, filter(None, change.rows.values()))))
        super().commit(change)

    def read(self, numbers):
        payloads = super().read(numbers)
        self.bytes_read += sum(map(len, payloads.values()))
        return payloads


METERED = f"{__name__}:Metered"


def in_memory(broker, queue):
    return len(broker._server.node.broker.parts.catalogue.queues[queue].log.segments())


def drain(broker, queue, count, settle=lambda message: message.ack()):
    with Consumer(broker.url) as consumer:
        consumer.register(queue)
        messages = []
        for _ in range(count):
            messages.append(message := consumer.receive(20))
            settle(message)
    return messages


def test_a_backlog_that_trickles_in_with_a_ttl_keeps_few_entries_in_memory(start, connect):
    broker = start(storage=METERED, max_memory=100_000, queues={"q": {"ttl": 600}})
    wire = connect(broker)
    for number in range(600):
        wire.publish(number, "q")
    assert (in_memory(broker, "q") < 100, wire.command("overview")["memory"] < 100_000) == (True, True)
    assert [message.content for message in drain(broker, "q", 600)] == list(range(600))
    eventually(lambda: not Metered.last.payloads)


def test_messages_expire_where_only_the_store_knows_of_them(start, connect):
    wire = connect(start(storage=METERED, max_memory=100_000, queues={"q": {}}))
    for number in range(400):
        wire.publish(number, "q", **({"ttl": 1.5 - number / 400} if number % 2 else {}))
    assert sorted(letter["content"] for letter in wire.dead_letters(200)) == list(range(1, 400, 2))
    assert [message["content"] for message in wire.command("peek", queue="q", limit=999)] == list(range(0, 400, 2))


def test_messages_with_a_delay_each_share_records_and_none_comes_early(start):
    broker, chance = start(storage=METERED, max_memory=500_000, queues={"q": {}}), random.Random(1)
    now = broker._server.node.broker.parts.services.runtime.now
    with Producer(broker.url) as producer:
        for _ in range(20_000):
            delay = chance.uniform(0, 2.5)
            producer.send(now() + delay, "q", wait=False, delay=delay)
    assert len(Metered.last.payloads) < 2000
    early = []
    messages = drain(broker, "q", 20_000, lambda message: (message.ack(), early.append(now() < message.content)))
    assert (len({message.id for message in messages}), any(early)) == (20_000, False)


def test_dead_letters_with_an_error_each_share_records_and_keep_their_own(start, connect):
    broker = start(storage=METERED, queues={"q": {}})
    connect(broker).fill("q", range(5000))
    drain(broker, "q", 5000, lambda message: message.nack(requeue=False, error=f"error {message.content}"))
    letters = connect(broker).dead_letters(5000)
    assert [letter["headers"]["x-error"] for letter in letters] == [f"error {letter['content']}" for letter in letters]
    assert (len(letters), len(Metered.last.payloads) < 1000) == (5000, True)


def test_retries_do_not_read_their_batches_again(start):
    broker, chance = start(storage=METERED, max_memory=8_000_000, queues={"q": {}}), random.Random(1)
    with Producer(broker.url) as producer:
        producer.send_many([bytes(1000)] * 20_000, "q")

    def settle(message):
        message.nack(delay=chance.uniform(0.5, 1)) if message.attempt == 1 and message.id % 10 == 0 else message.ack()

    with Consumer(broker.url, prefetch=200) as consumer:
        consumer.register("q")
        consumer.on_message(settle)
        broker.wait_idle("q", 60)
    assert Metered.last.bytes_read < 2 * 22_000_000


def test_a_backlog_is_read_once_while_in_memory_queues_are_full(start, connect):
    broker = start(storage=METERED, max_memory=8_000_000, queues={"q": {}, "hog": {"durable": False}})
    wire = connect(broker)
    wire.fill("hog", ["x" * 999_000] * 8)
    for _ in range(30):
        wire.fill("q", ["x" * 1000] * 100)
    wire.subscribe("q", ack=True, prefetch=7)
    for _ in range(300):
        wire.ack(*wire.take(5))
    assert Metered.last.bytes_read < 3_500_000


@pytest.mark.parametrize("left", ["retried", "held", "newest"])
def test_the_memory_of_an_in_memory_queue_follows_what_is_left(broker, wire, left):
    limits = {"max_messages": 10, "overflow": "drop_oldest"} if left == "newest" else {}
    for queue in map(str, range(10)):
        wire.declare(queue, durable=False, **limits)
        wire.fill(queue, ["x" * 1000] * 500)
        if left != "newest":
            wire.subscribe(queue, ack=True, prefetch=1000, batch=True)
            messages = wire.take(500)
            kept = messages.pop(250)
            wire.ack(*messages)
            if left == "retried":
                wire.nack(kept, delay=600)
    eventually(lambda: wire.command("overview")["memory"] < 200_000)
    assert {len(message["content"]) for message in wire.command("peek", queue="7")} == {1000}


def test_one_more_binding_writes_one_more_row(start, connect):
    wire = connect(start(storage=METERED))
    wire.declare("q", bindings=[f"key.{number}" for number in range(3000)])
    Metered.last.changes.clear()
    wire.command("bind", queue="q", bindings=["one.more"])
    assert (sum(Metered.last.changes) < 200, wire.publish(1, "one.more")) == (True, 1)


def test_purge_peek_and_replay_go_by_id_across_delays_and_retries(start, connect):
    wire = connect(start(storage=METERED, max_memory=100_000, queues={"q": {}}))
    for number in range(300):
        wire.publish(number, "q", delay=[0, 9000 - number, 600][number % 3])
    wire.subscribe("q", ack=True, prefetch=10)
    held = wire.take(10)
    wire.subscribe([], prefetch=0)
    for message in held:
        wire.nack(message, delay=60)

    def peek(**filters):
        return [message["content"] for message in wire.command("peek", queue="q", **filters)]

    eventually(lambda: wire.queue("q")["delayed"] == 210)
    assert (peek(limit=999), peek(limit=7), peek(ids=[300, 5, 1])) == (list(range(300)), list(range(7)), [0, 4, 299])
    assert wire.command("purge", queue="q", limit=250) == 250
    assert peek() == list(range(250, 300))
    assert wire.command("delete", queue="q") == 50
    eventually(lambda: not Metered.last.payloads and not [key for key in Metered.last.rows.copy() if key >= b"s"])


def test_a_large_frame_of_faults_lets_others_go_on_meanwhile(serve, connect):
    broker = serve('storage = "memory"')
    wire, noisy = connect(broker), connect(broker)
    wire.subscribe("q")
    faults = [{"type": 1, "extend": "k" * 300, "content": 1}] * 60_000
    noisy.send([*faults, {"type": 1, "extend": "q", "content": "last"}])
    noisy.error()
    wire.publish("meanwhile", "q")
    noisy.settle()
    assert (len(noisy.errors), wire.contents(2)) == (59_999, ["meanwhile", "last"])


def test_large_frames_beyond_the_budget_all_get_through(start, connect):
    broker = start(max_memory=4_000_000, queues={"q": {}})
    senders = [threading.Thread(target=connect(broker).publish, args=["x" * 3_000_000, "q"]) for _ in range(8)]
    for sender in senders:
        sender.start()
    for sender in senders:
        sender.join()
    assert (connect(broker).depth("q"), broker._server.site.budget._total) == (8, 0)


def test_large_results_of_a_hook_wait_within_a_budget(start, connect):
    broker = start(max_memory=8_000_000, queues={"q": {"prepare": "tests.support.hooks:inflate"}})
    wire = connect(broker)
    wire.fill("q", range(100))
    preparer = broker._server.node.broker.parts.catalogue.queues["q"].preparer
    eventually(lambda: preparer._size and not wire.queue("q")["preparing"])
    assert preparer._size < 20_000_000
    wire.subscribe("q")
    assert [int(content) for content in wire.contents(100)] == list(range(100))


def reads_settle(wire):
    """Whether the store is left alone for fifty round trips."""
    before = Metered.last.bytes_read
    for _ in range(50):
        wire.command("queues")
    return Metered.last.bytes_read == before


def test_due_and_ordinary_messages_are_delivered_when_each_fills_the_cache(start, connect):
    wire = connect(start(storage=METERED, max_memory=100_000))
    wire.declare("q")
    for count, letter in [(1, "a"), (3, "b")]:
        wire.publish(letter * 60_000, "q", delay=0.01)
        eventually(lambda count=count: wire.queue("q")["ready"] == count)
        wire.publish(letter.upper() * 60_000, "q")
    wire.subscribe(["q"], ack=True, prefetch=10)
    assert [content[0] for content in wire.contents(4)] == ["a", "A", "b", "B"]


def test_overflow_reads_past_dead_letters_once(start, connect):
    broker = start(storage=METERED, max_memory=100_000)
    wire, holder = connect(broker), connect(broker)
    wire.declare("target", overflow="drop_oldest", max_messages=5)
    wire.declare("source", dead_letter="target", ttl=0)
    wire.publish("job", "target")
    holder.subscribe(["target"], ack=True, prefetch=1)
    holder.receive()
    for count in range(2, 42):
        wire.publish("x" * 5000, "source")
        eventually(lambda count=count: wire.depth("target") == count)
    eventually(lambda: reads_settle(wire))


def test_nothing_is_read_again_while_a_hook_runs(start, connect):
    hooks.gate.clear()
    queues = {"q": {"prepare": "tests.support.hooks:wait"}}
    wire = connect(start(storage=METERED, max_memory=100_000, queues=queues))
    for _ in range(3):
        wire.publish("x" * 60_000, "q")
    wire.subscribe(["q"], ack=True)
    try:
        eventually(lambda: reads_settle(wire))
    finally:
        hooks.gate.set()
    assert len(wire.take(3)) == 3


def test_dead_letters_go_to_disk_when_their_target_is_in_memory_and_that_is_full(start, connect):
    wire = connect(start(max_memory=100_000))
    wire.declare("target", durable=False)
    wire.declare("source", dead_letter="target", ttl=0)
    for count in range(1, 11):
        wire.publish("x" * 60_000, "source")
        eventually(lambda count=count: wire.depth("target") + wire.depth("dead-letter") == count)
    assert wire.depth("target") == 2


def test_what_a_listener_has_had_leaves_the_disk_too_when_acks_stop_being_required(start, connect):
    broker = start(max_memory=100_000)
    wire, listener = connect(broker), connect(broker)
    wire.declare("q")
    listener.subscribe(["q"])
    for _ in range(100):
        wire.publish("x" * 2000, "q")
    listener.take(100)
    wire.declare("q", require_ack=False)
    eventually(lambda: wire.depth("q") == 0)
