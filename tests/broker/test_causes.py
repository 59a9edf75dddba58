"""Dead letters by cause, and the other commands that the dashboard is made of."""

import os
import pty
import subprocess
from types import SimpleNamespace

from tests.support.served import HANMQ, hanmq
from tests.support.waiting import eventually


def kill(wire, queue, errors, content="x"):
    wire.subscribe(queue, ack=True, prefetch=len(errors))
    before = wire.command("overview")["totals"]["dead_lettered"]
    wire.fill(queue, [content] * len(errors))
    nacks = [{"type": 3, "extend": queue, "content": one["id"], "requeue": False} for one in wire.take(len(errors))]
    wire.send([nack | {"error": error} for nack, error in zip(nacks, errors)])
    eventually(lambda: wire.command("overview")["totals"]["dead_lettered"] == before + len(errors))
    wire.request({"type": 6, "extend": queue})


def causes(wire):
    answer = eventually(lambda: (found := wire.command("causes"))["counting"] is False and found)
    return {(row["queue"], row["from"], row["error"]): (row["count"], row["cause"]) for row in answer["causes"]}


def counts(wire):
    return {cause[1:]: count for cause, (count, _) in causes(wire).items()}


def test_one_cause_can_be_seen_replayed_or_purged_and_the_counts_follow(wire):
    traceback = "Traceback:\n" + "  File x\n" * 500 + "KeyError: 'name'\n"
    kill(wire, "a", ["HTTP 500", "HTTP 404", traceback] * 200)
    kill(wire, "b", ["HTTP 500"])
    found = causes(wire)
    assert counts(wire) == {
        ("a", "HTTP 404"): 200,
        ("a", "HTTP 500"): 200,
        ("a", "KeyError: 'name'"): 200,
        ("b", "HTTP 500"): 1,
    }
    key = {cause[1:]: key for cause, (_, key) in found.items()}
    [letter] = wire.command("peek", queue="dead-letter", cause=key["a", "KeyError: 'name'"], limit=1)
    assert letter["headers"]["x-error"].startswith("Traceback") and letter["headers"]["x-error"].endswith("'name'\n")
    assert wire.command("replay", cause=key["a", "HTTP 500"])["replayed"] == 200
    assert wire.command("purge", queue="dead-letter", cause=key["a", "HTTP 404"], limit=150) == 150
    assert wire.command("purge", queue="dead-letter", cause="unknown") == 0
    kill(wire, "b", ["HTTP 500"])
    assert counts(wire) == {("a", "HTTP 404"): 50, ("a", "KeyError: 'name'"): 200, ("b", "HTTP 500"): 2}


def test_errors_that_differ_only_in_numbers_become_one_cause_and_a_queue_of_its_own_is_counted(wire):
    wire.declare("graves")
    wire.declare("a", dead_letter="graves")
    kill(wire, "a", [f"no order {number}" for number in range(300)])
    found = causes(wire)
    assert len(found) == 21 and found["graves", "a", "no order …"][0] == 280


def test_letters_that_a_consumer_has_had_retried_are_counted_again(wire, monkeypatch):
    monkeypatch.setattr("hanmq.broker.admin.causes._RECOUNT_PERIOD", 0)
    kill(wire, "a", ["e"] * 3)
    assert counts(wire) == {("a", "e"): 3}
    wire.subscribe("dead-letter", ack=True)
    wire.nack(wire.take(3)[0], delay=999)
    eventually(lambda: wire.queue("dead-letter")["delayed"] and counts(wire) == {("a", "e"): 3})


def test_dead_lettering_is_logged_once_a_period_with_the_count(wire, monkeypatch):
    lines = []
    monkeypatch.setattr("hanmq.broker.queues.services.LOG_PERIOD", 1)
    monkeypatch.setattr(
        "hanmq.broker.queues.services.log", SimpleNamespace(warning=lambda _, **line: lines.append(line))
    )
    for count in (1, 2, 3, 4):
        kill(wire, "a", ["e"] * count)
    eventually(lambda: sum(line["count"] for line in lines) == 10)
    assert lines[0] == {"queue": "a", "reason": "rejected", "count": 1} and len(lines) < 4


def test_an_excerpt_is_light(wire):
    kill(wire, "a", ["e"], content={"text": "é" * 100_000})
    [letter] = wire.command("peek", queue="dead-letter", excerpt=20)
    assert (letter["content"][:12], len(letter["content"]), letter["headers"]["x-error"]) == ('{"text": "\\u', 21, "e")


def test_browsing_ignores_case_puts_an_exact_name_first_and_pages(wire):
    wire.subscribe(
        ["Billing.Invoices", "a.orders", "orders", *(f"orders.{number:03}" for number in range(150))], prefetch=0
    )
    wire.publish(1, "orders.149")

    def names(**arguments):
        return [queue["name"] for queue in wire.command("browse", **arguments)["queues"]]

    assert (
        names(search="billing")
        == [queue["name"] for queue in wire.command("queues", search="BILL")]
        == ["Billing.Invoices"]
    )
    assert names(search="orders", limit=3) == ["orders", "a.orders", "orders.000"]
    assert (names(search="orders", offset=151), names(sort="messages", limit=1)) == (["orders.149"], ["orders.149"])
    assert wire.command("browse", search="orders", names=["gone"]) == {"count": 152, "queues": []}


def test_inspecting_shows_who_holds_what_and_which_groups_wait(wire):
    wire.subscribe("q", ack=True)
    for group in "aaabb":
        wire.publish(1, "q", group=group)
    held, inside = [message["id"] for message in wire.take(2)], wire.command("inspect", queue="q")
    assert [(one["unacked"], one["ids"]) for one in inside["consumers"]] == [(2, held)]
    assert [(one["group"], one["head"], one["blocked"]) for one in inside["blocked_groups"]] == [
        ("a", held[0], 2),
        ("b", held[1], 1),
    ]
    assert wire.command("route", key="q")["queues"] == ["q"]


def test_the_command_line_finds_letters_in_a_queues_own_dead_letter(broker, wire):
    wire.declare("own-dead")
    wire.declare("own", dead_letter="own-dead")
    wire.subscribe("own", ack=True)
    wire.publish("the job", "own")
    wire.nack(wire.receive(), requeue=False)
    eventually(lambda: wire.depth("own-dead"))
    assert "the job" in hanmq("peek", "--from", "own", "--url", broker.url).stdout
    assert hanmq("replay", "--from", "own", "--url", broker.url).returncode == 0
    assert wire.contents(1) == ["the job"]


def test_a_purge_at_a_terminal_spares_what_comes_while_it_asks(broker, wire, spawn):
    wire.declare("q")
    wire.fill("q", range(19))
    keyboard, terminal = pty.openpty()
    purge = spawn(*HANMQ, "purge", "q", "--url", broker.url, stdin=terminal, stderr=subprocess.PIPE)
    assert purge.stderr.read(18) == "Delete 19 messages"
    wire.command("purge", queue="q")
    wire.fill("q", range(5))
    os.write(keyboard, b"y\n")
    assert (purge.wait(), wire.depth("q")) == (0, 5)
    os.close(keyboard)
    os.close(terminal)
