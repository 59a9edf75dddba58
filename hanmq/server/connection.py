"""One socket, from its HTTP request on: a page, a relay to the active broker, or a session."""

import asyncio
from collections.abc import Callable, Sequence
from http import HTTPStatus
from urllib.parse import parse_qs, unquote

from websockets.frames import CloseCode, Opcode
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol

from hanmq.broker.broker import Broker
from hanmq.cluster.relay import Holder, Pipe, connect_upstream
from hanmq.core.access import Grant
from hanmq.log import log
from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused
from hanmq.protocol.websocket import LAYER_LOGGER, SILENT_PERIODS
from hanmq.server.http import pages
from hanmq.server.native.framing import Style
from hanmq.server.native.session import Session
from hanmq.server.site import Site
from hanmq.server.websocket import WebSocket

_HIGH_WATER = 512 * 1024
_PAGE_TIMEOUT = 60


class _Layer(ServerProtocol):
    def select_subprotocol(self, subprotocols: Sequence[Subprotocol]) -> Subprotocol | None:
        return Subprotocol(binary.SUBPROTOCOL) if binary.SUBPROTOCOL in subprotocols else None


class Connection(WebSocket):
    def __init__(self, site: Site, on_lost: Callable[[], None]) -> None:
        self._site, self._config, self._on_lost = site, site.config, on_lost
        layer = _Layer(max_size=self._config.max_frame, logger=LAYER_LOGGER)
        super().__init__(layer, self._config.handshake_timeout)
        self.frame_limit = self._config.max_frame_before_auth
        self.name = self.address = ""
        self._session: Session | None = None
        self.congested = self._relayed = self._stopped = False
        self._holding = 0
        self._answering: asyncio.Task[None] | None = None

    @property
    def is_client(self) -> bool:
        return self._relayed or self._session is not None

    # The handshake.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.transport.set_write_buffer_limits(min(_HIGH_WATER, self._config.max_buffer // 2))
        self.address = "{}:{}".format(*(transport.get_extra_info("peername") or ("", 0)))
        self._site.sockets.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._forget()

    def handshake_received(self, event: Request) -> None:
        site, node = self._site, self._site.node
        path, _, query = event.path.partition("?")
        if self.layer.close_expected():
            return  # bad frames came straight behind the request, and the layer has given up
        if "Upgrade" not in event.headers or event.headers.get_all("Upgrade") == ["h2c"]:
            self._answering = self.loop.create_task(self._serve_page(event, path))
            return
        try:
            grant = site.access.admit(event.headers, upgrade=True)
            site.check_room()
        except Refused as error:
            self.layer.send_response(pages.refusal(error))
            return
        response = self.layer.accept(event)
        if path not in ("/", "/ws"):
            response = pages.text(HTTPStatus.NOT_FOUND, "The WebSocket is at / and /ws.")
        elif response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
            pass
        elif node.broker and not site.stopping:
            self.name = self._introduced(event, query, "HanMQ-Name", "name")
            producer = self._introduced(event, query, m.PRODUCER_HEADER, "producer")
            self._open_session(node.broker, grant, event, response, producer)
        elif node.active and not site.stopping:
            self.set_reading(False)
            self._relayed = True
            self._answering = self.loop.create_task(self._relay(node.active))
            return
        else:
            response = pages.text(HTTPStatus.SERVICE_UNAVAILABLE, f"No broker is ready: {node.problem or 'stopping'}.")
        self.layer.send_response(response)

    async def _serve_page(self, request: Request, path: str) -> None:
        self._after(_PAGE_TIMEOUT, self.abort)
        self._respond(await pages.answer(self._site, request, path))

    def _respond(self, response: Response) -> None:
        if not self.ended:
            self.layer.send_response(response)
            self.flush()

    def _introduced(self, request: Request, query: str, header: str, parameter: str) -> str:
        """A browser cannot set a header."""
        given = [*map(unquote, request.headers.get_all(header))] or parse_qs(query).get(parameter, [""])
        return given[0][: self._config.max_name]

    def _open_session(
        self, broker: Broker, grant: Grant | None, request: Request, response: Response, producer: str
    ) -> None:
        response.headers[m.KEEPALIVE_HEADER] = str(self._config.keepalive)
        response.headers[m.MAX_FRAME_HEADER] = str(self._config.max_frame)
        style: Style | None = None
        if "Sec-WebSocket-Protocol" in response.headers:
            response.headers[m.COLUMNS_HEADER] = m.COLUMNS
            style = "binary" if m.COLUMNS_HEADER in request.headers else "binary runs"
        self.frame_limit = None if grant else self.frame_limit
        self._session = Session(broker, self, grant, self._config, self._site.shared_frames, style, producer)
        self.opened(self._config.keepalive)
        request.headers.clear()  # the layer keeps the request for as long as the connection
        log.debug("client_connected", client=self.name, address=self.address)

    async def _relay(self, active: Holder) -> None:
        try:
            upstream = await connect_upstream(self.transport, active, self._config.tls_cert)
        except OSError as error:
            reason = f"The active broker at {active.host}:{active.port} cannot be reached: {error}."
            self._respond(pages.text(HTTPStatus.SERVICE_UNAVAILABLE, reason))
            self.set_reading(True)
            return
        if self.transport.is_closing():
            upstream.close()
            return
        # From here on the active broker keeps the deadlines.
        self._timer.cancel()
        self.transport.set_protocol(Pipe(upstream, self._forget))
        upstream.write(self.handshake)
        self.set_reading(True)

    def _forget(self) -> None:
        self._site.sockets.discard(self)
        self._on_lost()

    # A session's socket.

    def authenticate(self, token: str) -> Grant:
        grant, self.frame_limit = self._site.access.authenticate(token), None
        return grant

    def messages_received(self, messages: list[tuple[Opcode, bytes]]) -> None:
        assert self._session
        if messages:
            self._session.receive(messages)
        else:
            self.adjust_reading()

    def adjust_reading(self) -> None:
        assert self._session
        pending = self._session.pending_bytes
        holding = pending + self.unfinished
        if self.reading and not (holding or self._holding or self.congested):
            return
        self._holding = holding
        allowed = self._site.budget.hold(self.adjust_reading, self._holding, self.loop.time())
        if not self.ended:
            self.set_reading(allowed and pending < self._config.max_buffer and not (self._stopped or self.backed_up))

    def stop_reading(self) -> None:
        self._stopped = True
        self.set_reading(False)

    def frame_too_large(self) -> None:
        before_auth = self.frame_limit and self.frame_limit < self._config.max_frame
        setting = "max_frame_before_auth" if before_auth else "max_frame"
        reason = f"The size of the frame is over the limit of {getattr(self._config, setting)} ({setting})."
        assert self._session
        self._session.reply(m.Failure(Refused("too_large", reason)))

    def holds_up_others(self) -> str | None:
        patience = SILENT_PERIODS * self.keepalive
        slow = self.unfinished and self._site.budget.blocks_others(self.adjust_reading, self.loop.time() - patience)
        return f"it took over {patience:g} s for a large frame while others waited" if slow else None

    def dropping(self, reason: str) -> None:
        log.warning("client_dropped", client=self.name, address=self.address, reason=f"{reason} (keepalive)")

    def end(self, *, clean: bool) -> None:
        if self._session:
            log.debug("client_left", client=self.name, address=self.address, clean=clean)
            self._session.end(clean=clean)
            self.adjust_reading()

    @property
    def writable(self) -> bool:
        return not (self.congested or self.ended or self.transport.is_closing())

    @property
    def backed_up(self) -> bool:
        return self.congested and self.transport.get_write_buffer_size() >= self._config.max_buffer

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
        if self._session:
            self._session.drained()

    def expel(self) -> None:
        self.close(CloseCode.POLICY_VIOLATION)
