"""Celery on its default settings. As a program it sends tasks: python celery_app.py COUNT"""

import itertools
import os
import sys

from celery import Celery

app = Celery("celery_app", broker=os.environ["AMQP_URL"])
_runs = itertools.count(1)


@app.task(name="count")
def count(last: int, _: str) -> None:
    if next(_runs) == last + 1:
        os.write(int(os.environ["DONE_FD"]), b"done\n")


if __name__ == "__main__":
    tasks = int(sys.argv[1])
    count.delay(tasks, "")
    print("ready", flush=True)
    sys.stdin.readline()
    for _ in range(tasks):
        count.delay(tasks, "x" * 128)
