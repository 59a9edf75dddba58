"""A WebSocket that has been let in, from its handshake on, with its session."""

from collections.abc import Sequence
from http import HTTPStatus
from urllib.parse import parse_qs, unquote

from websockets.frames import CloseCode, Opcode
from websockets.http11 import Request, Response
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol

from hanmq.broker.broker import Broker
from hanmq.core.access import Grant
from hanmq.log import log
from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused
from hanmq.protocol.websocket import LAYER_LOGGER
from hanmq.server.native.framing import Style
from hanmq.server.native.session import Session
from hanmq.server.site import Site
from hanmq.server.websocket import WebSocket


class _Layer(ServerProtocol):
    def select_subprotocol(self, subprotocols: Sequence[Subprotocol]) -> Subprotocol | None:
        return Subprotocol(binary.SUBPROTOCOL) if binary.SUBPROTOCOL in subprotocols else None


class Connection(WebSocket):
    protocol = "websocket"

    def __init__(self, site: Site, broker: Broker, grant: Grant | None) -> None:
        super().__init__(site, _Layer(max_size=site.config.max_frame, logger=LAYER_LOGGER))
        self._broker, self._grant = broker, grant
        self.frame_limit = None if grant else self.config.max_frame_before_auth
        self._session: Session | None = None

    # The handshake.

    def handshake_received(self, event: Request) -> None:
        if self.layer.close_expected():
            return  # bad frames came straight behind the request, and the layer has given up
        if (response := self.layer.accept(event)).status_code == HTTPStatus.SWITCHING_PROTOCOLS:
            self._open_session(event, response)
        self.layer.send_response(response)

    def _introduced(self, request: Request, header: str, parameter: str) -> str:
        """A browser cannot set a header."""
        query = request.path.partition("?")[2]
        given = [*map(unquote, request.headers.get_all(header))] or parse_qs(query).get(parameter, [""])
        return given[0][: self.config.max_name]

    def _open_session(self, request: Request, response: Response) -> None:
        self.name = self._introduced(request, "HanMQ-Name", "name")
        producer = self._introduced(request, m.PRODUCER_HEADER, "producer")
        response.headers[m.KEEPALIVE_HEADER] = str(self.config.keepalive)
        response.headers[m.MAX_FRAME_HEADER] = str(self.config.max_frame)
        style: Style | None = None
        if "Sec-WebSocket-Protocol" in response.headers:
            response.headers[m.COLUMNS_HEADER] = m.COLUMNS
            style = "binary" if m.COLUMNS_HEADER in request.headers else "binary runs"
        self._session = Session(self._broker, self, self._grant, self.config, self.site.shared_frames, style, producer)
        self.opened(self.config.keepalive)
        request.headers.clear()  # the layer keeps the request for as long as the connection
        log.debug("client_connected", client=self.name, address=self.address)

    # A session's socket.

    def authenticate(self, token: str) -> Grant:
        grant, self.frame_limit = self.site.access.authenticate(token), None
        return grant

    def messages_received(self, messages: list[tuple[Opcode, bytes]]) -> None:
        assert self._session
        if messages:
            self._session.receive(messages)
        else:
            self.adjust_reading()

    def adjust_reading(self) -> None:
        assert self._session
        self.limit_input(self._session.pending_bytes, self.unfinished)

    def frame_too_large(self) -> None:
        before_auth = self.frame_limit and self.frame_limit < self.config.max_frame
        setting = "max_frame_before_auth" if before_auth else "max_frame"
        reason = f"The size of the frame is over the limit of {getattr(self.config, setting)} ({setting})."
        assert self._session
        self._session.reply(m.Failure(Refused("too_large", reason)))

    def dropping(self, reason: str) -> None:
        log.warning("client_dropped", client=self.name, address=self.address, reason=f"{reason} (keepalive)")

    def end(self, *, clean: bool) -> None:
        if self._session:
            log.debug("client_left", client=self.name, address=self.address, clean=clean)
            self._session.end(clean=clean)
            self.adjust_reading()

    def resume_writing(self) -> None:
        self.congested = False
        if self._session:
            self._session.drained()

    def expel(self) -> None:
        self.close(CloseCode.POLICY_VIOLATION)
