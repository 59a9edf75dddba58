"""A broker for your own tests."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import uvloop

from hanmq.config import Config, parse_config, read_config_file
from hanmq.server.server import Server

__all__ = ["Broker"]


class Broker:
    """Runs in a background thread, in memory, on a free port.

    `config` is what a config file would hold, as a dict, or the path of one, whose `host`, `port`
    and `storage` are then ignored. The environment and `./config.toml` are never read.
    """

    url: str
    amqp_url: str
    """It has the admin's token as its password, if the config has one."""

    def __init__(self, config: Mapping[str, Any] | str | Path | None = None) -> None:
        isolated = {"host": "127.0.0.1", "port": 0, "storage": "memory"}
        self._read_config: Callable[[], Config] | None = None
        if isinstance(config, str | Path):
            self._read_config = lambda: parse_config(read_config_file(Path(config)) | isolated)
            self._config = self._read_config()
        else:
            self._config = parse_config(isolated | dict(config or {}))

    def __enter__(self) -> Self:
        ready: Future[None] = Future()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=lambda: uvloop.run(self._serve(ready)), name="hanmq", daemon=True)
        self._thread.start()
        ready.result()
        self.url, token = self._server.url, self._config.token
        password = quote(token.get_secret_value(), safe="") if token else "guest"
        self.amqp_url = self.url.replace("ws", "amqp", 1).replace("//", f"//guest:{password}@", 1)
        return self

    def __exit__(self, *_: object) -> None:
        if not self._failure:
            self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()
        if self._failure:
            raise self._failure

    def wait_idle(self, queue: str, timeout: float = 10) -> None:
        """Wait until a queue holds nothing: every message is acked, sent or dead-lettered."""
        asyncio.run_coroutine_threadsafe(self._wait_idle(queue, timeout), self._loop).result()

    async def _serve(self, ready: Future[None]) -> None:
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        try:
            self._server = Server(self._config, self._read_config)
            await self._server.serve(self._stop, lambda: ready.set_result(None))
        except Exception as error:
            self._failure = error
            if not ready.done():
                ready.set_exception(error)

    async def _wait_idle(self, name: str, timeout: float) -> None:
        assert self._server.node.broker
        reports, deadline = self._server.node.broker.reports, self._loop.time() + timeout
        while count := reports.held_or_expected(name):
            if self._loop.time() > deadline:
                raise TimeoutError(f"The queue {name!r} still holds {count} messages after {timeout:g} s.")
            await asyncio.sleep(0.005)
