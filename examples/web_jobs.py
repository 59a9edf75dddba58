"""A FastAPI app that hands slow work to a pool of workers.

    python examples/web_jobs.py web       # then: curl -X POST localhost:8000/reports/sales
    python examples/web_jobs.py worker    # start as many as you like

The app needs `fastapi` and `uvicorn`.
"""

import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import uvicorn
from fastapi import FastAPI

from hanmq_client import AsyncAdmin, AsyncProducer, Consumer, Message

producer = AsyncProducer(name="web")


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    # The queue exists before any worker does, so that no job goes unrouted.
    async with AsyncAdmin() as admin:
        await admin.declare("reports", require_ack=True, max_attempts=5)
    async with producer:
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/reports/{name}", status_code=202)
async def request_report(name: str) -> dict[str, str]:
    await producer.send({"report": name}, "reports")  # returns once the job is on disk
    return {"queued": name}


def make_report(message: Message) -> None:
    time.sleep(0.2)
    print(f"made the report {message.content['report']!r}", flush=True)


def work() -> None:
    with Consumer(name="report-worker") as consumer:
        consumer.register("reports")
        consumer.on_message(make_report, concurrency=4)
        consumer.run()


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        work()
    else:
        uvicorn.run(app, port=int(os.environ.get("PORT", "8000")))
