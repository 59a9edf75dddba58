"""The dashboard in Chromium, on a broker with 10,000 queues and a million dead letters."""

import asyncio
import shutil
import time

import psutil
from playwright.sync_api import sync_playwright

from benchmarks import servers
from benchmarks.report import arguments, machine, table
from hanmq_client import AsyncAdmin, AsyncConsumer, AsyncProducer

SCREENS = {
    "queues": ("#queues", "#queue-table tbody tr"),
    "search": ("#queues?search=device.77&sort=messages", "#queue-table tbody tr"),
    "dead-letters": ("#dead-letters", "main tbody tr"),
    "queue": ("#queue?name=dead-letter", "#messages tbody tr"),
    "cause": ("#dead-letters?queue=dead-letter&cause={cause}", "#messages tbody tr"),
    "connections": ("#connections", "#connection-table"),
    "publish": ("#publish", "#publish-form"),
}
WATCHED = 12


async def fill(url: str, queues: int, letters: int) -> None:
    async with AsyncAdmin(url, timeout=300) as admin, AsyncProducer(url) as producer:
        await asyncio.gather(*(admin.declare(f"device.{number}") for number in range(queues)))
        await admin.declare("jobs")
        for key in [f"device.{number}" for number in range(queues)] + ["jobs"] * letters:
            await producer.send(bytes(128), key, wait=False)
        await producer.flush()
        async with AsyncConsumer(url, timeout=300) as consumer:
            await consumer.register("jobs")
            for number in range(letters):
                error = f"order {number} has no address" if number < letters - 30 else "the rare one"
                (await consumer.receive()).nack(requeue=False, error=error)
        while (await admin.overview())["dead_letters"] < letters:
            await asyncio.sleep(0.1)


async def rarest_cause(url: str) -> tuple[str, float]:
    """With the seconds until every letter is counted."""
    async with AsyncAdmin(url) as admin:
        started = time.monotonic()
        while (found := await admin.command("causes"))["counting"]:
            pass
        return next(row["cause"] for row in found["causes"] if "rare" in row["error"]), time.monotonic() - started


def main() -> None:
    options, rows = arguments(__doc__, list(SCREENS)), []
    with servers.hanmq() as server:
        asyncio.run(fill(server.url, int(10_000 * options.scale), int(10**6 * options.scale)))
        cause, counted = asyncio.run(rarest_cause(server.url))
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            for name in options.only:
                (screen, content), page = SCREENS[name], browser.new_page()
                started = time.monotonic()
                page.goto(server.url.replace("ws:", "http:") + screen.format(cause=cause))
                page.wait_for_selector(content)
                took = time.monotonic() - started
                rows.append([name, f"{took:.2f}", f"{psutil.Process(server.pid).cpu_percent(WATCHED):.1f}%"])
                page.close()
    table(["Screen", "Seconds to show", "Of the broker's core while open"], rows)
    print(f"The first count of every letter took {counted:.1f} s.")
    print(machine())


if __name__ == "__main__":
    main()
