import logging
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import urlsplit

import jwt
import pytest

from hanmq_client import Refused
from tests.support.proxy import Proxy
from tests.support.served import hanmq
from tests.support.waiting import eventually

STREAM = '[queues.chat]\nbindings = ["room.#"]\nretain = 600\n'


def take(consumer, count):
    return [consumer.receive(20) for _ in range(count)]


def contents(messages):
    return [message.content for message in messages]


@pytest.fixture
def away(broker, stack):
    return stack.enter_context(Proxy(urlsplit(broker.url).port))


def test_many_subscriptions_and_history(clients, broker, wire):
    wire.declare("chat", bindings=["room.#"], retain=600)
    wire.fill("room.a", [1, "", {"n": 1.5}], headers={"h": 1})
    wire.publish(b"\xff", "room.b")
    consumer = clients.consumer(broker)
    a = consumer.register("chat", keys="room.a", last=1)
    b = consumer.register("chat", keys=["room.b"], since=datetime(2001, 1, 1, tzinfo=UTC))
    first, second = take(consumer, 2)
    assert [(one.subscription, one.queue, one.content) for one in (first, second)] == [
        (a, "chat", {"n": 1.5}),
        (b, "chat", b"\xff"),
    ]
    assert contents(consumer.history("chat", "room.a", before=first.id)) == [1, ""]
    [old, newest] = consumer.history("chat", limit=2)
    assert (old.headers, old.date, newest.content, newest.user) == ({"h": 1}, first.date, b"\xff", None)
    with pytest.raises(Refused, match="conflict.*`source`"):
        consumer.register("chat")
    consumer.unregister(a)
    wire.fill("room.a", ["left"])
    wire.fill("room.b", ["stayed"])
    assert (last := consumer.receive(20)).content == "stayed"
    assert consumer.position(b) == last.id
    consumer.unregister("chat")
    assert wire.queue("chat")["subscribers"] == 0


def test_a_bad_start_fails_in_the_call(clients, broker):
    consumer = clients.consumer(broker)
    with pytest.raises(ValueError, match="time zone"):
        consumer.register("chat", since=datetime(2027, 1, 1))
    with pytest.raises(ValueError, match="each apart"):
        consumer.register(["a", "b"], last=1)
    with pytest.raises(TypeError, match="'lst'"):
        consumer.register("chat", lst=1)


@pytest.mark.parametrize("fields", [{"ack": False}, {"keys": "room.a", "last": 5}])
def test_it_resumes_by_itself_through_kills(clients, serve, connect, fields):
    broker, gaps = serve(STREAM), []
    consumer = clients.consumer(broker, on_gap=gaps.append)
    consumer.register("chat", **fields)
    for first in (0, 20):
        broker.crash_and_restart()
        connect(broker).fill("room.a", range(first, first + 20))
        assert contents(take(consumer, 20)) == [*range(first, first + 20)]
    assert (consumer.receive(0), gaps) == (None, [])


@pytest.mark.parametrize("handlers", [False, True])
def test_a_gap_is_told_in_order_with_the_messages(clients, broker, wire, away, handlers):
    wire.declare("s", retain=600, max_messages=1)
    seen, consumer = [], clients.consumer(away)
    name = consumer.register("s", after=0, on_gap=lambda gap: seen.append((gap.code, gap.queue, gap.subscription)))
    if handlers:
        consumer.on_message(lambda message: seen.append(message.content))
    wire.publish("before", "s")
    eventually(lambda: seen or consumer.buffered)
    away.silence()
    wire.fill("s", ["dropped", "kept"])
    away.heal()
    away.cut()
    for _ in () if handlers else range(2):
        seen.append(consumer.receive(20).content)
    eventually(lambda: len(seen) == 3)
    assert seen == ["before", ("gap", "s", name), "kept"]


def test_a_quiet_listener_has_no_gap_after_a_clean_restart(clients, serve, connect):
    broker, gaps = serve(f"{STREAM}max_messages = 2"), []
    (consumer := clients.consumer(broker, on_gap=gaps.append)).register("chat", keys="room.quiet")
    for _ in range(2):
        connect(broker).fill("room.busy", range(10))
    connect(broker.restart()).publish("mine", "room.quiet")
    assert (consumer.receive(20).content, gaps) == ("mine", [])


