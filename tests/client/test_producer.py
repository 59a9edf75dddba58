import asyncio
import logging
import pickle
import threading
from decimal import Decimal

import pytest

from hanmq_client import AsyncProducer, HanMQError, Producer, Refused, Unconfirmed
from tests.support.proxy import Proxy
from tests.support.served import free_port
from tests.support.waiting import eventually


def test_content_arrives_as_its_type_with_every_field(broker, clients):
    producer, consumer = clients.producer(broker, routing_key="q"), clients.consumer(broker, "q")
    contents = ["é", b"\xff", {"n": [1, None]}, 3, None, "", 10**30]
    assert producer.send(contents[0], date="then", headers={"h": 1}, ttl=60) == 1
    producer.send_many(contents[1:])
    first, *rest = messages = [consumer.receive(20) for _ in contents]
    assert [(m.content, type(m.content)) for m in messages] == [(content, type(content)) for content in contents]
    assert (first.routing_key, first.queue, first.id, first.attempt) == ("q", "q", 1, 1)
    assert (first.date, first.headers, rest[0].headers, rest[0].date[-1]) == ("then", {"h": 1}, {}, "Z")


def test_a_number_too_large_for_python_does_not_break_the_consumer(broker, clients, wire):
    consumer = clients.consumer(broker, "q")
    wire.send('{"type":1,"extend":"q","content":[1,1e999,1e99999999999999999999]}')
    one, large, endless = consumer.receive(20).content
    assert (type(one), large, endless) == (int, Decimal("1e999"), float("inf"))
    clients.producer(broker).send([one, large], "q")
    assert consumer.receive(20).content == [1, large]


@pytest.mark.parametrize(
    ("content", "key", "options"),
    [
        (object(), "q", {}),
        ([float("nan")], "q", {}),
        ("\ud800", "q", {}),
        (1, 5, {}),
        (1, None, {}),
        (1, "\ud800", {}),
        (1, "q", {"tll": 1}),
        (1, "q", {"ttl": -1}),
    ],
)
def test_what_cannot_be_sent_fails_in_its_own_call(broker, clients, content, key, options):
    producer, consumer = clients.producer(broker), clients.consumer(broker, "q")
    producer.send("before", "q", wait=False)
    with pytest.raises((TypeError, ValueError)):
        producer.send(content, key, wait=False, **options)
    producer.send("after", "q")
    assert [consumer.receive(20).content for _ in range(2)] == ["before", "after"]


def test_an_unroutable_message_returns_zero_and_logs(broker, clients, caplog):
    assert clients.producer(broker).send(1, "nowhere") == 0
    assert ("hanmq_client", logging.WARNING, "No queue is bound to the key 'nowhere'.") in caplog.record_tuples


def test_flush_raises_for_the_pipelined_messages_that_failed(start, clients, connect):
    broker = start(max_content=100, max_frame=1000, queues={"q": {}})
    producer, bad = clients.producer(broker), ["x" * 101, "y" * 5000]
    with pytest.raises(Refused, match="2 messages not stored") as refusal:
        producer.send_many([*["a" * 90] * 20, *bad, "b"], "q")
    assert (refusal.value.code, sorted(refusal.value.messages)) == ("too_large", [(content, "q") for content in bad])
    with pytest.raises(Refused, match="not_found"):
        producer.send(1, "q", exchange="missing")
    producer.flush()
    assert [message["content"][0] for message in connect(broker).command("peek", queue="q")] == [*"a" * 20, "b"]


def test_send_many_raises_for_its_own_messages_and_flush_for_the_others(broker, clients):
    producer = clients.producer(broker)
    producer.send("theirs", "q", wait=False, exchange="missing")
    producer.send_many(["fine"], "q")
    with pytest.raises(Refused) as mine:
        producer.send_many(["mine"], "q", exchange="missing")
    assert producer.failed == 1
    with pytest.raises(Refused) as theirs:
        producer.flush()
    assert (mine.value.messages, theirs.value.messages) == ([("mine", "q")], [("theirs", "q")])


