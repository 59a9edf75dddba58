"""The demo's traffic: news on a slow wave, consumers that now and then reject a story, and a task for Celery."""

import itertools
import math
import os
import random
import sys
import time

from celery import Celery

from hanmq_client import Consumer, Message, Producer

KEYS = ["news.world", "news.sport", "news.science"]
AMQP_URL = os.environ["HANMQ_URL"].replace("ws://", f"amqp://demo:{os.environ['HANMQ_TOKEN']}@")

app = Celery("demo", broker=AMQP_URL)


@app.task(name="make_thumbnail")
def make_thumbnail(story: int) -> None:
    time.sleep(0.2)


def produce() -> None:
    with Producer(name="demo-producer") as producer:
        for number in itertools.count(1):
            producer.send({"story": number}, random.choice(KEYS))
            if number % 25 == 0:
                make_thumbnail.delay(number)
            time.sleep(1 / (80 + 70 * math.sin(time.time() / 10)))


def read(message: Message) -> None:
    time.sleep(0.02)
    if message.content["story"] % 500 == 0:
        message.nack(requeue=False, error="The story has no headline.")


def consume() -> None:
    with Consumer(name="demo-consumer") as consumer:
        consumer.register("news")
        consumer.on_message(read)
        consumer.run()


def work() -> None:
    app.worker_main(["worker", "--concurrency=2"])


{"produce": produce, "consume": consume, "work": work}[sys.argv[1]]()
