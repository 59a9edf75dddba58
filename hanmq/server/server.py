"""The listening socket and its connections, around a node."""

import asyncio
import errno
import secrets
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from hanmq.cluster.node import Node
from hanmq.cluster.relay import Holder
from hanmq.config import Config, ConfigError
from hanmq.server.access import Access, needs_generated_token
from hanmq.server.budget import InputBudget
from hanmq.server.certificates import Certificates
from hanmq.server.doorway import Doorway
from hanmq.server.reload import Reloader
from hanmq.server.site import Site


class Server:
    url: str

    def __init__(self, config: Config, read_config: Callable[[], Config] | None = None) -> None:
        self.config = config
        self.new_admin_token: str | None = None
        """Set if this start made one. Nothing else shows it."""
        self._listener: asyncio.Server | None = None
        certificates = Certificates(config)
        self._tls, self.node = certificates.context, Node(config, self._role_changed, self.reload)
        self.site = Site(config, self.node, Access(config, None), InputBudget(config.max_memory // 4))
        self._reloader = Reloader(self.site, certificates, read_config)

    async def reload(self) -> object:
        return await self._reloader.reload()

    async def serve(self, stop: asyncio.Event, on_ready: Callable[[], None]) -> None:
        """Run until `stop` is set. Raises `HanMQError` if it cannot start, or if the store fails."""
        running, stopped = asyncio.create_task(self._run(on_ready)), asyncio.create_task(stop.wait())
        try:
            await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                running.result()
        finally:
            running.cancel()
            stopped.cancel()
            await self._stop()

    def connection(self) -> Doorway:
        return Doorway(self.site)

    async def _run(self, on_ready: Callable[[], None]) -> None:
        config = self.config
        listener = self._listener = await self._listen()
        port = listener.sockets[0].getsockname()[1]
        host = config.local_host
        self.url = f"{'wss' if self._tls else 'ws'}://{f'[{host}]' if ':' in host else host}:{port}/"
        await self.node.start(self._holder(port))
        if needs_generated_token(config):
            candidate = secrets.token_urlsafe(32)
            token = await self.node.admin_token(candidate)
            self.new_admin_token = token if token == candidate else None
            self.site.access = Access(config, token)
        await listener.start_serving()
        on_ready()
        await self.node.run()

    async def _listen(self) -> asyncio.Server:
        config = self.config
        try:
            return await asyncio.get_running_loop().create_server(
                self.connection,
                config.host,
                config.port,
                backlog=4096,
                ssl=self._tls,
                ssl_handshake_timeout=config.handshake_timeout if self._tls else None,
                start_serving=False,
            )
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ConfigError(f"Port {config.port} is already in use. Is a broker running there?") from None
            raise ConfigError(
                f"Cannot listen on `host` {config.host}, `port` {config.port}: {error.strerror}."
            ) from None

    def _holder(self, port: int) -> Holder:
        config = self.config
        host = socket.gethostname() if config.on_every_address else config.host
        advertised = urlsplit(f"//{config.advertise or ''}")
        needs_token = needs_generated_token(config) or self.site.access.anonymous is None
        return Holder(advertised.hostname or host, advertised.port or port, bool(self._tls), needs_token)

    def _role_changed(self) -> None:
        """Clients of a broker that is no longer the active one must find the one that is."""
        self.site.shared_frames.clear()
        for connection in list(self.site.sockets):
            if connection.protocol:
                connection.abort()

    async def _stop(self) -> None:
        self.site.stopping = True
        if self._listener:
            self._listener.close()
        timeout = self.config.shutdown_timeout
        # Take no more requests, but answer those already taken, so that clients need not resend.
        if broker := self.node.broker:
            for connection in self.site.sockets:
                connection.stop_reading()
            await broker.sync(timeout / 4)
            await broker.prepare_to_stop()
        for connection in list(self.site.sockets):
            connection.go_away()
        await self.node.stop(timeout / 2)
        if self.site.sockets:
            waiting = asyncio.create_task(self.site.all_closed.wait())
            await asyncio.wait([waiting], timeout=timeout / 4)
            waiting.cancel()
        for connection in list(self.site.sockets):
            connection.abort()
