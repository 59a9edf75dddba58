"""The ordering library beside a thread-per-channel baseline of ours, and the broker on the same loads."""

import json
import queue
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from benchmarks import servers
from benchmarks.report import arguments, figure, machine, medians, table
from hanmq.ordering import OrderingSystem
from hanmq.simulation import Plan, Simulation
from hanmq_client import Admin, Consumer, Producer


class ThreadPerChannel:
    """Our baseline: each channel has a thread that prepares a full transfer and then moves it.

    It may run as many prepares at once as the pool may, so that the two have the same limit.
    """

    def __init__(self, sizes: dict[str, int], prepare: Callable[[Any], Any], out_size: int, threads: int) -> None:
        self._sizes, self._prepare, self._permits = sizes, prepare, threading.Semaphore(threads)
        self._out: queue.Queue[Any] = queue.Queue(out_size)
        self._inboxes: dict[str, queue.SimpleQueue[Any]] = {}

    def channel_created(self, channel: str) -> None:
        self._inboxes[channel] = inbox = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=(inbox, self._sizes[channel]), daemon=True).start()

    def message_received(self, channel: str, item: object) -> None:
        self._inboxes[channel].put(item)

    def get_queue(self) -> queue.Queue[Any]:
        return self._out

    def close(self) -> None:
        for inbox in self._inboxes.values():
            inbox.put(None)

    def _serve(self, inbox: queue.SimpleQueue[Any], size: int) -> None:
        transfer = []
        while item := inbox.get():
            with self._permits:
                self._prepare(item)
            transfer.append(item)
            while len(transfer) == size:
                for ready in transfer:
                    self._out.put(ready)
                transfer = []


def simulate(plan: Plan, system: Any) -> tuple[list[str], dict[int, float]]:
    result = Simulation(plan, system=system).run()
    shares = {share.transfer_size: share.actual for share in result.shares}
    return [*judged(result.throughput, result.limit, shares), str(result.lost)], shares


def judged(throughput: float, limit: float, shares: dict[int, float]) -> list[str]:
    worst = max(abs(share / (100 * size / 55) - 1) for size, share in shares.items())
    return [f"{figure(throughput)} ({throughput / limit:.1%})", f"{worst:.1%}"]


def on_broker(plan: Plan) -> list[str]:
    names, chance = {f"cn.{number}": number % 10 + 1 for number in range(plan.channels)}, random.Random(1)
    hook = 'prepare = "benchmarks.hook:sleep"\n' * (not plan.process)
    config = "".join(f'[queues."{name}"]\ntransfer_size = {size}\n{hook}' for name, size in names.items())
    limit = 1 / plan.process if plan.process else plan.threads / (plan.prepare / 2)
    counts: Counter[int] = Counter()
    with servers.hanmq(config) as server, Producer(server.url) as producer, Consumer(server.url) as consumer:
        for _ in range(int(1.3 * limit * plan.seconds / sum(names.values())) + 20):
            for name, size in names.items():
                producer.send_many([chance.uniform(0, plan.prepare) for _ in range(size)], name, wait=False)
        producer.flush()
        consumer.register(names)
        begin, end = (time.monotonic() + share * plan.seconds for share in (0.2, 1))
        while (now := time.monotonic()) < end and (message := consumer.receive()):
            message.ack()
            counts[names[message.queue]] += now > begin
            if plan.process:
                time.sleep(plan.process)
    shares = {size: 100 * count / counts.total() for size, count in counts.items()}
    return [*judged(counts.total() / (end - begin), limit, shares), ""]


def without_a_hook(ours: bool, count: int = 200_000) -> float:
    system = OrderingSystem()
    out = system.get_queue() if ours else queue.Queue(100)
    put = system.message_received if ours else lambda _, item: out.put(item)

    def produce(index: int) -> None:
        for number in range(count):
            put(index * 40 + number % 40, number)

    def consume(_: int) -> None:
        for _ in range(count):
            out.get()

    threads = [threading.Thread(target=work, args=[index]) for index in range(4) for work in (produce, consume)]
    started = time.monotonic()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return 4 * count / (time.monotonic() - started)


def lone_message(system: Any) -> str:
    """How long after its prepare a lone message on a size-10 channel comes out."""
    prepared: list[float] = []
    made = system({"cn": 10}, lambda _: prepared.append(time.monotonic()), 100, 256)
    made.channel_created("cn")
    made.message_received("cn", "alone")
    with suppress(queue.Empty):
        made.get_queue().get(timeout=2)
        return f"{(time.monotonic() - prepared[0]) * 1000:.2f} ms"
    return "never"


def computing(count: int) -> list[str]:
    """A backlog for a hook that computes for 0.3 s, while another client publishes every 20 ms."""
    config, waits = '[queues.work]\nprepare = "benchmarks.hook:compute"\n[queues.other]', []
    with servers.hanmq(config) as server, Producer(server.url) as producer, Consumer(server.url) as consumer:
        consumer.register("work")
        consumer.on_message(lambda _: None)
        started = time.monotonic()
        producer.send_many([0.3] * count, "work")
        with Admin(server.url) as admin:
            while (totals := admin.queues(search="work")[0]["totals"])["acked"] < count:
                for _ in range(25):
                    sent = time.monotonic()
                    producer.send("x", "other")
                    waits.append(1000 * (time.monotonic() - sent))
                    time.sleep(0.02)
    waits.sort()
    took = f"{time.monotonic() - started:.0f} s"
    return [str(count), took, str(totals["failed"]), figure((waits[len(waits) // 2], waits[len(waits) * 99 // 100]))]


PLANS = {
    "pool": ("160 channels, prepare 0 to 0.5 s", Plan(seconds=60)),
    "many": ("1,600 channels, prepare 0 to 0.5 s", Plan(channels=1600, seconds=90)),
    "consumer": (
        "160 channels, one consumer that sleeps 1 ms",
        Plan(consumers=1, prepare=0.002, process=0.001, seconds=30),
    ),
}


def main() -> None:
    options, rows, figures = arguments(__doc__, [*PLANS, "plain", "computing"]), [], {}
    for name in (name for name in options.only if name in PLANS):
        title, plan = PLANS[name]
        plan = plan._replace(seconds=plan.seconds * options.scale)
        for label, system in (("OrderingSystem", OrderingSystem), ("Thread per channel (ours)", ThreadPerChannel)):
            row, figures.setdefault(name, {})[label] = simulate(plan, system)
            rows.append([title * (system is OrderingSystem), label, *row])
        rows.append(["", "The broker", *on_broker(plan)])
    table(["Load", "System", "Messages a second (of the limit)", "Worst error of a share", "Stranded"], rows)
    if "plain" in options.only:
        speeds = medians(
            {"OrderingSystem": partial(without_a_hook, True), "queue.Queue": partial(without_a_hook, False)},
            options.rounds,
        )
        table(
            ["No hook, 4 producers and 4 consumers", "Messages a second"], [[n, figure(s)] for n, s in speeds.items()]
        )
        print(f"A lone message: {lone_message(OrderingSystem)}; thread per channel: {lone_message(ThreadPerChannel)}.")
    if "computing" in options.only:
        columns = ["Calls that compute for 0.3 s", "Time", "Timed out", "Another client's confirm (ms, p50 / p99)"]
        table(columns, [computing(int(300 * options.scale))])
    print(machine())
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
