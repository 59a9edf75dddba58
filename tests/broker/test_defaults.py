"""What a queue is like when nobody says."""

import pytest

from hanmq.testing import Broker
from tests.support.served import ROOT, hanmq
from tests.support.waiting import eventually


def test_a_listener_cannot_drain_jobs_before_the_first_worker_comes(serve, connect):
    served = serve("[queues.filed]\n[queues.volatile]\ndurable = false")
    wire = connect(served)
    wire.declare("declared")
    wire.subscribe(names := ["filed", "declared", "volatile"])
    for name in names:
        wire.publish(name, name)
    assert sorted(wire.contents(3)) == sorted(names)
    assert [wire.depth(name) for name in names] == [1, 1, 0]
    events = served.events("listener_without_consumer")
    assert [event["queue"] for event in events] == ["filed", "declared"]
    assert '"ack": true' in events[0]["hint"]
    assert "require_ack = false" in events[0]["hint"]


def test_require_ack_is_fixed_when_the_queue_is_made(serve, connect):
    served = serve("[queues.loose]\nrequire_ack = false\n[queues.strict]\n[queues.volatile]\ndurable = false")
    wire = connect(served.restart("[queues.loose]\nttl = 9\n[queues.strict]\ndurable = false\n[queues.volatile]"))
    assert [wire.queue(name)["settings"]["require_ack"] for name in ("loose", "strict", "volatile")] == [
        False,
        True,
        False,
    ]


def test_the_shipped_queues_let_go_of_what_a_listener_is_sent(connect, stack):
    wire = connect(stack.enter_context(Broker(ROOT / "config.toml")))
    wire.subscribe(["American", "China", "UK"])
    for key in ("American.a", "China.a.b", "UK.a.b"):
        wire.publish(1, key)
    wire.take(3)
    assert wire.command("overview")["messages"] == 0


def test_commands_outlast_a_restart_until_the_table_changes(serve, connect):
    table = '[exchanges.x]\n[queues.q]\nbindings = ["a", {exchange = "x", key = "k"}]\nttl = 60\n'
    served = serve(table)
    wire = connect(served)
    wire.declare("q", ttl=5)
    wire.command("bind", queue="q", bindings=["b"])
    wire.command("delete", exchange="x")

    def settings(config):
        found = connect(served.restart(config)).queue("q")["settings"]
        return found["ttl"], sorted(map(str, found["bindings"]))

    on_x = str({"exchange": "x", "key": "k"})
    assert settings(f"# a comment\n{table}") == (5, ["a", "b", on_x])
    assert settings(f"{table}transfer_size = 2") == (60, ["a", on_x])


@pytest.mark.parametrize("name", ["a|b", "a.*|b.#", "#", "a..b", " "])
def test_a_queue_gets_the_key_that_is_its_name(start, connect, name):
    wire = connect(start(queues={f"{name}|filed": {}}))
    wire.declare(name)
    for queue in (name, f"{name}|filed"):
        wire.publish("own", queue)
        assert queue in [message["extend"] for message in wire.command("peek", queue=queue)]
    wire.command("unbind", queue=name, bindings=[name])
    assert wire.queue(name)["settings"]["bindings"] == []


def test_a_dead_letter_target_that_names_no_queue_is_reported(serve, connect):
    served = serve('[queues.failed]\n[queues.q]\ndead_letter = "faild"')
    [event] = served.events("dead_letter_queue_missing")
    assert (event["queue"], "did you mean `failed`" in event["reason"]) == ("q", True)
    assert "until there is a queue 'none2'" in hanmq("declare", "r", "dead_letter=none2", "--url", served.url).stderr
    eventually(lambda: len(served.events("dead_letter_queue_missing")) == 2)


def test_overriding_what_was_written_is_logged(serve, connect):
    served = serve("[queues.q]\nrequire_ack = false")
    connect(served).subscribe("q", ack=True, bindings=["extra"])
    assert served.events("require_ack_turned_on")[0]["queue"] == "q"
    assert served.restart("[queues.q]\nttl = 1").events("queue_table_applied")[0]["dropped"] == ["extra"]


def test_the_command_line_binds_and_unbinds(broker, wire):
    wire.declare("q")
    codes = [
        hanmq(name, "q", key, "--url", broker.url).returncode
        for name, key in (("bind", "a"), ("unbind", "q"), ("unbind", "typo"))
    ]
    assert (codes, wire.queue("q")["settings"]["bindings"]) == ([0, 0, 1], ["a"])
