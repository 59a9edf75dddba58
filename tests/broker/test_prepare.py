import threading

import pytest

from hanmq.config import ConfigError
from tests.support import hooks
from tests.support.served import get
from tests.support.waiting import eventually


def hooked(name, **settings):
    return {"prepare": f"tests.support.hooks:{name}", **settings}


@pytest.fixture(autouse=True)
def fresh_hooks(monkeypatch):
    hooks.calls.clear()
    monkeypatch.setattr(hooks, "gate", gate := threading.Event())
    yield
    gate.set()


def test_a_hook_sees_the_message_and_replaces_its_content(start, connect, codec):
    wire = connect(start(queues={"q": hooked("describe", bindings=["k.#"])}), codec)
    wire.publish({"a": 1}, "k.1", headers={"h": 2}, date="today")
    wire.subscribe("q")
    assert wire.contents(1) == [[{"a": 1}, "k.1", {"h": 2}, "q", "today"]]


def test_slow_calls_run_side_by_side_and_are_delivered_in_order(start, connect):
    wire = connect(start(queues={"q": hooked("meet", transfer_size=1)}))
    wire.subscribe("q")
    wire.fill("q", range(200))
    assert wire.contents(200) == [-number for number in range(200)]


@pytest.mark.parametrize("hook", ["keep", "fussy"])
def test_a_backlog_that_is_paged_out_is_prepared_in_order(start, connect, hook):
    wire = connect(start(queues={"q": hooked(hook)}, max_memory=100_000))
    for first in range(0, 5000, 500):
        wire.fill("q", range(first, first + 500))
    wire.subscribe("q", batch=True)
    assert wire.contents(5000) == list(range(5000))


def test_a_hook_runs_once_for_each_message_however_often_it_is_delivered(start, connect):
    broker = start(queues={"q": hooked("shout", require_ack=True)})
    listener, consumer = connect(broker), connect(broker)
    listener.subscribe("q")
    consumer.subscribe("q", ack=True)
    consumer.publish("a", "q")
    consumer.nack(consumer.receive(), delay=0)
    assert (listener.contents(1), consumer.contents(1), hooks.calls["q"]) == (["A"], ["A"], 1)
    assert consumer.command("peek", queue="q")[0]["content"] == "a"


def test_hooks_run_a_bounded_way_ahead(start, connect):
    wire = connect(start(queues={"q": hooked("shout")}))
    wire.fill("q", ["a"] * 30_000)
    eventually(lambda: hooks.calls["q"] and not wire.queue("q")["preparing"])
    assert hooks.calls["q"] < 10_000


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ("bad", "ValueError: cannot do this one"),
        ("hang", "prepare_timeout"),
        ("odd", "TypeError"),
        ("exit", "SystemExit"),
        ("unspeakable", "Unspeakable"),
    ],
)
def test_a_failed_hook_is_an_attempt_and_later_messages_go_on(start, connect, content, error):
    wire = connect(start(queues={"q": hooked("fussy", max_attempts=2, retry_delay=0.05, prepare_timeout=0.3)}))
    wire.subscribe("q")
    wire.fill("q", range(2000))  # so that the hook has proved quick, and is given many at once
    wire.take(2000)
    wire.fill("q", ["first", content, "last"])
    assert wire.contents(2) == ["first", "last"]
    [letter] = wire.dead_letters(1)
    assert (letter["content"], letter["headers"]["x-reason"], letter["headers"]["x-attempts"]) == (
        content,
        "prepare_failed",
        2,
    )
    assert error in letter["headers"]["x-error"]
    hooks.gate.set()
    assert wire.settle() == []


def test_hooks_that_compute_take_turns_while_those_that_wait_run_wide(start, connect):
    hooks.widths.clear()
    wire = connect(start(queues={"a": hooked("compute"), "b": hooked("compute"), "waits": hooked("meet")}))
    wire.subscribe(["a", "b", "waits"])
    for queue in "ab":
        wire.fill(queue, range(25))
    wire.fill("waits", range(100))
    assert len(wire.take(150)) == 150
    assert sorted(hooks.widths)[25] <= 2


def test_a_hook_that_computes_for_ever_stops_no_other_queue(start, connect):
    wire = connect(start(queues={"spinning": hooked("spin"), "q": hooked("shout")}))
    wire.fill("spinning", range(10))
    wire.subscribe("q")
    wire.publish("a", "q")
    assert wire.contents(1) == ["A"]


def test_hung_hooks_stop_neither_other_queues_nor_the_broker(serve, connect):
    hung = "".join(
        f'[queues.hung{n}]\nprepare = "tests.support.hooks:fussy"\nprepare_timeout = 0.2\n' for n in range(3)
    )
    served = serve(f'prepare_threads = 4\n{hung}[queues.q]\nprepare = "tests.support.hooks:shout"\n')
    wire = connect(served)
    for number in range(3):
        wire.fill(f"hung{number}", ["hang"] * 20)
    newcomer = connect(served)
    newcomer.subscribe("q")
    newcomer.publish("a", "q")
    assert newcomer.contents(1) == ["A"]
    assert get(served, "/healthz").status == 200
    assert served.stop() == 0


@pytest.mark.parametrize("sizes", [{"high": 10, "low": 1}, {"high": 10, "low": 1, "b": 10, "c": 10}])
def test_queues_get_threads_by_transfer_size(start, connect, sizes):
    wire = connect(start(prepare_threads=40, queues={q: hooked("tally", transfer_size=s) for q, s in sizes.items()}))
    wire.subscribe(list(sizes), batch=True)
    for queue in sizes:
        wire.fill(queue, range(5000))
    before = hooks.calls.copy()
    eventually(lambda: hooks.calls["high"] - before["high"] > 800)
    done = hooks.calls - before
    assert 8 < done["high"] / done["low"] < 12


@pytest.mark.parametrize(("hook", "cause"), [("absent", "cannot load"), ("awaited", "plain function")])
def test_a_hook_that_cannot_run_stops_the_start(start, hook, cause):
    with pytest.raises(ConfigError, match=f"queues.q.prepare.*{cause}"):
        start(queues={"q": hooked(hook)})
