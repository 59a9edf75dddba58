"""One socket, from its HTTP request on: a page, a relay to the active broker, or a session."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from itertools import groupby
from operator import itemgetter
from typing import TYPE_CHECKING
from urllib.parse import parse_qs, unquote

from websockets.frames import CloseCode, Opcode
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol

from hanmq.broker.broker import Broker
from hanmq.broker.session import Session
from hanmq.cluster.node import Holder
from hanmq.cluster.relay import Pipe, connect_upstream
from hanmq.core.grants import Grant
from hanmq.log import log
from hanmq.protocol import binary, json_replies
from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused
from hanmq.protocol.json_requests import decode_requests
from hanmq.protocol.websocket import BINARY, LAYER_LOGGER, TEXT, framed
from hanmq.server import pages
from hanmq.server.framing import Style, frame_delivery
from hanmq.server.websocket import WebSocket

if TYPE_CHECKING:
    from hanmq.server.server import Server

_HIGH_WATER = 512 * 1024
_LONGEST_HANDSHAKE = 64 * 1024
_PAGE_TIMEOUT = 60


class _Layer(ServerProtocol):
    def select_subprotocol(self, subprotocols: Sequence[Subprotocol]) -> Subprotocol | None:
        return Subprotocol(binary.SUBPROTOCOL) if binary.SUBPROTOCOL in subprotocols else None


class Connection(WebSocket):
    def __init__(self, server: "Server") -> None:
        self._server, self._config = server, server.config
        layer = _Layer(max_size=self._config.max_frame, logger=LAYER_LOGGER)
        super().__init__(layer, self._config.handshake_timeout)
        self.frame_limit = self._config.max_frame_before_auth
        self.name = self.address = ""
        self.session: Session | None = None
        self._paused = self._binary = False
        self._handshake = b""
        self._grant_timer: asyncio.TimerHandle | None = None
        self._answering: asyncio.Task[None] | None = None
        self.relayed = False

    # The handshake.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.set_write_buffer_limits(min(_HIGH_WATER, self._config.max_buffer // 2))
        self.address = "{}:{}".format(*(transport.get_extra_info("peername") or ("", 0)))
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._server.forget(self)

    def data_received(self, data: bytes) -> None:
        if not self.keepalive:
            self._handshake += data
        super().data_received(data)
        if not self.keepalive and len(self._handshake) > _LONGEST_HANDSHAKE:
            self.abort()
        elif self.swamped:
            self.set_reading(False)

    def handshake_received(self, event: Request) -> None:
        server, node = self._server, self._server.node
        path, _, query = event.path.partition("?")
        if self.layer.close_expected():
            return  # bad frames came straight behind the request, and the layer has given up
        if "Upgrade" not in event.headers or event.headers.get_all("Upgrade") == ["h2c"]:
            self._answering = self.loop.create_task(self._serve_page(event, path))
            return
        try:
            grant = server.access.admit(event.headers, upgrade=True)
            server.check_room()
        except Refused as error:
            self.layer.send_response(pages.refusal(error))
            return
        response = self.layer.accept(event)
        if path not in ("/", "/ws"):
            response = pages.text(HTTPStatus.NOT_FOUND, "The WebSocket is at / and /ws.")
        elif response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
            pass
        elif node.broker and not server.stopping:
            names = [*map(unquote, event.headers.get_all("HanMQ-Name")), *parse_qs(query).get("name", []), ""]
            self.name = names[0][: self._config.max_name]
            self._open_session(node.broker, grant, response)
        elif node.active and not server.stopping and (node.active.needs_token or server.access.anonymous):
            self.set_reading(False)
            self.relayed = True
            self._answering = self.loop.create_task(self._relay(node.active))
            return
        else:
            reason = "the active broker asks for no token, and this one does" if node.active else node.problem
            response = pages.text(HTTPStatus.SERVICE_UNAVAILABLE, f"No broker is ready: {reason or 'stopping'}.")
        self.layer.send_response(response)

    async def _serve_page(self, request: Request, path: str) -> None:
        self._after(_PAGE_TIMEOUT, self.abort)
        self._respond(await pages.answer(self._server, request, path))

    def _respond(self, response: Response) -> None:
        if not self.ended:
            self.layer.send_response(response)
            self.flush()

    def _open_session(self, broker: Broker, grant: Grant | None, response: Response) -> None:
        response.headers[m.KEEPALIVE_HEADER] = str(self._config.keepalive)
        response.headers[m.MAX_FRAME_HEADER] = str(self._config.max_frame)
        self._binary, self._handshake = "Sec-WebSocket-Protocol" in response.headers, b""
        self.session = Session(broker, self, grant)
        self.opened(self._config.keepalive)
        self._time_grant(grant)
        log.debug("client_connected", client=self.name, address=self.address)

    async def _relay(self, active: Holder) -> None:
        try:
            upstream = await connect_upstream(self.transport, active, self._config.tls_cert)
        except OSError as error:
            reason = f"The active broker at {active.host}:{active.port} cannot be reached: {error or 'timed out'}."
            self._respond(pages.text(HTTPStatus.SERVICE_UNAVAILABLE, reason))
            self.set_reading(True)
            return
        if self.transport.is_closing():
            upstream.close()
            return
        # From here on the active broker keeps the deadlines.
        self._timer.cancel()
        self.transport.set_protocol(Pipe(upstream, lambda: self._server.forget(self)))
        upstream.write(self._handshake)
        self.set_reading(True)

    # Tokens.

    def authenticate(self, token: str) -> Grant:
        grant = self._server.access.authenticate(token)
        self._time_grant(grant)
        return grant

    def _time_grant(self, grant: Grant | None) -> None:
        """Close the connection if no token comes in time, or when the one it gave expires."""
        if self._grant_timer:
            self._grant_timer.cancel()
        if grant:
            self.frame_limit = None
        if self.ended or (grant and grant.expires is None):
            return
        if grant and grant.expires:
            delay, reason = (
                min(grant.expires - time.time(), m.LONGEST_WAIT),
                "The token expired. Renew it with `auth`.",
            )
        else:
            delay = self._config.auth_timeout
            reason = f"No token came within {delay:g} s (auth_timeout)."
        assert self.session
        self._grant_timer = self.loop.call_later(max(0, delay), self.session.dismiss, Refused("unauthorized", reason))

    # Requests.

    def messages_received(self, messages: list[tuple[Opcode, bytes]]) -> None:
        assert self.session
        try:
            self.session.receive(self._decode(messages), sum([len(data) + 64 for _, data in messages]))
        except Exception as error:
            # The broker's state may be half changed, and only the store can be trusted.
            self.session.broker.fail(error)

    def _decode(self, messages: list[tuple[Opcode, bytes]]) -> Iterator[m.Request]:
        try:
            yield from self._decode_all(messages)
        except Exception:
            # Decoding changes nothing of the broker's, so a fault in it need cost only this client.
            log.exception("decoding_failed", client=self.name, address=self.address)
            self.abort()

    def _decode_all(self, messages: list[tuple[Opcode, bytes]]) -> Iterator[m.Request]:
        for opcode, run in groupby(messages, itemgetter(0)):
            frames = map(itemgetter(1), run)
            if opcode is TEXT:
                yield from decode_requests(frames, self._config)
            elif self._binary:
                yield from (binary.decode_request(frame, self._config) for frame in frames)
            else:
                reason = f"Send JSON in text frames, or connect with the subprotocol {binary.SUBPROTOCOL}."
                yield from (m.Failure(Refused("bad_frame", reason)) for _ in frames)

    def frame_too_large(self) -> None:
        before_auth = self.frame_limit and self.frame_limit < self._config.max_frame
        setting = "max_frame_before_auth" if before_auth else "max_frame"
        reason = f"The size of the frame is over the limit of {getattr(self._config, setting)} ({setting})."
        self.reply(m.Failure(Refused("too_large", reason)))

    def dropping(self, reason: str) -> None:
        log.warning("client_dropped", client=self.name, address=self.address, reason=f"{reason} (keepalive)")

    def end(self, *, clean: bool) -> None:
        if self._grant_timer:
            self._grant_timer.cancel()
        if self.session:
            log.debug("client_left", client=self.name, address=self.address, clean=clean)
            self.session.end(clean=clean)

    # Replies and deliveries.

    @property
    def writable(self) -> bool:
        return not (self._paused or self.ended or self.transport.is_closing())

    @property
    def swamped(self) -> bool:
        return self._paused and self.transport.get_write_buffer_size() >= self._config.max_buffer

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        if self.session:
            self.session.broker.turn.soon(self.session.resume)

    def reply(self, reply: m.Reply) -> None:
        assert self.session
        if isinstance(reply, m.Confirm) and reply.ref is not None:
            frames = framed(BINARY, [binary.encode_confirm(reply.ref, reply)])
        else:
            answers, outbox = json_replies.answers(reply), self.session.outbox_if_any
            together = len(answers) > 1 and outbox and outbox.batch
            frames = framed(TEXT, map(json_replies.encode, [answers] if together else answers))
        if frames:
            self.write(frames)
            self.answer()

    def answer(self) -> None:
        # After the turn's deliveries: a subscriber's wait matters more than a publisher's.
        if self.session:
            self.session.broker.turn.soon(self.flush, last=True)

    def deliver(self, delivery: m.Delivery, *, bare: bool, batch: bool, shared: bool) -> int:
        style: Style = "bare" if bare else "binary" if self._binary else "array" if batch else "single"
        if shared and not delivery.attempts:
            frames = self._server.shared_frames.frame(delivery, style)
        else:
            frames = frame_delivery(delivery, style)
        self.write(frames)
        return len(frames)

    def expel(self) -> None:
        self.close(CloseCode.POLICY_VIOLATION)
