"""FastStream on its default settings: a publish, a handler that fails, and a request."""

import asyncio
import os

from faststream.rabbit import RabbitBroker

broker, received = RabbitBroker(os.environ["AMQP_URL"]), asyncio.Queue()


@broker.subscriber("numbers")
async def divide(number: int) -> int:
    received.put_nowait(number)
    return 10 // number


async def main():
    async with broker:
        await broker.start()
        for number in (0, 1):
            await broker.publish(number, "numbers")
        assert await (await broker.request(2, "numbers")).decode() == 5
        assert [received.get_nowait() for _ in range(received.qsize())] == [0, 1, 2]


asyncio.run(main())
