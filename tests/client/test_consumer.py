import asyncio
import threading
import time
from collections import Counter

import pytest

from hanmq.testing import Broker
from hanmq_client import AsyncConsumer, AsyncProducer, Consumer, HanMQError, Producer, Refused
from hanmq_client.session import incoming
from tests.support.proxy import Proxy
from tests.support.waiting import eventually


def test_receive_gives_none_until_there_is_a_message(broker, clients, wire):
    consumer = clients.consumer(broker, "q")
    assert [consumer.receive(timeout) for timeout in [0, 0.001, 0.01] * 10] == [None] * 30
    wire.publish("here", "q")
    assert consumer.receive(20).content == "here"


def test_nothing_is_acked_implicitly_and_close_returns_the_rest(broker, clients, wire):
    consumer = clients.consumer(broker, "q", prefetch=10)
    wire.fill("q", range(4))
    acked, nacked, _ = (consumer.receive(20) for _ in range(3))
    acked.ack()
    acked.nack()
    nacked.nack(delay=0)
    nacked.ack()
    consumer.close()
    assert [(m["content"], m["attempt"]) for m in wire.command("peek", queue="q")] == [(1, 2), (2, 1), (3, 1)]
    with pytest.raises(HanMQError, match="closed"):
        consumer.receive(0)


def test_a_handler_gets_earlier_messages_and_its_error_reaches_the_dead_letter(broker, clients, wire):
    wire.declare("q", max_attempts=2, retry_delay=0.05)
    consumer, seen = clients.consumer(broker, "q"), []
    wire.fill("q", [1, 0, 2])
    consumer.on_message(lambda message: seen.append(1 / message.content))
    broker.wait_idle("q")
    assert seen == [1, 0.5]
    assert wire.dead_letters(1)[0]["headers"]["x-error"] == "ZeroDivisionError: division by zero"


def test_register_appends_or_replaces(broker, clients, wire):
    consumer = clients.consumer(broker, "a", "b")
    wire.fill("a", ["left behind"])
    eventually(lambda: consumer.buffered)
    consumer.register("c", append=False, ack=False, bindings=["k.*"])
    with pytest.raises(Refused, match="not_found"):
        consumer.register("missing", create=False)
    wire.publish("heard", "k.1")
    assert consumer.receive(20).content == "heard"
    assert (wire.queue("a")["ready"], wire.queue("b")["subscribers"], wire.queue("c")["temporary"]) == (1, 0, True)


def test_a_deleted_queue_is_raised_by_receive_and_by_run(broker, clients, wire):
    receiving, running = clients.consumer(broker, "q"), clients.consumer(broker, "q")
    running.on_message(print)
    wire.command("delete", queue="q")
    for call in (receiving.receive, running.run):
        with pytest.raises(Refused, match="queue_deleted"):
            call()
    assert receiving.receive(0) is None


def test_slow_consumer_reaches_the_application_which_can_then_go_on(start, clients, connect, monkeypatch):
    monkeypatch.setattr("hanmq.broker.queues.subscribers.SLOW_FOR", 0.1)
    broker = start(max_lag=1000)
    consumer, wire = clients.consumer(broker, prefetch=0), connect(broker)
    consumer.register("q", ack=False)
    wire.subscribe("q")
    wire.fill("q", range(100))
    with pytest.raises(Refused, match="slow_consumer"):
        consumer.receive(20)
    eventually(lambda: wire.queue("q")["subscribers"] == 2)


def test_a_caller_that_gathers_before_acking_is_not_starved(broker, clients, wire):
    consumer = clients.consumer(broker, "q")
    wire.fill("q", range(1500))
    for _ in range(3):
        for message in [consumer.receive(20) for _ in range(500)]:
            message.ack()
    broker.wait_idle("q")