def test_a_listener_makes_no_queue_in_the_place_of_a_lost_stream(clients, serve, connect):
    connect(broker := serve('storage = "memory"')).declare("s", retain=60)
    (consumer := clients.consumer(broker)).register("s", after=None)
    broker.restart()
    with pytest.raises(Refused, match="not_found.*no stream 's'"):
        consumer.receive(20)


def test_what_a_subscription_has_buffered_leaves_with_it(clients, broker, wire):
    wire.declare("s", retain=60)
    wire.fill("s", range(5))
    name = (consumer := clients.consumer(broker)).register("s", after=0)
    eventually(lambda: consumer.buffered == 5)
    consumer.unregister(name)
    assert consumer.receive(0) is None


def test_a_listener_on_a_temporary_queue_is_warned_of_what_it_missed(clients, wire, away, caplog):
    (consumer := clients.consumer(away)).register("t", ack=False)
    away.silence()
    away.cut()
    eventually(lambda: not wire.queue("t")["subscribers"])
    for _ in range(20):
        wire.fill("t", ["x" * 1000] * 100)
    away.heal()
    away.cut()
    assert consumer.receive(20)
    assert [one.levelno for one in caplog.records if "`on_gap`" in one.getMessage()] == [logging.WARNING]


def test_a_queue_with_a_source_and_the_user(clients, start):
    secret = "s" * 32
    broker = start(token="admin", token_secret=secret, queues={"events": {"retain": 60, "bindings": ["order.#"]}})
    token = jwt.encode({"exp": time.time() + 60, "sub": "ada", "publish": ["#"]}, jwt.Key.from_secret(secret))
    clients.producer(broker, token=token).send(1, "order.new")
    clients.producer(broker, token="admin").send(2, "order.new")
    consumer, seen = clients.consumer(broker, token="admin"), []
    assert consumer.register("analytics", source="events", keys=["order.#"], after=0) == "analytics"
    consumer.on_message(lambda message: seen.append((message.content, message.user)))
    broker.wait_idle("analytics")
    assert seen == [(1, "ada"), (2, None)]


def test_the_command_line_reads_a_stream(broker, wire, stack):
    def run(*arguments):
        return hanmq(*arguments, "--url", broker.url)

    assert (
        "Declared the stream chat" in run("declare", "chat", "--bind", "room.#", "retain=600", "max_messages=4").stdout
    )
    wire.fill("room.a", ["dropped", "dropped", "one", "two\n"])
    wire.fill("room.b", ["three", "four"])
    ids = [message["id"] for message in wire.command("history", queue="chat")]
    assert run("read", "chat", "--key", "room.a").stdout == f"{ids[0]}\troom.a\tone\n{ids[1]}\troom.a\ttwo\\n\n"
    assert run("read", "chat", "--after", ids[2], "--json").stdout.count('"content":"four"') == 1
    assert run("read", "chat", "--last", 0).stdout == ""
    gap = run("read", "chat", "--since", "15m")
    assert (gap.returncode, gap.stdout.count("\n"), "(gap)" in gap.stderr) == (1, 4, True)
    for arguments, words in ((["--since", "noon"], "not a time"), (["--after", 1, "--last", 1], "more than once")):
        assert ((refused := run("read", "chat", *arguments)).returncode, words in refused.stderr) == (2, True)
    made = run("declare", "q", "source=chat", "keys=room.a", "keys=room.b", "since=0s").stdout
    assert '"keys":["room.a","room.b"]' in made
    following = stack.enter_context(ThreadPoolExecutor()).submit(run, "read", "chat", "--last", 1, "-f", "--count", 2)
    eventually(lambda: wire.queue("chat")["subscribers"])
    wire.publish("five", "room.b")
    assert [line.split()[-1] for line in following.result().stdout.splitlines()] == ["four", "five"]
