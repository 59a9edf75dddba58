"""Run by test_clients.py, one program at a time, where `hanmq_client` is that of release 0.1.0."""

import asyncio
import inspect
import os
import signal
import sys
import time
from contextlib import contextmanager

from hanmq_client import Admin, AsyncAdmin, AsyncConsumer, AsyncProducer, Consumer, Producer, Refused

PROGRAMS = {}
CONTENTS = ["汉🙂", b"\x00\xff", {"a": [1, 2.5, None]}, 2**63, None, "", "x" * 500_000]


def program(function):
    PROGRAMS[function.__name__] = function


def same(got, wanted):
    assert got == wanted, f"{got!r:.500} is not {wanted!r:.500}"


def eventually(check):
    deadline = time.monotonic() + 20
    while not (result := check()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@contextmanager
def refused(code):
    try:
        yield
    except Refused as error:
        same(error.code, code)
    else:
        raise AssertionError(f"not refused with {code}")


def take(consumer, count):
    return [consumer.receive(20) for _ in range(count)]


def depth(admin, name):
    [queue] = [queue for queue in admin.queues(search=name) if queue["name"] == name]
    return queue["ready"] + queue["unacked"] + queue["delayed"]


@program
def content_and_its_fields_arrive_as_sent():
    with Producer() as producer, Consumer(prefetch=100) as consumer:
        consumer.register("q", bindings=["k.#"])
        same([producer.send(content, "k.1", headers={"h": [1]}, date="today") for content in CONTENTS], [1] * 7)
        messages = take(consumer, 7)
        same([message.content for message in messages], CONTENTS)
        for m in messages:
            same((m.queue, m.routing_key, m.headers, m.date, m.attempt), ("q", "k.1", {"h": [1]}, "today", 1))


@program
def pipelined_messages_arrive_in_order_and_are_acked():
    with Producer() as producer, Consumer() as consumer, Admin() as admin:
        consumer.register("q")
        producer.send_many(range(3000), "q")
        for number in range(3000, 6000):
            producer.send(number, "q", wait=False)
        producer.flush()
        for number in range(6000):
            message = consumer.receive(20)
            same(message.content, number)
            message.ack()
        eventually(lambda: depth(admin, "q") == 0)


@program
def acks_reach_the_right_messages_when_ids_have_gaps():
    with Producer() as producer, Admin() as admin:
        admin.declare("q")
        producer.send_many(range(60), "q")
        for divisor, left in ((2, range(1, 60, 2)), (3, [n for n in range(1, 60, 2) if n % 3])):
            with Consumer(prefetch=100) as consumer:
                consumer.register("q")
                for message in take(consumer, depth(admin, "q")):
                    if message.content % divisor == 0:
                        message.ack()
            eventually(lambda: not admin.queues(search="q")[0]["unacked"])
            same([message["content"] for message in admin.peek("q")], list(left))


@program
def a_nacked_message_is_retried_and_then_dead_lettered():
    with Producer() as producer, Consumer() as consumer, Admin() as admin:
        admin.declare("q", max_attempts=3)
        consumer.register("q")
        producer.send("poison", "q")
        for attempt in (1, 2, 3):
            message = consumer.receive(20)
            same((message.content, message.attempt), ("poison", attempt))
            message.nack(delay=0.01, error="no good")
        [letter] = eventually(lambda: admin.peek("dead-letter", from_="q"))
        same(letter["headers"]["x-error"], "no good")
        same(admin.replay(from_="q")["replayed"], 1)
        message = consumer.receive(20)
        same((message.content, message.attempt), ("poison", 1))
        message.nack(requeue=False)
        eventually(lambda: admin.peek("dead-letter", from_="q"))


@program
def handlers_ack_or_nack_and_run_ends_on_a_signal():
    seen = []

    def handle(message):
        seen.append((message.content, message.attempt))
        if len(seen) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        assert (message.content, message.attempt) != ("flaky", 1)

    with Producer() as producer, Consumer() as consumer, Admin() as admin:
        consumer.register("q")
        producer.send_many(["fine", "flaky"], "q")
        consumer.on_message(handle)
        consumer.run()
        same(sorted(seen), [("fine", 1), ("flaky", 1), ("flaky", 2)])
        eventually(lambda: depth(admin, "q") == 0)


@program
def each_listener_gets_every_message():
    with Producer() as producer, Consumer() as one, Consumer() as other, Admin() as admin:
        admin.declare("news", require_ack=False)
        for listener in (one, other):
            listener.register("news", ack=False)
        producer.send_many(range(500), "news")
        for listener in (one, other):
            same([message.content for message in take(listener, 500)], list(range(500)))
        eventually(lambda: depth(admin, "news") == 0)
        admin.declare("jobs", require_ack=True)
        one.register("jobs", append=False, ack=False)
        producer.send("job", "jobs")
        same((one.receive(20).content, depth(admin, "jobs")), ("job", 1))


@program
def ttl_expires_and_delay_holds_back():
    with Producer() as producer, Consumer(prefetch=10) as consumer, Admin() as admin:
        admin.declare("q")
        producer.send("stale", "q", ttl=0.05)
        producer.send("much later", "q", delay=3600)
        eventually(lambda: depth(admin, "q") == 1)
        producer.send("soon", "q", delay=0.1)
        consumer.register("q")
        same((consumer.receive(20).content, admin.queues(search="q")[0]["delayed"]), ("soon", 1))


@program
def exchanges_route():
    with Producer() as producer, Consumer(prefetch=10) as consumer, Admin() as admin:
        admin.declare(exchange="all", kind="fanout")
        admin.declare(exchange="picky", kind="headers")
        consumer.register("q", bindings=[{"exchange": "all"}, {"exchange": "picky", "headers": {"n": 1}}])
        same(producer.send("a", "any", exchange="all"), 1)
        same([producer.send(n, "any", exchange="picky", headers={"n": n}) for n in (0, 1)], [0, 1])
        same([message.content for message in take(consumer, 2)], ["a", 1])


@program
def admin_commands():
    with Producer() as producer, Admin(name="the admin") as admin:
        same(admin.declare("q", max_messages=50)["settings"]["max_messages"], 50)
        admin.bind("q", ["extra.#"])
        producer.send_many(range(5), "extra.1")
        admin.unbind("q", ["extra.#"])
        same(producer.send("lost", "extra.1"), 0)
        same([(queue["name"], queue["ready"]) for queue in admin.queues()], [("dead-letter", 1), ("q", 5)])
        [first] = admin.peek("q", limit=1)
        same((admin.purge("q", dry_run=True), admin.purge("q", ids=[first["id"]])), (5, 1))
        same(admin.replay(reason="unroutable")["remaining"], 1)
        admin.declare(exchange="x", kind="topic")
        assert ("x", "topic") in [(exchange["name"], exchange["kind"]) for exchange in admin.exchanges()]
        assert "the admin" in [connection["name"] for connection in admin.connections()]
        assert admin.overview()["totals"]["published"] >= 5
        same((admin.delete("q"), admin.delete(exchange="x")), (4, 0))


@program
def refusals_keep_their_codes():
    with Producer() as producer, Consumer() as consumer, Admin() as admin:
        admin.declare("small", max_messages=1, overflow="reject")
        producer.send(1, "small")
        with refused("queue_full"):
            producer.send(2, "small")
        with refused("not_found"):
            producer.send(1, "k", exchange="missing")
        with refused("too_large"):
            producer.send("x" * 2_000_000, "small")
        with refused("not_found"):
            consumer.register("missing", create=False)
        consumer.register("doomed")
        admin.delete("doomed")
        with refused("queue_deleted"):
            consumer.receive(20)


@program
def tokens_grant_what_they_did():
    with Producer(token=lambda: os.environ["JWT"]) as producer, Consumer(token="orders") as consumer:
        consumer.register("orders.new")
        producer.send("order", "orders.new")
        same(consumer.receive(20).content, "order")
        with refused("forbidden"):
            producer.send(1, "payroll")
        with refused("forbidden"):
            consumer.register("payroll")
    with refused("forbidden"), Admin(token="orders") as admin:
        admin.overview()
    with refused("unauthorized"), Producer(token="wrong") as producer:
        producer.send(1, "orders.new")


@program
def clients_carry_on_across_a_restart_and_a_crash():
    with Producer() as producer, Consumer(prefetch=2000) as consumer, Admin() as admin:
        consumer.register("q")
        for fault in ("restart", "crash"):
            producer.send(f"held in the {fault}", "q")
            while consumer.receive(20).content != f"held in the {fault}":
                pass
            sent = [f"{fault} {number}" for number in range(500)]
            producer.send_many(sent, "q", wait=False)
            input(f"{fault}\n")
            producer.send(f"after the {fault}", "q")
            producer.flush()
            missing = {*sent, f"held in the {fault}", f"after the {fault}"}
            while missing:
                message = consumer.receive(20)
                missing.discard(message.content)
                message.ack()
        same(admin.queues(search="q")[0]["subscribers"], 1)


@program
async def async_clients_send_receive_and_retry():
    async with AsyncProducer() as producer, AsyncConsumer() as consumer, AsyncAdmin() as admin:
        await consumer.register("q")
        same(await asyncio.gather(*(producer.send(content, "q", ttl=60) for content in CONTENTS)), [1] * 7)
        for content in CONTENTS:
            message = await consumer.receive(20)
            same(message.content, content)
            message.ack()
        await producer.send("again", "q")
        async for message in consumer:
            if message.attempt == 2:
                break
            message.nack(delay=0)
        await consumer.unregister("q")
        same([message["content"] for message in await admin.peek("q")], ["again"])


@program
async def async_handlers_carry_on_across_a_restart():
    handled = asyncio.Queue()
    async with AsyncProducer() as producer, AsyncConsumer() as consumer:
        await consumer.register("q")
        consumer.on_message(handled.put, concurrency=4)
        await producer.send("before", "q")
        same((await handled.get()).content, "before")
        await asyncio.to_thread(input, "restart\n")
        await producer.send("after", "q")
        while (await asyncio.wait_for(handled.get(), 20)).content != "after":
            pass


if __name__ == "__main__":
    if inspect.iscoroutine(result := PROGRAMS[sys.argv[1]]()):
        asyncio.run(result)
    print("done")
