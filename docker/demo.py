"""The demo's traffic: news on a slow wave, and consumers that now and then reject a story."""

import itertools
import math
import random
import sys
import time

from hanmq_client import Consumer, Message, Producer

KEYS = ["American.times.com", "China.daily.com", "UK.Reuters.com"]


def produce() -> None:
    with Producer(name="demo-producer") as producer:
        for number in itertools.count(1):
            producer.send({"story": number}, random.choice(KEYS))
            time.sleep(1 / (80 + 70 * math.sin(time.time() / 10)))


def read(message: Message) -> None:
    time.sleep(0.02)
    if message.content["story"] % 500 == 0:
        message.nack(requeue=False, error="The story has no headline.")


def consume() -> None:
    with Consumer(name="demo-consumer") as consumer:
        consumer.register(["American", "China", "UK"])
        consumer.on_message(read)
        consumer.run()


{"produce": produce, "consume": consume}[sys.argv[1]]()
