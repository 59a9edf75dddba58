import signal
import time

import pytest

from tests.support.waiting import eventually


def peek(wire, queue):
    return [message["content"] for message in wire.command("peek", queue=queue, limit=10**6)]


def test_confirmed_messages_survive_a_kill_unchanged(serve, connect, codec):
    served = serve()
    wire = connect(served, codec)
    wire.subscribe("q", ack=True)
    for content in ("text", b"\xff", {"n": 1}):
        wire.publish(content, "q", headers={"h": 1})
    before = wire.take(3)
    wire = connect(served.crash_and_restart(), codec)
    assert wire.queue("q")["settings"]["require_ack"]
    wire.subscribe("q", ack=True)
    assert wire.take(3) == before
    wire.publish("new", "q")
    assert before[-1]["id"] < wire.receive()["id"] < 2**53


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_acked_messages_are_gone_after_a_clean_stop(serve, connect, how):
    served = serve()
    wire = connect(served)
    wire.subscribe("q", ack=True)
    wire.fill("q", range(10))
    wire.ack(*wire.take(10)[::2])
    assert served.stop(how) == 0
    assert "Traceback" not in served.log
    wire = connect(served.start())
    wire.subscribe("q", ack=True)
    assert [(m["content"], m["attempt"]) for m in wire.take(5)] == [(n, 1) for n in (1, 3, 5, 7, 9)]
    assert wire.depth("q") == 5


def test_acks_are_stored_while_a_listener_lags(serve, connect):
    served = serve()
    wire = connect(served)
    wire.subscribe("q", ack=True)
    connect(served).subscribe("q", prefetch=0)
    wire.fill("q", ["all", "acked"])
    wire.fill("q", ["acked", "held"])
    wire.ack(*wire.take(3))
    wire.declare("a-later-commit")
    assert peek(connect(served.crash_and_restart()), "q") == ["held"]


def test_attempts_delays_ttls_and_origins_survive(serve, connect):
    served = serve()
    wire = connect(served)
    wire.subscribe("q", ack=True)
    wire.fill("q", ["retried", "postponed", "rejected"])
    for message, fields in zip(wire.take(3), [{"delay": 0}, {"delay": 3600}, {"requeue": False}]):
        wire.nack(message, **fields)
    wire.dead_letters(1)
    wire.subscribe([], prefetch=0)
    sent = time.time()
    wire.publish("delayed", "q", delay=2)
    wire.publish("expiring", "q", ttl=0.3)
    wire = connect(served.crash_and_restart())
    assert [letter["content"] for letter in wire.dead_letters(2)] == ["rejected", "expiring"]
    wire.subscribe("q", ack=True)
    assert [(m["content"], m["attempt"]) for m in wire.take(2)] == [("retried", 2), ("delayed", 1)]
    assert time.time() - sent >= 2
    assert wire.queue("q")["delayed"] == 1
    assert wire.command("replay", reason="rejected")["replayed"] == 1
    assert wire.contents(1) == ["rejected"]


def test_definitions_survive_and_in_memory_messages_do_not(serve, connect):
    served = serve()
    wire = connect(served)
    wire.command("declare", exchange="h", kind="headers")
    wire.command("declare", exchange="gone", kind="fanout")
    wire.declare("q\0é", bindings=["a.#", {"exchange": "h", "headers": {"n": 1}}, {"exchange": "gone"}], ttl=60)
    wire.declare("volatile", durable=False)
    wire.declare("deleted")
    for queue in ("volatile", "deleted"):
        wire.publish(1, queue)
    [old] = wire.command("peek", queue="volatile")
    wire.command("delete", queue="deleted")
    wire.command("delete", exchange="gone")
    before = [(queue["name"], queue["settings"]) for queue in wire.command("queues")]
    wire = connect(served.crash_and_restart())
    assert [(queue["name"], queue["settings"]) for queue in wire.command("queues")] == before
    assert wire.publish(1, "", exchange="h", headers={"n": 1}) == 1
    wire.publish(2, "volatile")
    [new] = wire.command("peek", queue="volatile")
    assert new["id"] > old["id"]


def test_the_config_file_rules_its_queues_at_each_start(serve, connect):
    served = serve(
        '[exchanges.x]\nkind = "fanout"\n'
        '[queues.kept]\nbindings = ["a"]\nttl = 600\n[queues.removed]\nbindings = ["b"]\nexpires = 600\n'
    )
    wire = connect(served)
    wire.declare("declared", bindings=[{"exchange": "x"}])
    wire.subscribe("kept", ack=True)
    wire.publish("waiting", "b")
    wire = connect(
        served.restart('[exchanges.x]\nkind = "direct"\n[queues.kept]\nbindings = ["c"]\ntransfer_size = 9\n')
    )
    kept, removed = wire.queue("kept")["settings"], wire.queue("removed")["settings"]
    assert [kept[name] for name in ("bindings", "ttl", "transfer_size", "require_ack")] == [["c"], None, 9, True]
    assert (removed["bindings"], removed["expires"], peek(wire, "removed")) == ([], None, ["waiting"])
    assert wire.queue("declared")["settings"]["bindings"] == []
    assert served.events("queue_left_config")[0]["queue"] == "removed"


def test_a_templates_hook_runs_again_on_the_original_content(serve, connect):
    served = serve('[templates."t.*"]\nprepare = "tests.support.hooks:describe"\n')
    wire = connect(served)
    wire.subscribe("t.a", ack=True)
    wire.publish("x", "t.a")
    before = wire.receive()
    wire = connect(served.restart())
    wire.subscribe("t.a", ack=True)
    eventually(wire.settle)
    assert wire.receive() == before
