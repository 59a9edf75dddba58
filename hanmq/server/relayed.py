"""A standby's client, from its first bytes on. The active broker makes every check, and keeps the deadlines."""

import asyncio
from collections.abc import Callable

from hanmq.cluster.relay import Holder, Pipe, connect_upstream
from hanmq.server.site import Site
from hanmq.server.sockets import Socket


class Relayed(Socket):
    def __init__(self, site: Site, protocol: str, active: Holder, refusal: Callable[[str], bytes]) -> None:
        """`refusal` puts why it cannot be relayed in the client's protocol."""
        super().__init__(site)
        self.protocol, self._active, self._refusal = protocol, active, refusal
        self._first = b""
        self._connecting: asyncio.Task[None] | None = None

    def data_received(self, data: bytes) -> None:
        if not self.ended:
            self._first += data
            self.set_reading(False)
            self._connecting = self._connecting or self.loop.create_task(self._connect())

    async def _connect(self) -> None:
        active = self._active
        try:
            upstream = await connect_upstream(self.transport, active, self.config.tls_cert)
        except OSError as error:
            self.ended = True
            if not self.transport.is_closing():
                reason = f"The active broker at {active.host}:{active.port} cannot be reached: {error}."
                self.transport.write(self._refusal(reason))
                self.hang_up()
            return
        if self.transport.is_closing():
            upstream.close()
            return
        self._timer.cancel()
        self.transport.set_protocol(Pipe(upstream, lambda: self.site.forget(self)))
        upstream.write(self._first)
        self._first = b""
        self.set_reading(True)
