"""One client asks for a lot at once, while another publishes a durable message every 20 ms and times its confirm."""

import json
import multiprocessing
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psutil
from websockets.sync.client import ClientConnection, connect

from benchmarks import servers
from benchmarks.report import arguments, figure, machine, table
from benchmarks.scale import peak_resident
from hanmq.protocol import binary
from hanmq.protocol.batch import Batch, Extras
from hanmq.protocol.messages import Publish
from hanmq_client import Admin, Consumer, Producer

MIB = 2**20
CONFIG = '[queues.bystander]\n[queues.q]\n[queues.hooked]\nprepare = "benchmarks.hook:inflate"\n'

# A case sets things up, yields, and then does what is timed. It may yield a remark at its end.
Case = Callable[[servers.Running], Iterator[str | None]]


def _watch(url: str, stop: Any, longest: Any) -> None:
    with Producer(url, timeout=300) as producer:
        while not stop.wait(0.02):
            started = time.monotonic()
            producer.send("x", "bystander")
            longest.value = max(longest.value, time.monotonic() - started)


@contextmanager
def bystander(url: str) -> Iterator[Any]:
    context = multiprocessing.get_context("spawn")
    stop, longest = context.Event(), context.Value("d", -1)
    (process := context.Process(target=_watch, args=(url, stop, longest))).start()
    while longest.value < 0:
        time.sleep(0.01)
    try:
        yield longest
    finally:
        stop.set()
        process.join()


def raw(server: servers.Running, **options: Any) -> ClientConnection:
    return connect(server.url, proxy=None, max_size=None, max_queue=None, ping_interval=None, **options).__enter__()


def ask(socket: ClientConnection, frame: object) -> None:
    """Send a frame, and read until the broker has dealt with all of it."""
    socket.send(frame if isinstance(frame, str | bytes) else json.dumps(frame))
    socket.send('{"type":7,"extend":"exchanges","ref":"last"}')
    while (reply := socket.recv())[:22] != '{"type":5,"ref":"last"':
        del reply


def settle(server: servers.Running, done: Callable[[dict[str, Any]], object], queue: str = "q") -> None:
    with Admin(server.url, timeout=300) as admin:
        while not done(next(found for found in admin.queues(search=queue) if found["name"] == queue)):
            time.sleep(0.05)


def dead_letters(server: servers.Running, count: int) -> None:
    """Each with an error of its own."""
    with Producer(server.url) as producer, Consumer(server.url) as consumer:
        producer.send_many((bytes(128) for _ in range(count)), "q")
        consumer.register("q")
        for number, message in zip(range(count), consumer):
            message.nack(requeue=False, error=f"order {number} has no address")
    settle(server, lambda queue: queue["ready"] == count, "dead-letter")


def command(name: str, **arguments: object) -> Case:
    def case(server: servers.Running) -> Iterator[None]:
        dead_letters(server, 270_000)
        with Admin(server.url, timeout=300) as admin:
            yield
            admin.command(name, queue="dead-letter", **arguments)

    return case


def many_names(server: servers.Running) -> Iterator[None]:
    frame, socket = json.dumps({"type": 0, "extend": [f"n{n}" for n in range(90_000)]}), raw(server)
    yield
    ask(socket, frame)
    socket.close()
    settle(server, lambda queue: not queue["subscribers"], "n89999")


def one_frame(key: str, *, jitter: bool, in_binary: bool) -> Case:
    def case(server: servers.Running) -> Iterator[None]:
        count, socket = 100_000, raw(server, subprotocols=[binary.SUBPROTOCOL])
        delays = [random.uniform(100, 4000) * jitter for _ in range(count)]
        batch = Batch([key] * count, [b"x"] * count, bytes(count), extras=Extras(None, delays))
        envelopes = [{"type": 1, "extend": key, "content": 1} | ({"delay": d} if d else {}) for d in delays]
        frame = binary.encode_publish(Publish(batch, ref=1)) if in_binary else json.dumps(envelopes)
        yield
        ask(socket, frame)

    return case


def fan_out(server: servers.Running) -> Iterator[None]:
    with Admin(server.url) as admin:
        for number in range(300):
            admin.declare(f"copy{number}", bindings=["all"])
    frame = json.dumps([{"type": 1, "extend": "all", "content": number} for number in range(50_000)])
    yield
    ask(raw(server), frame)


def large_nack(step: int) -> Case:
    def case(server: servers.Running) -> Iterator[None]:
        count, socket = 200_000 * step, raw(server)
        with Producer(server.url) as producer:
            producer.send_many((bytes(16) for _ in range(count)), "q")
        socket.send(json.dumps({"type": 0, "extend": "q", "ack": True, "prefetch": count, "batch": True}))
        settle(server, lambda queue: queue["unacked"] == count)
        frame = json.dumps({"type": 3, "extend": "q", "content": list(range(1, count + 1, step)), "delay": 600})
        yield
        ask(socket, frame)
        settle(server, lambda queue: queue["delayed"] == 200_000)
        time.sleep(2)

    return case


