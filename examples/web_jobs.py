"""A shop in FastAPI that hands its slow work to a pool of workers.

    python examples/web_jobs.py web
    python examples/web_jobs.py worker    # start as many as you like

    curl -X PUT localhost:8000/customers/ada/orders/1     # repeat it: the order is charged once
    curl -X DELETE localhost:8000/orders/1/reminder

The app needs `fastapi` and `uvicorn`.
"""

import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from hanmq_client import AsyncAdmin, AsyncProducer, Consumer, Message

producer = AsyncProducer(name="web")


class Order(BaseModel):
    customer: str
    number: int


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    # The queues exist before any worker does, so that no job goes unrouted.
    async with AsyncAdmin() as admin:
        await admin.declare("payments", max_attempts=5)
        await admin.declare("reminders")
    async with producer:
        yield


app = FastAPI(lifespan=lifespan)


@app.put("/customers/{customer}/orders/{number}", status_code=202)
async def place_order(customer: str, number: int) -> dict[str, bool]:
    order, order_id = Order(customer=customer, number=number), f"order-{number}"
    # Each send returns once its job is on disk. If the request fails between them, its retry adds what is missing.
    payment = await producer.send(order, "payments", dedup_id=order_id, group=customer)
    await producer.send(order, "reminders", dedup_id=order_id, delay=timedelta(days=7))
    return {"new": not payment.duplicate}


@app.delete("/orders/{number}/reminder")
async def cancel_reminder(number: int) -> dict[str, int]:
    return {"cancelled": await producer.cancel(f"order-{number}", "reminders")}


def handle(message: Message) -> None:
    order = message.content
    if message.queue == "payments":
        time.sleep(0.3 if order.number % 2 else 0.01)  # a slow payment holds back its own customer only
        sys.stdout.write(f"charged {order.customer} for order {order.number}\n")
    else:
        sys.stdout.write(f"reminded {order.customer} to review order {order.number}\n")
    sys.stdout.flush()


def work() -> None:
    with Consumer(name="shop-worker") as consumer:
        consumer.register(["payments", "reminders"])
        consumer.on_message(handle, concurrency=4, model=Order)
        consumer.run()


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        work()
    else:
        uvicorn.run(app, port=int(os.environ.get("PORT", "8000")))
