"""Prepare hooks for the benchmarks."""

import time

from hanmq.broker.hooks import HookMessage


def shout(message: HookMessage) -> object:
    return message.content.upper()


def sleep(message: HookMessage) -> None:
    time.sleep(message.content)
