"""One process's hold on the store. Alone it takes the store once; in a cluster it never stops trying."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Literal

import msgspec

from hanmq.broker.broker import Broker
from hanmq.broker.hooks import load_hooks
from hanmq.broker.persist.thread import StoreThread
from hanmq.cluster.relay import Holder, find_obstacle
from hanmq.config import Config
from hanmq.log import log
from hanmq.storage import StorageError, Store, StoreBusy, StoreOptions, make_store
from hanmq.storage.base import StorageUnfit

_POLL_PERIOD = 0.2
_RETRY_PERIOD = 0.5
_PROBE_PERIOD = 0.5


def store_options(config: Config) -> StoreOptions:
    return StoreOptions(config.storage, config.min_free_disk, config.cluster, "", config.allow_async_standby)


class Node:
    def __init__(self, config: Config, on_change: Callable[[], None], reload: Callable[[], Awaitable[object]]) -> None:
        self._config, self._on_change, self._reload = config, on_change, reload
        self.hooks = load_hooks(config)
        self._thread = StoreThread(make_store(store_options(config)))
        self.clustered = self._thread.store.lease is not None
        self.broker: Broker | None = None
        self._holder: Holder | None = None
        self.problem = "starting"
        """Why this node is unavailable, or empty."""
        self.epoch = 0

    @property
    def active(self) -> Holder | None:
        """The broker to relay to, while this one stands by and can reach it."""
        return None if self.problem else self._holder

    @property
    def role(self) -> Literal["active", "standby", "unavailable"]:
        return "active" if self.broker else "standby" if self.active else "unavailable"

    @property
    def _store(self) -> Store:
        return self._thread.store

    async def admin_token(self, candidate: str) -> str:
        return await self._thread.call(self._store.admin_token, candidate)

    async def start(self, me: Holder) -> None:
        """Become active or a standby, or raise why this broker can be neither."""
        self._me = me
        self._store.options = replace(self._store.options, holder=msgspec.json.encode(me).decode())
        await self._try_to_open()

    async def run(self) -> None:
        """Raises when the broker fails, unless it is in a cluster and can rejoin."""
        # Apart, so that a silent broker does not delay a takeover, nor a silent database the truth.
        tasks = [asyncio.create_task(self._contend())]
        if self.clustered:
            tasks.append(asyncio.create_task(self._probe()))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def stop(self, timeout: float) -> None:
        """Store what is pending and hand the store over."""
        if broker := self.broker:
            self.broker = None
            await broker.stop(timeout / 2)
        await self._thread.close(timeout / 2)

    async def _contend(self) -> None:
        while True:
            try:
                if self.broker:
                    raise await asyncio.shield(self.broker.failure)
                await asyncio.sleep(_POLL_PERIOD)
                await self._try_to_open()
            except StorageError as error:
                self._become(None, None, str(error), self._store.epoch or self.epoch)
                if not self.clustered or isinstance(error, StorageUnfit):
                    raise
                # After any doubt, start again from a new connection and a new epoch.
                doubted, self._thread = self._thread, StoreThread(make_store(self._store.options))
                await doubted.close(_RETRY_PERIOD)
                await asyncio.sleep(_RETRY_PERIOD)

    async def _probe(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_PERIOD)
            holder, epoch = self._holder, self.epoch
            if holder:
                problem = await find_obstacle(self._me, holder, epoch, self._config.tls_cert)
                if (holder, epoch) == (self._holder, self.epoch):
                    self._become(None, holder, problem, epoch)

    async def _try_to_open(self) -> None:
        try:
            async with asyncio.timeout(self._store.lease and 12 * self._store.lease):
                broker = await Broker.open(self._config, self.hooks, self._thread)
        except TimeoutError:
            raise StorageError("The store did not answer.") from None
        except StoreBusy as busy:
            if not busy.holder:
                raise
            holder, epoch = msgspec.json.decode(busy.holder, type=Holder), self._store.epoch
            if (holder, epoch) != (self._holder, self.epoch):
                self._become(None, holder, await find_obstacle(self._me, holder, epoch, self._config.tls_cert), epoch)
        else:
            broker.parts.reload = self._reload
            self._become(broker, None, "", self._store.epoch)

    def _become(self, broker: Broker | None, holder: Holder | None, problem: str, epoch: int) -> None:
        moved = (broker, holder, epoch) != (self.broker, self._holder, self.epoch)
        if moved or problem != self.problem:
            self.broker, self._holder, self.problem, self.epoch = broker, holder, problem, epoch
            if self.clustered:
                log.info("role_changed", role=self.role, epoch=epoch, **({"reason": problem} if problem else {}))
        # A failed probe alone drops no relayed client: the active broker may only be slow.
        if moved:
            self._on_change()