def test_nor_is_it_by_messages_that_are_dealt_out_singly_as_suspects(broker, clients, connect, wire):
    wire.declare("q", require_ack=True)
    wire.fill("q", range(8))
    for count in (8, 8):
        crashing = connect(broker)
        crashing.subscribe("q", ack=True)
        crashing.take(count)
        crashing.drop()
        eventually(lambda: not wire.queue("q")["subscribers"])
    consumer = clients.consumer(broker, "q", prefetch=8)
    assert [consumer.receive(20).content for _ in range(8)] == list(range(8))


def test_four_consumers_share_slow_jobs_whoever_starts_first(broker, stack, wire):
    wire.declare("q", require_ack=True)
    wire.fill("q", range(40))
    done, together = Counter(), threading.Barrier(4)

    def work(name):
        together.wait(20)  # a job ends only while all four have one, so a hoarder would stop them all
        time.sleep(0.11)
        done[name] += 1

    for name in range(4):
        consumer = stack.enter_context(Consumer(broker.url))
        consumer.register("q")
        consumer.on_message(lambda _, name=name: work(name))
    broker.wait_idle("q", 30)
    assert list(done.values()) == [10] * 4


def test_prefetch_grows_while_the_consumer_keeps_up_and_falls_when_it_idles(broker, clients, wire):
    consumer, most = clients.consumer(broker, "q"), [0]
    consumer.on_message(lambda _: most.append(max(most.pop(), consumer.buffered)))
    wire.fill("q", range(20_000))
    broker.wait_idle("q")
    assert most[0] > 100
    [channel] = [c.channels[0] for c in broker._server.node.broker.connections if c.channels[0].consumers]
    eventually(lambda: channel.outbox.credit.prefetch == 1)


def test_a_listener_that_is_not_read_buffers_only_so_much(broker, clients, wire, monkeypatch):
    monkeypatch.setattr(incoming, "BUFFER_WEIGHT", 1_000_000)
    consumer = clients.consumer(broker)
    consumer.register("q", ack=False)
    for _ in range(60):
        wire.publish("x" * 500_000, "q")
    assert wire.depth("q") > 30
    assert all(consumer.receive(20) for _ in range(60))


def test_a_handler_that_blocks_for_many_keepalives_keeps_its_connection(start, connect, stack):
    broker = start(keepalive=0.15)
    consumer, wire = stack.enter_context(Consumer(broker.url)), connect(broker)
    consumer.register("q")
    consumer.on_message(lambda _: time.sleep(1.2))
    wire.publish(1, "q")
    broker.wait_idle("q")
    totals = wire.queue("q")["totals"]
    assert (totals["delivered"], totals["acked"]) == (1, 1)


def test_when_the_network_goes_silent_both_sides_notice(start, clients, connect, stack):
    broker = start(keepalive=0.2)
    proxy, wire = stack.enter_context(Proxy(int(broker.url.split(":")[2][:-1]))), connect(broker)
    consumer = clients.consumer(proxy, "q")
    wire.publish("held", "q")
    assert consumer.receive(20).content == "held"
    wire.subscribe("q", ack=True)
    proxy.silence()
    proxy.heal()
    assert wire.contents(1) == ["held"]
    wire.close()
    assert consumer.receive(20).content == "held"


@pytest.mark.parametrize("how", ["restart", "crash_and_restart"])
def test_both_clients_carry_on_across_a_restart(serve, clients, how):
    served, seen = serve(), set()
    producer, consumer = clients.producer(served), clients.consumer(served, "q")
    consumer.on_message(lambda message: seen.add(message.content))
    producer.send_many(range(5000), "q", wait=False)
    getattr(served, how)()
    producer.send_many(range(5000, 10_000), "q")
    eventually(lambda: seen == set(range(10_000)))
    producer.close()
    consumer.close()


def test_close_waits_for_running_handlers(broker, wire):
    consumer, inside, finish = Consumer(broker.url), threading.Barrier(4), threading.Event()
    consumer.register("q")
    consumer.on_message(lambda _: (inside.wait(20), finish.wait(20)), concurrency=3)
    wire.fill("q", range(10))
    inside.wait(20)
    (closing := threading.Thread(target=consumer.close)).start()
    eventually(lambda: consumer._session.closing)
    finish.set()
    closing.join()
    assert [(m["content"], m["attempt"]) for m in wire.command("peek", queue="q")] == [(n, 1) for n in range(3, 10)]


