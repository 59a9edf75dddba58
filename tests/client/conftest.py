import asyncio
import inspect
import threading

import pytest

from hanmq_client import AsyncConsumer, AsyncProducer, Consumer, Producer


class Awaited:
    """An async client behind blocking calls, so that one test serves both kinds."""

    def __init__(self, client, loop):
        self._client, self._loop = client, loop

    def __getattr__(self, name):
        method = getattr(self._client, name)

        async def call(*arguments, **options):
            result = method(*arguments, **options)
            return await result if inspect.iscoroutine(result) else result

        if not callable(method):
            return method
        return lambda *a, **k: asyncio.run_coroutine_threadsafe(call(*a, **k), self._loop).result()


class Clients:
    def __init__(self, loop):
        self._loop, self.made = loop, []

    def producer(self, broker, **options):
        return self._make(AsyncProducer if self._loop else Producer, broker, options)

    def consumer(self, broker, *queues, **options):
        consumer = self._make(AsyncConsumer if self._loop else Consumer, broker, options)
        if queues:
            consumer.register(queues)
        return consumer

    def _make(self, kind, broker, options):
        client = kind(getattr(broker, "url", broker), **options)
        self.made.append(Awaited(client, self._loop) if self._loop else client)
        return self.made[-1]


@pytest.fixture(params=["blocking", "async"])
def clients(request, stack):
    loop = asyncio.new_event_loop() if request.param == "async" else None
    if loop:
        (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    yield (clients := Clients(loop))
    for client in clients.made:
        client.close()
    if loop:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
