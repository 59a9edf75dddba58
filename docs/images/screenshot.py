"""Takes dashboard.png, of a broker under a small made-up load: python docs/images/screenshot.py"""

import math
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from hanmq.testing import Broker
from hanmq_client import Consumer, Message, Producer

QUEUES = {
    "emails": {"transfer_size": 10},
    "invoices": {"transfer_size": 8, "max_attempts": 2, "retry_delay": 0.2},
    "search.index": {},
    "thumbnails": {"transfer_size": 3},
    "audit": {"transfer_size": 1},
}


def handle(message: Message) -> None:
    if message.queue == "invoices" and message.content["id"] % 25 == 0:
        raise LookupError("no such customer")
    time.sleep(0.03 if message.queue == "thumbnails" else 0)


def load(page: Page, broker: Broker, seconds: float) -> list[Consumer]:
    consumers = []
    for queue in list(QUEUES)[:-1]:
        consumer = Consumer(broker.url, f"{queue}-worker")
        consumers.append(consumer)
        consumer.register(queue)
        consumer.on_message(handle)
    page.goto(broker.url.replace("ws:", "http:"))
    with Producer(broker.url, "web") as producer:
        for tick in range(int(seconds * 10)):
            for queue, count in zip(QUEUES, (int(60 + 45 * math.sin(tick / 40)), 1, 30, 6, 1)):
                producer.send_many([{"id": tick}] * count, queue)
            page.wait_for_timeout(100)
    return consumers


if __name__ == "__main__":
    folder = tempfile.TemporaryDirectory()
    with sync_playwright() as playwright, Broker({"queues": QUEUES, "storage": folder.name}) as broker:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1240, "height": 740})
        workers = load(page, broker, 40)
        page.screenshot(path=Path(__file__).with_name("dashboard.png"))
        for worker in workers:
            worker.close()
