"""Clients in programs of their own: exits, forks, signals and kills."""

import signal
import subprocess

import pytest

from tests.support.served import free_port
from tests.support.waiting import eventually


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


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_of_a_handler_dies_of_sigterm(launch, wire, method):
    wire.declare("q")
    wire.publish(1, "q")
    code = f"""
def handle(message):
    for pause in (0, 0, 0, 0.2):
        child = multiprocessing.get_context("{method}").Process(target=time.sleep, args=[20])
        child.start(), time.sleep(pause), child.terminate(), child.join()
        print(child.exitcode)
    c.close()
c = Consumer()
c.register("q"), c.on_message(lambda message: (time.sleep(0.2), handle(message))), c.run()
"""
    assert launch(code).communicate(timeout=15)[0].split() == ["-15"] * 4


def test_a_fork_that_python_is_not_told_of(launch, wire):
    wire.declare("q")
    code = """
import ctypes
p = Producer(timeout=10)
p.send("before", "q")
time.sleep(0.2)  # until its thread sleeps, as nothing mends the interpreter's lock after such a fork
if ctypes.PyDLL(None).fork():
    os.wait(), p.send("parent", "q")
else:
    p.send("child", "q", wait=False), p.flush(), os._exit(0)
"""
    assert launch(code).communicate(timeout=30) == ("", "")
    assert [message["content"] for message in wire.command("peek", queue="q")] == ["before", "child", "parent"]


def test_run_passes_a_signal_on_to_the_handler_that_was_there(launch, wire):
    wire.declare("q")
    code = "signal.signal(signal.SIGTERM, lambda *_: print('mine'))\nc = Consumer()\nc.register('q')\n"
    worker = launch(code + "c.on_message(lambda m: (time.sleep(0.2), print('ready')))\nc.run()")
    wire.publish(1, "q")
    worker.stdout.readline()
    worker.terminate()
    assert (worker.stdout.read(), worker.wait()) == ("mine\n", 0)


@pytest.mark.parametrize(
    "code",
    [
        "with Consumer() as c:\n  c.register('q')\n"
        "  c.on_message(lambda m: (time.sleep(0.2), print(), time.sleep(99)))\n  c.run()",
        "async def handle(m):\n  print()\n  await asyncio.sleep(99)\nasync def main():\n"
        "  async with AsyncConsumer() as c:\n    await c.register('q')\n    c.on_message(handle)\n    await c.run()\n"
        "asyncio.run(main())",
        "async def main():\n  async with AsyncConsumer() as c:\n    await c.register('q')\n"
        "    c.on_message(lambda m: (print(), time.sleep(99)))\n    await c.run()\nasyncio.run(main())",
    ],
    ids=["blocking", "async", "blocked loop"],
)
def test_a_second_ctrl_c_gives_up_on_a_stuck_handler(launch, wire, code):
    wire.declare("q")
    wire.publish(1, "q")
    worker = launch(code)
    worker.stdout.readline()
    worker.send_signal(signal.SIGINT)
    with pytest.raises(subprocess.TimeoutExpired):
        worker.wait(0.3)
    worker.send_signal(signal.SIGINT)
    assert worker.wait(15) == -signal.SIGINT
    assert eventually(lambda: wire.queue("q")["ready"]) == 1


def test_a_signal_handler_may_close_the_consumer_that_it_interrupts(launch, wire):
    wire.declare("q")
    wire.publish(1, "q")
    code = "c = Consumer()\nsignal.signal(signal.SIGTERM, lambda *_: c.close())\nc.register('q')\n"
    worker = launch(code + "for m in c: m.ack(), print()")
    worker.stdout.readline()
    worker.terminate()
    assert (worker.wait(15), worker.stderr.read(), wire.depth("q")) == (0, "", 0)


def test_interruptions_at_any_moment_lose_and_damage_nothing(launch, wire):
    wire.declare("q")
    code = """
import logging
logging.disable(logging.WARNING)
def interrupt(number, frame):
    if "hanmq" in frame.f_code.co_filename or "websockets" in frame.f_code.co_filename:
        raise KeyboardInterrupt
signal.signal(signal.SIGALRM, interrupt)
with Producer(timeout=10) as p:
    p.connect()
    for n in range(150):
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + n * 2e-6)
            p.send([n] * 9, "q")
        except KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, 0)
            p.send([n] * 9, "q")
    signal.setitimer(signal.ITIMER_REAL, 0)
"""
    assert launch(code).communicate(timeout=60) == ("", "")
    stored = {tuple(message["content"]) for message in wire.command("peek", queue="q", limit=9999)}
    assert stored == {(n,) * 9 for n in range(150)}


@pytest.mark.parametrize("where", ["Link.receive", "Line.write", "Incoming.deliver", "Prefetch.settled"])
def test_ctrl_c_inside_the_client_loses_no_ack(launch, wire, where):
    wire.declare("q", require_ack=True)
    wire.fill("q", range(5000))
    code = f"""
acked = 0
def interrupt(frame, event, _):
    if event == "return" and frame.f_code.co_qualname == "{where}" and acked:
        raise KeyboardInterrupt
with Consumer(prefetch=2) as c:
    c.register("q")
    sys.setprofile(interrupt)
    try:
        for message in c:
            acked += 1
            message.ack()
    except KeyboardInterrupt:
        print(acked)
"""
    printed, _ = launch(code).communicate(timeout=40)
    assert wire.queue("q")["totals"]["acked"] == int(printed) == 5000 - wire.depth("q")
    assert wire.queue("q")["totals"]["failed"] == 0


def test_a_client_changes_nothing_in_its_process_until_it_is_used(launch):
    code = "p = Producer()\nprint(threading.active_count(), {'uvloop', 'asyncio', 'pydantic'} & {*sys.modules})"
    process = launch(code, imports="import sys, threading\nfrom hanmq_client import Producer\n")
    assert process.communicate(timeout=40) == ("1 set()\n", "")


@pytest.mark.parametrize("scheme", ["ws", "wss"])
def test_connecting_imports_nothing_that_a_fork_could_catch_half_done(launch, broker, scheme):
    code = (
        "p = Producer(timeout=0.3)\nbefore = set(sys.modules)\n"
        "try: p.send(1, 'q')\nexcept HanMQError: pass\nprint(sorted(set(sys.modules) - before))"
    )
    assert launch(code, broker.url.replace("ws", scheme, 1)).communicate(timeout=40)[0] == "[]\n"
