import gc
import queue
import random
import threading
import time
import weakref
from collections import Counter, defaultdict

import pytest

from hanmq.ordering import OrderingSystem
from hanmq.simulation import Plan, Simulation
from tests.support.waiting import eventually


def take(system, count):
    return [system.get_queue().get(timeout=20) for _ in range(count)]


def test_rounds_are_exact():
    with OrderingSystem({"a": 10, "b": 1}, out_size=7) as system:
        for channel, count in (("filler", 7), ("a", 100), ("b", 10), ("unlisted", 50)):
            for _ in range(count):
                system.message_received(channel, channel)
        assert take(system, 167)[7:] == (["a"] * 10 + ["b"] + ["unlisted"] * 5) * 10


@pytest.mark.parametrize("prepare", [None, str.upper, lambda _: None])
def test_a_lone_message_does_not_wait_for_a_full_transfer(prepare):
    with OrderingSystem({"a": 10}, prepare) as system:
        system.channel_created("a")
        system.message_received("a", "x")
        assert take(system, 1) == ["X" if prepare is str.upper else "x"]
        with pytest.raises(queue.Empty):
            system.get_queue().get_nowait()
        with pytest.raises(queue.Empty):
            system.get_queue().get(timeout=0.01)


@pytest.mark.parametrize("size", [0, 11, 2.0, "5", True])
def test_a_bad_transfer_size_is_refused(size):
    with pytest.raises(ValueError, match="'a'"):
        OrderingSystem({"a": size})


def test_an_item_that_fails_goes_to_on_error_and_the_channel_goes_on():
    errors = []
    with OrderingSystem(prepare=lambda n: 1 / n, on_error=lambda *failure: errors.append(failure)) as system:
        for item in (1, 0, 2):
            system.message_received("a", item)
        assert take(system, 2) == [1, 0.5]
    assert [(item, type(error)) for item, error in errors] == [(0, ZeroDivisionError)]


def test_close_returns_every_item_not_taken_in_order_and_wakes_a_waiter(caplog):
    system = OrderingSystem(prepare=lambda _: time.sleep(0.001), out_size=3, threads=4)
    for item in range(2000):
        system.message_received("a", item)
    assert take(system, 5) + system.close() == list(range(2000))
    with pytest.raises(queue.Empty):
        system.get_queue().get()
    with OrderingSystem() as system:
        system.message_received("a", 1)
    assert "1 items not taken" in caplog.text


def test_handlers_return_while_the_out_queue_is_full_and_every_thread_is_stuck():
    stuck = threading.Event()
    system = OrderingSystem(prepare=lambda item: None if item < 2 or stuck.wait(60) else "stuck", out_size=1, threads=2)
    for item in range(5000):
        system.message_received(item % 3, item)
    for channel in range(3):
        system.channel_destroyed(channel)
    eventually(system.get_queue().full)
    stuck.set()
    assert sorted(system.close()) == list(range(5000))


def test_close_does_not_wait_for_ever_for_a_hung_call():
    started, stuck = threading.Event(), threading.Event()
    system = OrderingSystem(prepare=lambda _: (started.set(), stuck.wait(60)))
    system.message_received("a", "hung")
    started.wait(20)
    assert system.close(timeout=0.05) == ["hung"]
    stuck.set()


def test_the_pool_makes_do_with_the_threads_that_the_system_allows(monkeypatch):
    allowed, start = iter(range(2)), threading.Thread.start

    def limited(thread):
        if next(allowed, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", limited)
    with OrderingSystem(prepare=lambda _: time.sleep(0.002)) as system:
        for item in range(50):
            system.message_received("a", item)
        assert take(system, 50) == list(range(50))


class Item:
    def __init__(self, channel, number):
        self.channel, self.number = channel, number


@pytest.mark.parametrize("prepare", [None, lambda _: None, lambda _: time.sleep(random.random() / 2000)])
def test_many_threads_and_churn_lose_double_and_reorder_nothing_and_leave_nothing(prepare):
    threads_before = set(threading.enumerate())
    system, alive, sent = OrderingSystem(prepare=prepare, out_size=16, threads=32), weakref.WeakSet(), Counter()

    def produce(seed):
        chance = random.Random(seed)
        for _ in range(1500):
            channel = (seed, chance.randrange(25))
            action = chance.random()
            if action < 0.1:
                system.channel_created(channel)
            elif action < 0.2:
                system.channel_destroyed((chance.randrange(8), channel[1]))  # racing with its owner
            alive.add(item := Item(channel, sent[channel]))
            sent[channel] += 1
            system.message_received(channel, item)

    producers = [threading.Thread(target=produce, args=[seed]) for seed in range(8)]
    for producer in producers:
        producer.start()
    received = defaultdict(list)
    for _ in range(8 * 1500):
        assert len(system.get_queue().items) <= 16
        [item] = take(system, 1)
        received[item.channel].append(item.number)
    for producer in producers:
        producer.join()
    assert received == {channel: list(range(count)) for channel, count in sent.items()}
    for seed in range(8):
        for number in range(25):
            system.channel_destroyed((seed, number))
    del item
    eventually(lambda: (gc.collect(), not alive and not system.channel_count)[1])
    assert system.close() == []
    assert set(threading.enumerate()) <= threads_before


QUICK = Plan(channels=20, threads=16, prepare=0.002, churn=10, seconds=0.5)


def test_the_simulator_traces_each_event_and_finds_nothing_wrong():
    lines = []
    result = Simulation(QUICK, lines.append).run()
    assert (result.lost, result.reordered, len(result.shares)) == (0, 0, 10)
    events = Counter(line.split()[1] for line in lines)
    assert events["enqueued"] == events["processed"] > 0
    assert events["created"] > 20
    assert events["destroyed"]


class Faulty(OrderingSystem):
    """Loses each channel's first message, and swaps its second and third."""

    def message_received(self, channel, item):
        if item.number == 1:
            self.__dict__[channel] = item
        elif item.number:
            super().message_received(channel, item)
        if item.number == 2:
            super().message_received(channel, self.__dict__[channel])


def test_the_simulator_catches_a_faulty_system():
    result = Simulation(QUICK._replace(churn=0), system=Faulty).run()
    assert (result.lost, result.reordered) == (20, 20)