def due_at_once(option: str, queue: str) -> Case:
    def case(server: servers.Running) -> Iterator[None]:
        due = time.time() + 10
        with Producer(server.url) as producer:
            for _ in range(1_000_000):
                producer.send(bytes(128), "q", wait=False, **{option: max(0, due - time.time())})
        yield
        settle(server, lambda found: found["ready"] == 1_000_000, queue)

    return case


def large_frames(server: servers.Running) -> Iterator[None]:
    producers, content = [Producer(server.url, timeout=300) for _ in range(40)], bytes(15 * MIB)
    threads = [threading.Thread(target=producer.send, args=(content, "q")) for producer in producers]
    yield
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    settle(server, lambda queue: queue["ready"] == 40)


def large_results(server: servers.Running) -> Iterator[None]:
    yield
    with Producer(server.url) as producer, Consumer(server.url) as consumer:
        producer.send_many([4 * MIB] * 600, "hooked")
        consumer.register("hooked")
        for _, message in zip(range(600), consumer):
            message.ack()


def jittered_retries(server: servers.Running) -> Iterator[str | None]:
    count, chance, process = 1_000_000, random.Random(1), psutil.Process(server.pid)
    with Producer(server.url) as producer:
        producer.send_many((bytes(1000) for _ in range(count)), "q")
    yield None
    read, left, delivered = process.io_counters().read_chars, count, 0
    with Consumer(server.url) as consumer:
        consumer.register("q")
        while left and (message := consumer.receive()):
            delivered += 1000
            if message.attempt == 1 and chance.random() < 0.15:
                message.nack(delay=chance.uniform(5, 15))
            else:
                message.ack()
                left -= 1
    yield f"{(process.io_counters().read_chars - read) / 1e6:,.0f} MB read to deliver {delivered / 1e6:,.0f} MB"


def abandoned_queues(server: servers.Running) -> Iterator[str | None]:
    socket = raw(server)
    for first in range(0, 15_000, 5000):
        names = [f"tab{number}" for number in range(first, first + 5000)]
        ask(socket, [{"type": 0, "extend": names, "bindings": ["news"]}, {"type": 6, "extend": names}])
    yield None
    started = time.monotonic()
    with Producer(server.url) as producer:
        for _ in range(200):
            producer.send(bytes(1000), "news")
    yield f"{(time.monotonic() - started) * 5:.0f} ms a publish"


def one_more_binding(server: servers.Running) -> Iterator[str | None]:
    with Admin(server.url) as admin:
        yield None
        admin.bind("q", [f"key.{number}" for number in range(100_000)])
        started = time.monotonic()
        for number in range(100):
            admin.bind("q", [f"more.{number}"])
    yield f"{(time.monotonic() - started) * 10:.1f} ms for each further one"


CASES: dict[str, tuple[str, Case]] = {
    "purge": ("Purge 270,000 dead letters", command("purge")),
    "peek": ("Peek them with a filter that matches nothing", command("peek", reason="expired")),
    "replay": ("Replay them", command("replay")),
    "names": ("Subscribe to 90,000 names, and leave", many_names),
    "delays": (
        "One JSON frame of 100,000 publishes with jittered delays",
        one_frame("q", jitter=True, in_binary=False),
    ),
    "delays-binary": ("The same in binary", one_frame("q", jitter=True, in_binary=True)),
    "keys": ("One JSON frame of 100,000 over-long keys", one_frame("k" * 260, jitter=False, in_binary=False)),
    "keys-binary": ("The same in binary", one_frame("k" * 260, jitter=False, in_binary=True)),
    "fan-out": ("50,000 publishes to 300 queues each", fan_out),
    "nack": ("A nack of 200,000 ids", large_nack(1)),
    "nack-scattered": ("The same, of every second message", large_nack(2)),
    "due": ("A million messages fall due at once", due_at_once("delay", "q")),
    "expire": ("A million expire at once", due_at_once("ttl", "dead-letter")),
    "frames": ("40 producers each send 15 MiB at once", large_frames),
    "results": ("A hook returns 600 results of 4 MiB", large_results),
    "retries": ("Drain 1 GB, nacking 15% with jittered delays", jittered_retries),
    "abandoned": ("Publish to 15,000 temporary queues that nobody reads", abandoned_queues),
    "bindings": ("Bind 100,000 keys to a queue", one_more_binding),
}


def measure(title: str, case: Case) -> list[str]:
    with servers.hanmq(CONFIG) as server:
        next(steps := case(server))
        with bystander(server.url) as longest:
            started = time.monotonic()
            remark = next(steps, None)
            took = time.monotonic() - started
        return [title, f"{took:.1f}", figure(1000 * longest.value), f"{peak_resident(server):.0f}", remark or ""]


def main() -> None:
    rows = [measure(*CASES[name]) for name in arguments(__doc__, list(CASES)).only]
    table(["Load", "Seconds", "The other's longest wait (ms)", "Peak resident (MiB)", ""], rows)
    print(machine())


if __name__ == "__main__":
    main()
