"""Clients in programs of their own: exits, forks, signals and kills."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.served import free_port

IMPORTS = "import asyncio, multiprocessing, os, sys, time\nfrom hanmq_client import *\n"


@pytest.fixture
def launch(broker, stack):
    def launch(code, url=None):
        env = os.environ | {"HANMQ_URL": url or broker.url}
        command = [sys.executable, "-u", "-W", "ignore::DeprecationWarning", "-c", IMPORTS + code]
        process = subprocess.Popen(command, env=env, stdin=-1, stdout=-1, stderr=-1, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return launch


@pytest.mark.parametrize(
    "code",
    [
        "p = Producer()\nfor n in range(1000): p.send(n, 'q', wait=False)",
        "async def main():\n  await AsyncProducer().send_many(range(1000), 'q', wait=False)\nasyncio.run(main())",
        "p = Producer()\np.send_many(range(250), 'q', wait=False)\n"
        "def child(): p.send_many(range(250), 'q', wait=False)\n"
        "children = [multiprocessing.get_context('fork').Process(target=child) for _ in range(2)]\n"
        "[c.start() for c in children], [c.join() for c in children]\np.send_many(range(250), 'q', wait=False)",
        "p = Producer()\np.send(0, 'q')\nif os.fork(): os.wait(); p.send(0, 'q')\n"
        "else: p.send_many(range(998), 'q', wait=False)",
    ],
    ids=["blocking", "async", "multiprocessing", "fork"],
)
def test_leaving_the_interpreter_flushes_each_message_once(launch, wire, code):
    wire.declare("q")
    assert launch(code).communicate(timeout=40) == ("", "")
    assert wire.depth("q") == 1000


def test_a_send_that_is_never_confirmed_is_not_silent_at_exit(launch):
    process = launch("p = Producer(timeout=0.2)\np.send(1, 'q', wait=False)", f"ws://127.0.0.1:{free_port()}")
    assert "1 message not confirmed" in process.communicate(timeout=40)[1]


def test_leaving_the_interpreter_sends_the_acks(launch, wire):
    wire.declare("q")
    wire.fill("q", range(2))
    assert launch("c = Consumer()\nc.register('q')\nc.receive().ack()").communicate(timeout=40) == ("", "")
    assert [(m["content"], m["attempt"]) for m in wire.command("peek", queue="q")] == [(1, 1)]


@pytest.mark.parametrize("forked", ["", "if not os.fork(): sys.stdin.read(); os._exit(0)\n"])
def test_a_killed_workers_messages_go_to_another(launch, wire, forked):
    wire.declare("q")
    wire.fill("q", range(3))
    worker = launch(
        f"c = Consumer(prefetch=3)\nc.register('q')\n[c.receive() for _ in range(3)]\n{forked}print()\ninput()"
    )
    worker.stdout.readline()
    wire.subscribe("q", ack=True)
    worker.kill()
    assert wire.contents(3) == [0, 1, 2]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(
    "code",
    [
        "c = Consumer()\nc.register('q')\nc.on_message(lambda m: (time.sleep(0.2), print(), time.sleep(0.5)))\nc.run()",
        "async def handle(m):\n  print()\n  await asyncio.sleep(0.5)\nasync def main():\n  c = AsyncConsumer()\n"
        "  await c.register('q')\n  c.on_message(handle)\n  await c.run()\nasyncio.run(main())",
    ],
    ids=["blocking", "async"],
)
def test_run_finishes_the_message_in_hand_on_a_signal(launch, wire, code, number):
    wire.declare("q")
    wire.fill("q", range(50))
    worker = launch(code)
    worker.stdout.readline()
    worker.send_signal(number)
    printed, errors = worker.stdout.read(), worker.stderr.read()
    assert (worker.wait(), errors) == (0, "")
    assert wire.queue("q")["totals"]["acked"] == 1 + len(printed) == 50 - wire.depth("q")
    assert wire.queue("q")["totals"]["failed"] == 0
