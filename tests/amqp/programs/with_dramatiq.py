"""Dramatiq on its default settings: a delay, a retry, and a message that is given up."""

import os
import time
from pathlib import Path

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

dramatiq.set_broker(broker := RabbitmqBroker(url=os.environ["AMQP_URL"]))


@dramatiq.actor(max_retries=1, min_backoff=100, max_backoff=200)
def note(name, fails):
    with Path(name).open("a") as file:
        file.write("x")
    if fails:
        raise ValueError(name)


if __name__ == "__main__":
    note.send("failing", True)
    note.send_with_options(args=("delayed", False), delay=300)
    Path("delayed").touch()
    while not (Path("delayed").read_text() and broker.get_queue_message_counts("default") == (0, 0, 1)):
        time.sleep(0.05)
    assert (Path("delayed").read_text(), Path("failing").read_text()) == ("x", "xx")
