"""One WebSocket to a broker, as bytes: the handshake, keepalive, closing, and replies decoded.

A method raises `OSError` when the link is of no more use, and `HanMQError` if no other link would be.
"""

from http import HTTPStatus
from math import inf
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec
from websockets.client import ClientProtocol
from websockets.frames import CloseCode, Opcode
from websockets.http11 import Response
from websockets.typing import Subprotocol
from websockets.uri import WebSocketURI

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.content import decode_json, encode_json
from hanmq.protocol.errors import Code, Refused
from hanmq.protocol.websocket import BINARY, CLOSE_TIMEOUT, LAYER_LOGGER, Assembler, Pulse

if TYPE_CHECKING:
    from hanmq_client.session.tls import Tls

HANDSHAKE_TIMEOUT = 5.0
_BODY_TIMEOUT = 0.5
_REFUSALS: dict[int, Code] = {HTTPStatus.UNAUTHORIZED: "unauthorized", HTTPStatus.FORBIDDEN: "forbidden"}

Received = m.Reply | m.Delivery
"""The content of an `Ok` is left as JSON source, for whoever asked to decode."""


class Link:
    def __init__(self, uri: WebSocketURI, name: str, token: str, tls: Tls | None, producer: str) -> None:
        offered = [Subprotocol(binary.SUBPROTOCOL)]
        self._layer = layer = ClientProtocol(uri, subprotocols=offered, max_size=None, logger=LAYER_LOGGER)
        self._assembler = Assembler(layer)
        self._pulse: Pulse | None = None
        self._tls = tls
        self.open = False
        self.max_frame = 0
        self.reads_columns = self.reads_jobs = False
        """Whether the broker takes a TTL and a delay for each message of a frame."""
        self.deadline = inf
        """When `check` is next due."""
        request = layer.connect()
        request.headers["HanMQ-Name"] = quote(name)
        request.headers[m.COLUMNS_HEADER] = "ids"
        if producer:
            request.headers[m.PRODUCER_HEADER] = producer
        # Even an empty token is sent, so that a broker that needs one says so at once.
        if token or "Authorization" not in request.headers:
            request.headers.pop("Authorization", None)
            request.headers["Authorization"] = f"Bearer {token.encode().decode('latin-1')}".strip()
        layer.send_request(request)

    @property
    def was_open(self) -> bool:
        return self._pulse is not None

    def send_json(self, envelope: dict[str, Any]) -> None:
        self._layer.send_text(encode_json(envelope))

    def send_text(self, frame: bytes) -> None:
        self._layer.send_text(frame)

    def send_binary(self, frame: bytes) -> None:
        self._layer.send_binary(frame)

    def data_to_send(self) -> bytes:
        data = b"".join(self._layer.data_to_send())
        if self._tls:
            data = self._tls.encrypt(data)
        if data and self._pulse:
            self._pulse.written += len(data)
        return data

    def receive(self, data: bytes, now: float) -> list[Received]:
        if self._tls:
            data = self._tls.decrypt(data)
            if self._tls.ended:
                self.deadline = now
        if self._pulse and not self.open:
            return []
        if not self._pulse and data.startswith(b"HTTP/1.0 "):
            data = data.replace(b"1.0", b"1.1", 1)  # the layer would not read a simple proxy's refusal
        self._layer.receive_data(data)
        events: list[Any] = self._layer.events_received()
        if self._pulse:
            self._pulse.heard_at = now
        elif events:
            self._opened(events.pop(0), now)
        elif self._layer.handshake_exc:
            raise ConnectionError("what answered there does not speak HTTP")
        elif b"\r\n\r\n" in data:
            # A refusal with no length ends only with its connection, which a proxy may keep open.
            self.deadline = min(self.deadline, now + _BODY_TIMEOUT)
        messages = self._assembler.messages(events)
        if self._layer.close_expected():
            self.close(now)
        return [_decode(opcode, data) for opcode, data in messages]

    def check(self, now: float, backlog: int) -> None:
        if not (self.open and self._pulse) or (self._tls and self._tls.ended):
            raise TimeoutError
        if reason := self._pulse.check(now, backlog):
            raise TimeoutError(reason)
        self._layer.send_ping(b"")
        self.deadline = self._pulse.due

    def close(self, now: float) -> None:
        """Say goodbye, and ignore all that comes until the broker hangs up."""
        if self.open and not self._layer.close_expected():
            self._layer.send_close(CloseCode.NORMAL_CLOSURE)
        if not self.was_open or (self._tls and self._tls.ended):
            self.deadline = now
        elif self.open:
            self.deadline = now + CLOSE_TIMEOUT
        self.open = False

    def explain(self, error: Exception | None) -> Exception:
        """Why the link has ended, given what the socket said: None for the end of its input."""
        if self._pulse:
            return ConnectionError("the connection was lost")
        self._layer.receive_eof()
        for response in self._layer.events_received()[:1]:
            assert isinstance(response, Response)
            return _refusal(response)
        if error is None or isinstance(error, TimeoutError | ConnectionResetError):
            doubt = "does it serve TLS" if self._tls else "does it need wss://"
            hung_up = not isinstance(error, TimeoutError)
            return ConnectionError(f"no answer to the WebSocket handshake{f' ({doubt}?)' * hung_up}")
        return error

    def _opened(self, response: Response, now: float) -> None:
        if self._layer.handshake_exc or m.MAX_FRAME_HEADER not in response.headers:
            raise _refusal(response)
        self.max_frame = int(response.headers[m.MAX_FRAME_HEADER])
        self.reads_columns = m.COLUMNS_HEADER in response.headers
        self.reads_jobs = "jobs" in response.headers.get(m.COLUMNS_HEADER, "")
        self._pulse = Pulse(float(response.headers[m.KEEPALIVE_HEADER]), now)
        self.open, self.deadline = True, self._pulse.due


def _refusal(response: Response) -> Exception:
    status, said = response.status_code, bytes(response.body).decode(errors="replace").strip()
    if status in _REFUSALS:
        return Refused(_REFUSALS[status], said or f"The handshake was answered with HTTP {status}.")
    if status == HTTPStatus.SERVICE_UNAVAILABLE and said:
        return ConnectionError(said[:200].rstrip("."))
    return ConnectionError(f"it answered HTTP {status}, and not as HanMQ does")


class _Reply(msgspec.Struct):
    type: int
    content: msgspec.Raw
    extend: Any = None
    ref: m.Ref = None
    queue: str | None = None
    subscription: str = ""
    position: int | None = None


_decode_reply = msgspec.json.Decoder(_Reply).decode


def _decode(opcode: Opcode, data: bytes) -> Received:
    if opcode is BINARY:
        return binary.decode_reply(data)
    reply = _decode_reply(data)
    if reply.type == m.ERROR:
        error = Refused(reply.extend, decode_json(bytes(reply.content)))
        return m.Failure(error, reply.ref, reply.queue, reply.subscription, reply.position)
    return m.Ok(bytes(reply.content), reply.ref, reply.subscription)
