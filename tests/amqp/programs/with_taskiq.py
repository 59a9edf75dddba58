"""Taskiq on its default settings."""

import asyncio
import os
from pathlib import Path

from taskiq_aio_pika import AioPikaBroker

broker = AioPikaBroker(os.environ["AMQP_URL"])


@broker.task(task_name="note")
async def note(name: str) -> None:
    Path(name).touch()


async def main():
    await broker.startup()
    for name in "abc":
        await note.kiq(name)
    while not all(Path(name).exists() for name in "abc"):
        await asyncio.sleep(0.05)
    await broker.shutdown()


if __name__ == "__main__":
    asyncio.run(main())
