"""One process's hold on the store. Alone it takes the store once; in a cluster it never stops trying."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import msgspec

from hanmq.broker.broker import Broker
from hanmq.broker.hooks import load_hooks
from hanmq.broker.store_thread import StoreThread
from hanmq.config import Config
from hanmq.log import log
from hanmq.storage import StorageError, Store, StoreBusy, StoreOptions, make_store
from hanmq.storage.base import StorageUnfit

_POLL_PERIOD = 0.2
_RETRY_PERIOD = 0.5


class Holder(msgspec.Struct, frozen=True):
    """What the active broker tells the others through its lease."""

    host: str
    port: int
    tls: bool
    needs_token: bool


def store_options(config: Config) -> StoreOptions:
    return StoreOptions(config.storage, config.min_free_disk, config.cluster, "", config.allow_async_standby)


class Node:
    def __init__(self, config: Config, on_change: Callable[[], None]) -> None:
        self._config, self._on_change = config, on_change
        self._hooks = load_hooks(config)
        self._thread = StoreThread(make_store(store_options(config)))
        self.clustered = self._thread.store.lease is not None
        self.broker: Broker | None = None
        self.active: Holder | None = None
        """The broker to relay to, while this one stands by."""
        self.problem = "starting"
        self.epoch = 0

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
        while True:
            try:
                if self.broker:
                    raise await asyncio.shield(self.broker.failure)
                await asyncio.sleep(_POLL_PERIOD)
                await self._try_to_open()
            except StorageError as error:
                self._become(None, None, str(error))
                if not self.clustered or isinstance(error, StorageUnfit):
                    raise
                # After any doubt, start again from a new connection and a new epoch.
                doubted, self._thread = self._thread, StoreThread(make_store(self._store.options))
                await doubted.close(_RETRY_PERIOD)
                await asyncio.sleep(_RETRY_PERIOD)

    async def stop(self, timeout: float) -> None:
        """Store what is pending and hand the store over."""
        if broker := self.broker:
            self.broker = None
            await broker.stop(timeout / 2)
        await self._thread.close(timeout / 2)

    async def _try_to_open(self) -> None:
        try:
            async with asyncio.timeout(self._store.lease and 12 * self._store.lease):
                broker = await Broker.open(self._config, self._hooks, self._thread)
        except TimeoutError:
            raise StorageError("The store did not answer.") from None
        except StoreBusy as busy:
            if not busy.holder:
                raise
            holder = msgspec.json.decode(busy.holder, type=Holder)
            # A broker that has just restarted finds its own old lease, and must not relay to itself.
            self._become(None, None if holder == self._me else holder, "waiting for the lease")
        else:
            self._become(broker, None, "")

    def _become(self, broker: Broker | None, active: Holder | None, problem: str) -> None:
        epoch = self._store.epoch or self.epoch
        if (broker, active, problem, epoch) != (self.broker, self.active, self.problem, self.epoch):
            self.broker, self.active, self.problem, self.epoch = broker, active, problem, epoch
            if self.clustered:
                reason = {"reason": problem} if self.role == "unavailable" else {}
                log.info("role_changed", role=self.role, epoch=epoch, **reason)
            self._on_change()
