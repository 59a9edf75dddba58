"""A standby's link from a client to the active broker.

It passes on the client's own handshake and then copies bytes, so the active broker sees the same
token, `Origin` and `Host`, and makes every check again.
"""

import asyncio
import ssl
from collections.abc import Callable

from hanmq.cluster.node import Holder

_CONNECT_TIMEOUT = 2.0
_CLOSE_TIMEOUT = 3.0


class Pipe(asyncio.Protocol):
    """One direction of a relay: what arrives here is written to the other end."""

    def __init__(self, other: asyncio.Transport, on_lost: Callable[[], None] | None = None) -> None:
        self._other, self._on_lost = other, on_lost

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def pause_writing(self) -> None:
        if not self._other.is_closing():
            self._other.pause_reading()

    def resume_writing(self) -> None:
        if not self._other.is_closing():
            self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._other.close()
        asyncio.get_running_loop().call_later(_CLOSE_TIMEOUT, self._other.abort)
        if self._on_lost:
            self._on_lost()


async def connect_upstream(client: asyncio.Transport, active: Holder, cert: str | None) -> asyncio.Transport:
    """A connection to the active broker whose output goes to `client`. Raises `OSError`."""
    context = None
    if active.tls:
        context = ssl.create_default_context()
        if cert:
            # Nodes often share one certificate, which no public authority has signed.
            context.load_verify_locations(cert)
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    async with asyncio.timeout(_CONNECT_TIMEOUT):
        loop = asyncio.get_running_loop()
        upstream, _ = await loop.create_connection(lambda: Pipe(client), active.host, active.port, ssl=context)
    return upstream