def test_with_no_broker_calls_fail_within_the_timeout(clients):
    producer = clients.producer(f"ws://127.0.0.1:{free_port()}/", timeout=0.2)
    with pytest.raises(Unconfirmed, match="Cannot reach a broker.*nothing is listening"):
        producer.send("waited for", "q")
    with pytest.raises(Unconfirmed, match="not sent"):
        for _ in range(100):
            producer.send(bytes(2**20), "q", wait=False)
    with pytest.raises(Unconfirmed, match="messages not confirmed") as unconfirmed:
        producer.close()
    assert 8 <= len(unconfirmed.value.messages) <= 10
    with pytest.raises(HanMQError, match="closed"):
        producer.send(1, "q", wait=False)


def test_the_first_url_that_answers_is_used(broker, clients, monkeypatch):
    dead = f"127.0.0.1:{free_port()}"
    assert clients.producer([dead, broker.url.replace("ws", "http")]).send(1, "q") == 0
    monkeypatch.setenv("HANMQ_URL", f"{dead}, {broker.url}")
    assert clients.producer(None).send(1, "q") == 0


def test_what_was_unconfirmed_is_sent_again_in_order(start, clients, connect, stack):
    broker = start(keepalive=0.2, queues={"q": {}})
    proxy = stack.enter_context(Proxy(int(broker.url.split(":")[2][:-1])))
    producer = clients.producer(proxy)
    producer.send(0, "q")
    proxy.silence()
    proxy.heal()
    for number in range(1, 50):
        producer.send(number, "q", wait=False, ttl=60 + number % 2)
    producer.flush()
    assert [message["content"] for message in connect(broker).command("peek", queue="q")] == list(range(50))


def test_threads_share_a_producer_and_each_keeps_its_order(broker, clients):
    consumer = clients.consumer(broker, "q")
    with Producer(broker.url) as producer:

        def send(name):
            for number in range(3000):
                producer.send([name, number], "q", wait=number % 500 == 0)

        threads = [threading.Thread(target=send, args=[name]) for name in range(6)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    received = []
    consumer.on_message(lambda message: received.append(message.content))
    eventually(lambda: len(received) == 18_000)
    for name in range(6):
        assert [number for sender, number in received if sender == name] == list(range(3000))


def test_a_producer_that_is_dropped_flushes_and_leaves_no_thread(broker, wire):
    wire.declare("q")
    before = set(threading.enumerate())
    Producer(broker.url).send(1, "q", wait=False)
    eventually(lambda: set(threading.enumerate()) <= before)
    assert wire.depth("q") == 1


def test_a_message_that_failed_can_be_sent_again_as_it_was(broker, clients, wire):
    producer = clients.producer(broker)
    options = {"headers": {"h": [1]}, "date": "then", "exchange": "later", "ttl": 600, "delay": 0.01}
    producer.send({"n": 1}, "k", wait=False, **options)
    with pytest.raises(Refused) as refusal:
        producer.flush()
    [message] = pickle.loads(pickle.dumps(refusal.value)).messages
    assert (message.content, message.routing_key, message.options) == ({"n": 1}, "k", options)
    wire.command("declare", exchange="later", kind="fanout")
    wire.subscribe("q", bindings=[{"exchange": "later"}])
    producer.send(*message, **message.options)
    assert wire.receive()["headers"] == {"h": [1]}


def test_a_lone_caller_reads_its_own_confirm(broker, caplog):
    with Producer(broker.url) as producer:
        for _ in range(50):
            producer.send(1, "nowhere")
    readers = [record.thread for record in caplog.records if "No queue is bound" in record.message]
    assert threading.get_ident() in readers


@pytest.mark.parametrize("wait", [True, False])
def test_an_async_producer_serves_one_event_loop_after_another(broker, wire, wait):
    wire.declare("q")
    producer = AsyncProducer(broker.url)
    for number in range(3):
        asyncio.run(producer.send(number, "q", wait=wait))
        assert wire.depth("q") == number + 1
    asyncio.run(producer.close())
    with pytest.raises(HanMQError, match="closed"):
        asyncio.run(producer.send(3, "q", wait=wait))


def test_an_async_producer_says_so_when_its_event_loop_is_another(broker):
    producer = AsyncProducer(broker.url)
    with asyncio.Runner() as first:
        first.run(producer.connect())
        with pytest.raises(HanMQError, match="another event loop"):
            asyncio.run(producer.send(1, "q"))
