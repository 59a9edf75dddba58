"""A standby's link from a client to the active broker.

It passes on the client's own handshake and then copies bytes, so the active broker sees the same
token, `Origin` and `Host`, and makes every check again.
"""

import asyncio
import ssl
from collections.abc import Callable
from contextlib import closing
from functools import cache

import msgspec

_CONNECT_TIMEOUT = 2.0
_CLOSE_TIMEOUT = 3.0
_PROBE = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


class Holder(msgspec.Struct, frozen=True):
    """What the active broker tells the others through its lease."""

    host: str
    port: int
    tls: bool
    needs_token: bool


class _Health(msgspec.Struct):
    role: str
    epoch: int


class Pipe(asyncio.Protocol):
    """One direction of a relay: what arrives here is written to the other end."""

    def __init__(self, other: asyncio.Transport, on_lost: Callable[[], None] | None = None) -> None:
        self._other, self._on_lost = other, on_lost

    def data_received(self, data: bytes) -> None:
        if not self._other.is_closing():
            self._other.write(data)

    def eof_received(self) -> bool:
        """A client that has finished sending may still wait for its answer."""
        if half_open := self._on_lost is not None and not self._other.is_closing() and self._other.can_write_eof():
            self._other.write_eof()
        return half_open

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
    context = _trust(cert) if active.tls else None
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            loop = asyncio.get_running_loop()
            upstream, _ = await loop.create_connection(lambda: Pipe(client), active.host, active.port, ssl=context)
    except TimeoutError:
        raise TimeoutError("timed out") from None
    return upstream


async def find_obstacle(me: Holder, active: Holder, epoch: int, cert: str | None) -> str:
    """Why `me` cannot relay to the broker that holds the lease, or "" if it can."""
    where = f"{active.host}:{active.port}"
    if active == me:
        return f"the lease names this broker's own address, {where}: it has just restarted, or shares its `advertise`"
    if me.needs_token and not active.needs_token:
        return "the active broker asks for no token, and this one does"
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            health = await _ask_health(active, cert)
    except ssl.SSLCertVerificationError as error:
        forget_certificates()  # the files may be mended while this broker runs
        return f"the certificate of the active broker at {where} is refused: {error.verify_message.rstrip('.')}"
    except (OSError, UnicodeError) as error:
        return f"the active broker at {where}, its `advertise`, cannot be reached: {str(error) or 'no answer'}"
    if health != _Health("active", epoch):
        return f"what answers at {where} is not the active broker: it is stepping down, or its `advertise` is wrong"
    return ""


async def _ask_health(active: Holder, cert: str | None) -> _Health | None:
    reader, writer = await asyncio.open_connection(active.host, active.port, ssl=_trust(cert) if active.tls else None)
    with closing(writer):
        writer.write(_PROBE)
        try:
            await reader.readuntil(b"\r\n\r\n")
            return msgspec.json.decode(await reader.readuntil(b"}"), type=_Health)
        except EOFError, asyncio.LimitOverrunError, msgspec.DecodeError:
            return None


def forget_certificates() -> None:
    _trust.cache_clear()


@cache
def _trust(cert: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if cert:
        # Nodes often share one certificate, or an authority of their own that follows it in the file.
        context.load_verify_locations(cert)
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
