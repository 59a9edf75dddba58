import asyncio
import inspect
import os
import subprocess
import sys
import threading

import pytest

from hanmq_client import AsyncConsumer, AsyncProducer, Consumer, Producer

IMPORTS = "import asyncio, multiprocessing, os, signal, sys, time\nfrom hanmq_client import *\n"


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
        self._loop, self.made, self.asynchronous = loop, [], bool(loop)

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


@pytest.fixture
def launch(broker, stack):
    """Starts a program of its own."""

    def launch(code, url=None, imports=IMPORTS):
        env = os.environ | {"HANMQ_URL": url or broker.url}
        command = [sys.executable, "-u", "-W", "ignore::DeprecationWarning", "-c", imports + code]
        process = subprocess.Popen(command, env=env, stdin=-1, stdout=-1, stderr=-1, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    return launch
