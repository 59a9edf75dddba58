"""The least that a broker on `websockets.asyncio` could do: parse an envelope and pass it on."""

import asyncio
import json
import sys

import uvloop
from websockets.asyncio.server import ServerConnection, serve

subscribers: list[ServerConnection] = []


async def handle(connection: ServerConnection) -> None:
    async for frame in connection:
        if json.loads(frame)["type"] == 0:
            subscribers.append(connection)
            await connection.send('{"type":5}')
        else:
            for subscriber in subscribers:
                await subscriber.send(frame)


async def main() -> None:
    async with serve(handle, "127.0.0.1", int(sys.argv[1]), compression=None):
        await asyncio.Future()


uvloop.run(main())
