"""Prepare hooks for the benchmarks."""

import time

from hanmq.broker.hooks import HookMessage


def shout(message: HookMessage) -> object:
    return message.content.upper()


def sleep(message: HookMessage) -> None:
    time.sleep(message.content)


def compute(message: HookMessage) -> None:
    until = time.thread_time() + message.content
    while time.thread_time() < until:
        sum(range(1000))


def inflate(message: HookMessage) -> str:
    return "x" * message.content