def test_a_handler_may_close_its_own_consumer(broker, wire):
    consumer = Consumer(broker.url)
    consumer.register("q")
    consumer.on_message(lambda _: consumer.close())
    wire.fill("q", range(2))
    consumer.run()
    assert wire.depth("q") == 1


def test_leaving_by_an_exception_nacks_the_message_in_hand(broker, wire):
    wire.declare("q", require_ack=True)
    wire.fill("q", range(2))
    with pytest.raises(KeyError), Consumer(broker.url) as consumer:
        consumer.register("q")
        for _ in consumer:
            raise KeyError("oops")
    assert [message["attempt"] for message in wire.command("peek", queue="q")] == [2, 1]
    assert wire.queue("q")["last_error"] == "KeyError: 'oops'"


def test_a_blocking_consumer_refuses_a_coroutine_handler(broker):
    with Consumer(broker.url) as consumer, pytest.raises(TypeError, match="AsyncConsumer"):
        consumer.on_message(asyncio.sleep)


async def test_coroutine_handlers_run_side_by_side(broker):
    together, done = asyncio.Barrier(5), []

    async def handle(message):
        await together.wait()
        done.append(message.content)
        if len(done) == 10:
            await consumer.close()

    async with AsyncProducer(broker.url) as producer, AsyncConsumer(broker.url) as consumer:
        await consumer.register("q")
        consumer.on_message(handle, concurrency=5)
        assert await asyncio.gather(*(producer.send(number, "q") for number in range(10))) == [1] * 10
        await consumer.run()
    broker.wait_idle("q", 0)
    assert sorted(done) == list(range(10))


async def test_async_iteration_and_leaving_by_an_exception(broker, wire):
    with pytest.raises(KeyError):
        async with AsyncConsumer(broker.url) as consumer:
            await consumer.register("q")
            wire.fill("q", range(3))
            async for message in consumer:
                if message.content:
                    raise KeyError
                message.ack()
    assert [(m["content"], m["attempt"]) for m in wire.command("peek", queue="q")] == [(1, 2), (2, 1)]


async def test_a_handler_that_awaits_something_cancelled_has_failed_and_the_rest_go_on(broker, wire):
    async def handle(message):
        if message.content == 0:
            raise asyncio.CancelledError
        await consumer.close()

    async with AsyncConsumer(broker.url) as consumer:
        await consumer.register("q")
        await asyncio.gather(consumer.unregister("q"), consumer.register("q"))
        consumer.on_message(handle)
        wire.fill("q", range(2))
        await consumer.run()
    assert [(m["content"], m["attempt"]) for m in wire.command("peek", queue="q")] == [(0, 2)]


def test_run_is_not_ended_by_an_error_that_was_already_raised(broker, wire):
    consumer = Consumer(broker.url)
    consumer.register("q")
    wire.command("delete", queue="q")
    with pytest.raises(Refused):
        consumer.receive()
    consumer.register("q")
    consumer.on_message(lambda _: consumer.close())
    wire.publish(1, "q", delay=0.2)
    consumer.run()
    assert wire.depth("q") == 0


def test_the_test_broker_ignores_its_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HANMQ_MAX_CONTENT", "1")
    (tmp_path / "config.toml").write_text("[queues.q]\nbindings = ['k']")
    with (
        Broker() as plain,
        Broker("config.toml") as configured,
        Producer(plain.url) as a,
        Producer(configured.url) as b,
    ):
        assert (a.send("hello", "k"), b.send("hello", "k")) == (0, 1)
        with pytest.raises(TimeoutError, match="still holds 1"):
            configured.wait_idle("q", 0.05)
    assert [path.name for path in tmp_path.iterdir()] == ["config.toml"]


