"""A Celery app on its default settings, and what is asked of it: python with_celery.py FUNCTION"""

import os
import sys
import threading
import time
from pathlib import Path

from celery import Celery

app = Celery("with_celery", broker=os.environ["AMQP_URL"], backend="rpc://")
if os.environ.get("QUORUM"):
    app.conf.update(task_default_queue_type="quorum", task_default_exchange_type="topic")
if os.environ.get("QUORUM") or os.environ.get("CONFIRM"):
    app.conf.broker_transport_options = {"confirm_publish": True}


@app.task
def add(first, second):
    return first + second


@app.task(bind=True)
def fail_twice(self):
    if self.request.retries < 2:
        raise self.retry(countdown=1)
    return self.request.retries


@app.task(ignore_result=True, acks_late=True)
def note(number):
    Path(f"{number}.done").touch()


def use():
    assert add.delay(1, 2).get(timeout=60) == 3
    sent = time.monotonic()
    later, retried = add.apply_async((2, 3), countdown=1), fail_twice.delay()
    assert later.get(timeout=60) == 5 and time.monotonic() - sent >= 1
    assert retried.get(timeout=60) == 2
    [registered] = app.control.inspect(timeout=30, limit=1).registered().values()
    assert "with_celery.add" in registered
    seen = threading.Event()
    receiver = app.events.Receiver(app.connection(), {"task-succeeded": lambda _: seen.set()})
    threading.Thread(target=receiver.capture, daemon=True).start()
    assert any(add.delay(0, 0).get(timeout=60) or seen.wait(0.5) for _ in range(60))


def overtake():
    for _ in range(6):
        add.apply_async((0, 0), countdown=600)
    assert add.delay(1, 1).get(timeout=60) == 2


def send_until_lost():
    for number in range(10**6):
        note.apply_async([number], retry=False)
        print(number, flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
