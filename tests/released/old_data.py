"""Has release 0.1.0 store every kind of record, and says what a broker then reports of them."""

import signal
import sys
import time
from unittest.mock import patch

from hanmq.broker.runtime import Clock
from hanmq.testing import Broker
from tests.support import released
from tests.support.waiting import eventually
from tests.support.wire import Wire

HOUR = 3600
CONFIG = '[queues.configured]\nbindings = ["shared.#"]\nmax_attempts = 9\n[templates."made.*"]\nttl = 99999\n'
ODD_NAME = "nul\0 and 汉"

OLD_HANMQ = [
    *released.PYTHON,
    "-c",
    "from hanmq.broker import compaction; from hanmq.cli import main; compaction.SPLIT_AFTER = 0.05; main()",
]

_DYING = """
import os, pkgutil, random, threading, time
from hanmq.broker.persist import upgrade
from hanmq.cli import main

upgrade._STEP_ROWS, store, changes = 32, pkgutil.resolve_name(os.environ["STORE"]), []
real_commit = store.commit

def commit(self, change):
    changes.append(change)
    if change.mark:
        os._exit(0)
    if len(changes) == int(os.environ["FATAL_COMMIT"]):
        threading.Timer(random.uniform(0, 0.002), os.kill, [os.getpid(), 9]).start()
        real_commit(self, change)
        time.sleep(20)
    real_commit(self, change)

store.commit = commit
main()
"""


def fill(served, connect, payloads):
    """`payloads` gives those that are stored. Returns the broker's report."""
    wire = connect(served, "protobuf")
    text = connect(served)
    wire.command("declare", exchange="by-header", kind="headers")
    wire.declare(ODD_NAME, bindings=["shared.*", {"exchange": "by-header", "headers": {"n": 1}}], transfer_size=7)
    wire.declare("in-memory", durable=False, max_messages=5, bindings=["other"])
    for queue in ("trickled", "split", "retried", "delayed", "made.here", "graves"):
        wire.declare(queue)
    wire.declare("expiring", ttl=3 * HOUR)
    wire.declare("failing", max_attempts=2, dead_letter="graves")

    for content in (b"\0\xff", "text", {"n": [1]}):
        wire.publish(content, "shared.x", date="then", headers={"h": [1]})
    wire.publish("its own", "made.here")
    wire.publish("unroutable", "nowhere")
    wire.publish("unroutable there", "nowhere", exchange="by-header", headers={"n": 2})
    for number in range(140):
        wire.publish(f"trickled {number}", "trickled", **({"date": 7} if number == 7 else {}))
    eventually(lambda: any(b"trickled 0" in data and b"trickled 127" in data for data in payloads()))
    for number in range(60):
        wire.publish(number, "expiring", **({"ttl": HOUR} if number % 2 else {}))
        wire.publish(number, "delayed", delay=(HOUR if number % 2 else 3 * HOUR) + number / 10)
    wire.publish("expires once due", "delayed", delay=HOUR / 2, ttl=HOUR / 2)
    text.fill("expiring", ["x" * 50_000] * 60)

    def held(queue, contents):
        text.fill(queue, contents)
        text.subscribe(queue, ack=True, prefetch=1000)
        return text.take(len(contents))

    messages = held("split", [f"{n:04}" * 250 for n in range(100)])
    text.ack(*messages[:40], *messages[42:70], *messages[71:])
    eventually(lambda: not any(b"0001" * 250 in data for data in payloads()))
    messages = held("retried", list(range(8)))
    text.ack(messages[0], messages[5])
    text.nack(messages[1], delay=HOUR)
    text.nack(messages[2], delay=3 * HOUR)
    text.nack(messages[3], requeue=False, error="rejected")
    text.nack(messages[4], delay=0)
    text.receive()
    text.nack(held("failing", ["fails twice"])[0], delay=0)
    text.nack(text.receive(), error="twice")
    text.close()
    eventually(lambda: wire.depth("graves") and not wire.command("overview")["unacked"])
    wire.declare("stored-with-all-that")
    return report(wire)


def report(wire):
    """In the terms of 0.1.0: a newer setting is left out while it has its default, and so is a message's `due`."""
    newer = (
        dict.fromkeys(["retain", "source", "keys", "rate_limit"]) | {"dedup_window": 3600, "paused": False}
    ).items()
    queues = {}
    for queue in wire.command("queues"):
        settings = {name: value for name, value in queue["settings"].items() if (name, value) not in newer}
        messages = [one | {"due": None} for one in wire.command("peek", queue=queue["name"], limit=1000)]
        messages.sort(key=lambda message: message["id"])
        queues[queue["name"]] = (settings, queue["ready"], queue["delayed"], queue["size"]), messages
    return queues, wire.command("exchanges")


def check_times(storage):
    """What was to happen an hour after `fill` does so then, and not before."""

    def depths(wire):
        queues = map(wire.queue, ("delayed", "retried", "expiring", "dead-letter"))
        return [(queue["ready"], queue["delayed"]) for queue in queues]

    for later, expected in [
        (HOUR - 120, [(1, 60), (3, 2), (120, 0), (3, 0)]),
        (HOUR + 10, [(30, 30), (4, 1), (90, 0), (34, 0)]),
    ]:
        with (
            patch.object(Clock, "now", lambda _, later=later: time.time() + later),
            Broker({"storage": str(storage), "min_free_disk": 0}) as broker,
        ):
            wire = Wire(broker.url)
            eventually(lambda: depths(wire) == expected)  # noqa: B023
            wire.close()


def kill_while_converting(served, store, after_each=lambda: None):
    """Kill it in its first commit, and then in the second of each start, until the conversion has ended."""
    command, served.command, kills = served.command, [sys.executable, "-c", _DYING], 0
    while True:
        served.env = {"STORE": store, "FATAL_COMMIT": "2" if kills else "1"}
        served.launch()
        code = served.process.wait(30)
        served.kill()
        after_each()
        if code != -signal.SIGKILL:
            break
        kills += 1
    assert (code, kills > 2) == (0, True), served.log
    served.command = command