@pytest.mark.parametrize("leave", ["unregister", "register"])
def test_leaving_a_queue_waits_for_its_running_handler(broker, clients, wire, leave):
    consumer, started = clients.consumer(broker, "q", prefetch=5), threading.Event()
    pause = asyncio.sleep if clients.asynchronous else time.sleep
    consumer.on_message(lambda _: started.set() or pause(0.3))
    wire.fill("q", range(5))
    started.wait(20)
    consumer.unregister("q") if leave == "unregister" else consumer.register("other", append=False)
    queue = wire.queue("q")
    assert (queue["subscribers"], queue["unacked"], queue["totals"]["failed"]) == (0, 0, 0)
    assert 1 <= queue["totals"]["acked"] == 5 - queue["ready"] < 5


def test_a_handler_may_unregister_its_own_queue(broker, stack, wire):
    consumer = stack.enter_context(Consumer(broker.url, prefetch=3))
    consumer.register("q")
    consumer.on_message(lambda _: consumer.unregister("q"))
    wire.fill("q", range(3))
    eventually(lambda: not wire.queue("q")["subscribers"])
    assert [(m["content"], m["attempt"]) for m in wire.command("peek", queue="q")] == [(1, 1), (2, 1)]


@pytest.mark.parametrize(
    ("count", "limits"),
    [(3000, {"max_frame": 8000, "max_content": 100}), pytest.param(400_000, {}, marks=pytest.mark.system)],
)
def test_any_number_of_messages_can_be_nacked_at_once(start, connect, count, limits):
    broker = start(storage="memory", queues={"q": {}}, **limits)
    with Producer(broker.url) as producer:
        producer.send_many(range(count), "q")

    async def nack_all():
        async with AsyncConsumer(broker.url, prefetch=count) as consumer:
            await consumer.register("q")
            for message in [await consumer.receive(20) for _ in range(count)]:
                message.nack(delay=600)

    asyncio.run(nack_all())
    wire = connect(broker)
    eventually(lambda: wire.queue("q")["delayed"] == count, 60)


def test_a_nack_that_the_broker_refuses_is_raised(start, clients, connect):
    broker = start(max_arguments=20)
    consumer = clients.consumer(broker, "q", prefetch=200)
    connect(broker).fill("q", range(200))
    messages = [consumer.receive(20) for _ in range(200)]
    for message in messages:
        message.nack(delay=600)
    with pytest.raises(Refused, match="max_arguments"):
        consumer.receive(20)


def test_leaving_by_an_exception_treats_all_that_the_caller_holds_alike(broker, wire):
    wire.declare("q", require_ack=True)
    wire.fill("q", range(600))
    with pytest.raises(KeyError), Consumer(broker.url, prefetch=550) as consumer:
        consumer.register("q")
        held = [consumer.receive(20) for _ in range(500)]
        for message in held[:100:2]:
            message.ack()
        raise KeyError
    attempts = {m["content"]: m["attempt"] for m in wire.command("peek", queue="q", limit=600)}
    assert attempts == {n: 2 if n < 500 else 1 for n in range(600) if n >= 100 or n % 2}


def test_a_binding_left_from_an_earlier_release_is_named_and_can_be_removed(broker, clients, wire, caplog):
    earlier, later = clients.consumer(broker), clients.consumer(broker)
    earlier.register("s", bindings=["old.#"])
    earlier.close()
    assert not caplog.records
    later.register("s", bindings=["new.#"])
    assert "consumer.unbind('s', ['old.#'])" in caplog.text
    later.unbind("s", ["old.#"])
    assert (wire.publish(1, "old.a"), wire.publish(1, "new.a")) == (0, 1)


def test_a_binding_that_was_removed_does_not_come_back_with_the_connection(broker, clients, stack, wire):
    proxy = stack.enter_context(Proxy(int(broker.url.split(":")[2][:-1])))
    consumer = clients.consumer(proxy)
    consumer.register("s", bindings=["a", "b"])
    consumer.unbind("s", {"key": "a"})
    proxy.cut()
    consumer.register([])
    assert (wire.publish(1, "a"), wire.publish(1, "b")) == (0, 1)
