"""One WebSocket to a broker: the handshake, and replies decoded."""

import asyncio
import re
import ssl
from collections.abc import Callable
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

import msgspec
from websockets.client import ClientProtocol
from websockets.exceptions import InvalidURI
from websockets.frames import Opcode
from websockets.http11 import Response
from websockets.typing import Subprotocol
from websockets.uri import WebSocketURI, parse_uri

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.content import decode_json, encode_json
from hanmq.protocol.errors import Code, HanMQError, Refused
from hanmq_client.transport import BINARY, LAYER_LOGGER, TEXT, WebSocket, framed

HANDSHAKE_TIMEOUT = 5.0
_REFUSALS: dict[int, Code] = {HTTPStatus.UNAUTHORIZED: "unauthorized", HTTPStatus.FORBIDDEN: "forbidden"}

Received = m.Reply | m.Delivery


def parse_url(url: str) -> WebSocketURI:
    """`http://host:port` and a bare `host:port` mean the same as `ws://host:port`."""
    url = re.sub(r"(?i)^http", "ws", url.strip()) if "://" in url else f"ws://{url.strip()}"
    try:
        return parse_uri(url)
    except (InvalidURI, ValueError):
        raise HanMQError("The broker's URL must look like ws://localhost:9993/.") from None


class Link(WebSocket):
    layer: ClientProtocol

    def __init__(self, uri: WebSocketURI, name: str, token: str, receive: Callable[[list[Received]], None]) -> None:
        offered = [Subprotocol(binary.SUBPROTOCOL)]
        super().__init__(
            ClientProtocol(uri, subprotocols=offered, max_size=None, logger=LAYER_LOGGER), HANDSHAKE_TIMEOUT
        )
        self._name, self._token, self._receive = name, token, receive
        self.max_frame = 0
        self.problem: Exception = ConnectionError("no answer to the WebSocket handshake")
        self.settled = asyncio.Event()
        """The handshake is over, one way or the other."""
        self.over, self.gone = asyncio.Event(), asyncio.Event()

    async def connect(self, context: ssl.SSLContext | None) -> None:
        """Raises `OSError` if it is worth trying again, and `Refused` if not."""
        uri = self.layer.uri
        tls = (context or True) if uri.secure else None
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                await self.loop.create_connection(lambda: self, uri.host, uri.port, ssl=tls)
                await self.settled.wait()
            if not self.keepalive:
                raise self.problem
        except BaseException:
            self.abort()
            raise

    def send_json(self, envelope: dict[str, Any]) -> None:
        self.send_text(encode_json(envelope))

    def send_text(self, frame: bytes) -> None:
        self.write(framed(TEXT, [frame], mask=True))

    def send_binary(self, frame: bytes) -> None:
        self.write(framed(BINARY, [frame], mask=True))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        request = self.layer.connect()
        request.headers["HanMQ-Name"] = quote(self._name)
        # Even an empty token is sent, so that a broker that needs one says so at once.
        if self._token or "Authorization" not in request.headers:
            request.headers.pop("Authorization", None)
            request.headers["Authorization"] = f"Bearer {self._token.encode().decode('latin-1')}".strip()
        self.layer.send_request(request)
        self.flush()

    def handshake_received(self, event: Response) -> None:
        if self.layer.handshake_exc is None and m.MAX_FRAME_HEADER in event.headers:
            self.max_frame = int(event.headers[m.MAX_FRAME_HEADER])
            self.opened(float(event.headers[m.KEEPALIVE_HEADER]))
        elif event.status_code in _REFUSALS:
            self.problem = Refused(_REFUSALS[event.status_code], event.body.decode(errors="replace").strip())
        elif event.status_code == HTTPStatus.SERVICE_UNAVAILABLE:
            self.problem = ConnectionError(event.body[:200].decode(errors="replace").strip().rstrip("."))
        else:
            self.problem = ConnectionError(f"it answered HTTP {event.status_code}, and not as HanMQ does")
        self.settled.set()

    def messages_received(self, messages: list[tuple[Opcode, bytes]]) -> None:
        self._receive([binary.decode_reply(data) if kind is BINARY else _decode(data) for kind, data in messages])

    def end(self, *, clean: bool) -> None:
        self.settled.set()
        self.over.set()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.gone.set()


class _Reply(msgspec.Struct):
    type: int
    content: msgspec.Raw
    extend: Any = None
    ref: m.Ref = None
    queue: str | None = None


def _decode(data: bytes) -> m.Ok | m.Failure:
    reply = msgspec.json.decode(data, type=_Reply)
    content = decode_json(bytes(reply.content))
    if reply.type == m.ERROR:
        return m.Failure(Refused(reply.extend, content), reply.ref, reply.queue)
    return m.Ok(content, reply.ref)
