import asyncio
import gc
import json
import threading

import pytest

from hanmq.broker.queues.queue import Queue
from hanmq.broker.topology import catalogue
from hanmq.storage.memory import MemoryStore
from tests.support.served import get
from tests.support.waiting import eventually
from tests.support.wire import Error, bare_socket, client_frame, read_until


def test_a_listeners_queue_is_temporary_and_outlives_a_page_reload(broker, connect, wire):
    page = connect(broker)
    page.subscribe("news")
    page.close()
    wire.publish("missed", "news")
    queue = wire.queue("news")
    assert (queue["temporary"], queue["settings"]["durable"], queue["settings"]["expires"]) == (True, False, 60)
    wire.subscribe("news")
    assert wire.contents(1) == ["missed"]


def test_an_unheard_temporary_queue_keeps_its_newest_mebibyte(wire):
    wire.subscribe("q")
    wire.request({"type": 6, "extend": "q"})
    wire.fill("q", [f"{n:02}" * 50_000 for n in range(30)])
    wire.publish("expired", "q", ttl=0)
    eventually(lambda: wire.queue("q")["totals"]["dropped"] == 21)
    assert wire.command("peek", queue="q", limit=1)[0]["content"][:2] == "20"
    assert wire.depth("dead-letter") == 0


@pytest.mark.parametrize("how", ["consume", "declare", "bind"])
def test_a_temporary_queue_becomes_ordinary_with_what_it_holds(serve, connect, how):
    served = serve()
    wire = connect(served)
    wire.subscribe(["q", "other"], prefetch=0)
    wire.fill("q", ["kept", "too"])
    if how == "consume":
        wire.subscribe("q", ack=True)
    else:
        wire.command(how, queue="q", **({"bindings": ["more"]} if how == "bind" else {}))
    wire = connect(served.crash_and_restart())
    assert [message["content"] for message in wire.command("peek", queue="q")] == ["kept", "too"]
    assert (wire.queue("q")["settings"]["expires"], wire.queue("other")) == (None, None)


def test_an_unused_queue_expires_and_its_messages_are_dead_lettered(wire):
    wire.declare("watched")
    wire.subscribe("watched")
    wire.declare("watched", expires=0.05)
    wire.declare("q")
    wire.publish("ready", "q")
    wire.publish("delayed", "q", delay=3600)
    wire.declare("q", expires=0.1)
    eventually(lambda: not wire.queue("q"))
    assert [(m["content"], m["headers"]["x-reason"]) for m in wire.dead_letters(2)] == [
        ("ready", "queue_expired"),
        ("delayed", "queue_expired"),
    ]
    assert wire.queue("watched")


def test_a_queue_does_not_expire_under_the_subscribe_that_makes_it(start, connect):
    wire = connect(start(templates={"#": {"expires": 1e-9}}))
    wire.subscribe("q", ack=True)
    assert wire.publish(1, "q") == 1


def test_deleting_a_queue_tells_its_subscribers_and_its_ids_are_not_used_again(broker, connect, wire):
    consumer = connect(broker)
    consumer.subscribe(["q", "other"], ack=True, prefetch=1)
    wire.fill("q", range(2))
    old = consumer.receive()
    assert wire.command("delete", queue="q") == 2
    error = consumer.error()
    assert (error["extend"], error["queue"]) == ("queue_deleted", "q")
    with pytest.raises(Error, match="not_found"):
        wire.command("peek", queue="q")
    consumer.subscribe("q", ack=True)
    wire.publish("new", "q")
    assert consumer.receive()["id"] > old["id"] + 1


def test_the_first_matching_template_applies(start, connect):
    templates = {
        "iot.premium.*": {"transfer_size": 10, "prepare": "tests.support.hooks:shout"},
        "iot.#": {"transfer_size": 2, "bindings": ["all"]},
    }
    wire = connect(start(templates=templates))
    wire.subscribe(["iot.premium.a", "iot.b", "other"])
    wire.declare("iot.premium.c", ttl=1)
    sizes = {queue["name"]: queue["settings"]["transfer_size"] for queue in wire.command("queues")}
    assert sizes == {"iot.premium.a": 10, "iot.b": 2, "other": 5, "iot.premium.c": 10, "dead-letter": 5}
    wire.publish("a", "iot.premium.a")
    assert wire.contents(1) == ["A"]
    assert wire.publish("b", "all") == 1


def test_short_lived_clients_leave_nothing_behind(start, connect, monkeypatch):
    monkeypatch.setattr(catalogue, "TEMPORARY_EXPIRES", 0.05)
    broker = start(templates={"acked.*": {"expires": 0.05, "dead_letter": False}})
    wire = connect(broker)

    def footprint():
        overview = wire.command("overview")
        series = [line.rsplit(" ", 1)[0] for line in get(broker, "/metrics").text.splitlines()]
        gc.collect()
        alive = sum(type(thing) is Queue and thing._runtime.loop is broker._loop for thing in gc.get_objects())
        tasks = len(asyncio.all_tasks(broker._loop))
        return [overview[name] for name in ("queues", "connections", "memory", "messages")], series, alive, tasks

    before = footprint()
    for number in range(2000):
        name = f"acked.{number}" if number % 10 == 0 else f"own.{number}"
        requests = [
            {"type": 0, "extend": name, "ack": number % 10 == 0, "prefetch": 0},
            {"type": 1, "extend": name, "content": "x" * 1000, "ref": 1},
        ]
        with bare_socket(broker) as sock:
            sock.sendall(client_frame(json.dumps(requests).encode()))
            read_until(sock, b'"routed":1')
    eventually(lambda: footprint() == before)
    assert wire.command("overview")["disk"] < 1_000_000


class Gated(MemoryStore):
    """Holds up each commit that stores messages while `closed`."""

    durable = True
    closed, reached, opened = False, threading.Event(), threading.Event()

    def commit(self, change):
        if Gated.closed and change.payloads:
            Gated.reached.set()
            Gated.opened.wait(20)
        super().commit(change)


def test_a_queue_can_be_deleted_while_its_last_messages_expire_with_it(start, connect):
    broker = start(storage=f"{__name__}:Gated")
    wire, deleter = connect(broker), connect(broker)
    wire.declare("q")
    wire.fill("q", [1, 2])
    Gated.closed = True
    wire.begin({"type": 7, "extend": "declare", "content": {"queue": "q", "expires": 0.01}})
    assert Gated.reached.wait(20)
    ref = deleter.begin({"type": 7, "extend": "delete", "content": {"queue": "q"}})
    eventually(lambda: "q" not in broker._server.node.broker.parts.catalogue.queues)
    Gated.opened.set()
    deleter.answer(ref)
    wire.declare("q")
    wire.publish(3, "q")
    assert wire.depth("q") == 1
