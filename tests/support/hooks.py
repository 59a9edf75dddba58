"""Prepare hooks for tests. Those that keep state are used by brokers in the test's own process."""

import random
import threading
import time
from collections import Counter

calls = Counter()
running, widths = [], []
gate = threading.Event()
meeting = threading.Barrier(50)


def shout(message):
    calls[message.queue] += 1
    return message.content.upper()


def describe(message):
    return [message.content, message.routing_key, message.headers, message.queue, message.date]


def keep(message):
    time.sleep(random.random() / 500)


def meet(message):
    """Returns only if fifty calls run at once."""
    meeting.wait(20)
    time.sleep(random.random() / 20)
    return -message.content


def fussy(message):
    if message.content == "bad":
        raise ValueError("cannot do this one")
    if message.content == "hang":
        gate.wait()
        return "late"
    if message.content == "odd":
        return object()
    if message.content == "exit":
        raise SystemExit
    if message.content == "unspeakable":
        raise Unspeakable
    return None


class Unspeakable(Exception):
    def __str__(self):
        raise SystemExit


def compute(message):
    """Notes how many calls run at once."""
    running.append(None)
    widths.append(len(running))
    until = time.thread_time() + 0.04
    while time.thread_time() < until:
        pass
    running.pop()


def wait(message):
    gate.wait(20)


def spin(message):
    while not gate.is_set():
        pass


def tally(message):
    calls[message.queue] += 1
    time.sleep(0.02)


async def awaited(message):
    pass


def inflate(message):
    return str(message.content).ljust(1_000_000)


_failed_once = set()


def fail_once(message):
    if "fails" in message.content and message.date not in _failed_once:
        _failed_once.add(message.date)
        raise RuntimeError("not yet")
