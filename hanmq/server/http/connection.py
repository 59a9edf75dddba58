"""A socket that speaks HTTP/1.1: one request at a time, kept alive, until one asks for a WebSocket.

The parser is fed no further than a request can end, so that the bytes of the next are never taken with it.
"""

import asyncio
import re
from http import HTTPStatus

import httptools

from hanmq.protocol.errors import Refused
from hanmq.protocol.websocket import SILENT_PERIODS
from hanmq.server.connection import Connection
from hanmq.server.http import pages, publishing
from hanmq.server.http.messages import Request, Response, json_refusal, refusal, text
from hanmq.server.relayed import Relayed
from hanmq.server.site import Site
from hanmq.server.sockets import Socket

IDLE_TIMEOUT = 120.0
"""Longer than a proxy in front keeps an idle connection, so that it never sends into one that is closing."""

_LONGEST_HEAD = 64 * 1024
_SKIPPED_BODY = 64 * 1024
"""A refused request with no more than this keeps its connection."""
_BLANK_LINE = b"\r\n\r\n"
_STEP_PIECES = 256
_UPGRADE = re.compile(rb"(?im)^upgrade:.*\n")
_ABSOLUTE = re.compile(r"(?i)https?://([^/?]*)")


class HttpConnection(Socket):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._parser = httptools.HttpRequestParser(self)
        self._input, self._tail = bytearray(), b""
        self._publisher: publishing.Publisher | None = None
        self._page: asyncio.Task[None] | None = None
        self._answering = self._finished_sending = False
        self._begin_request()
        self.after(min(self.config.handshake_timeout, IDLE_TIMEOUT), self._check_deadlines)

    def _begin_request(self) -> None:
        self._request, self._head, self._body = Request(), b"", bytearray()
        self._in_body = self._examined = self._complete = False
        self._keep_alive, self._began, self._read = True, self.loop.time(), 0
        self._length: int | None = None
        self._refusal: Response | None = None

    # From the socket.

    def data_received(self, data: bytes) -> None:
        if not self.ended:
            self.heard_at = self.loop.time()
            self._began = self._began if self._head else self.heard_at
            self._input += data
            self._advance()

    def eof_received(self) -> bool:
        self._finished_sending = True
        if self._answering and self._publisher and self._publisher.awaits_reply:  # most likely it has given up
            return False
        return not self.ended and bool(self._answering or self._input) and self.transport.can_write_eof()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.loop.call_soon(self._advance)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()
        super().connection_lost(exc)

    def adjust_reading(self) -> None:
        self.limit_input(len(self._input), len(self._body))

    def go_away(self) -> None:
        self.transport.close()

    # From the parser.

    def on_url(self, url: bytes) -> None:
        self._request.target += url

    def on_header(self, name: bytes, value: bytes) -> None:
        headers, name = self._request.headers, name.lower()
        if not self._in_body:
            headers[name] = b"%b,%b" % (headers[name], value.strip()) if name in headers else value.strip()

    def on_headers_complete(self) -> None:
        self._in_body, self._request.method = True, self._parser.get_method()
        self._keep_alive = self._parser.should_keep_alive()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        self._complete = True

    # Reading a request.

    def _advance(self) -> None:
        for _ in range(_STEP_PIECES):
            if self._answering or self.ended or self.congested or not self._input:
                break
            try:
                self._feed(self._next_piece())
                if self._in_body and not self._examined:
                    self._examine()
                if not self.ended:
                    self._request_received() if self._complete else self._check_size()
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                self._give_up(text(HTTPStatus.BAD_REQUEST, f"This is not HTTP/1.1, nor AMQP 0-9-1: {error}."))
        else:
            self.loop.call_soon(self._advance)
        if self._finished_sending and not (self._answering or self._input):
            self.transport.close()
        self.adjust_reading()

    def _next_piece(self) -> bytes:
        if self._length is not None:
            size = self._length - len(self._body)
        elif (at := (self._tail + self._input[:3]).find(_BLANK_LINE)) >= 0:
            size = at + 4 - len(self._tail)
        else:
            size = at + 4 if (at := self._input.find(_BLANK_LINE)) >= 0 else len(self._input)
        piece = bytes(self._input[:size])
        del self._input[:size]
        self._tail, self._read = (self._tail + piece[-3:])[-3:], self._read + len(piece)
        return piece

    def _feed(self, piece: bytes) -> None:
        if not self._in_body:
            self._head += piece
            if len(self._head) > _LONGEST_HEAD:
                sentence = f"The request's line and headers may take {_LONGEST_HEAD} bytes."
                self._give_up(text(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, sentence))
                return
        try:
            self._parser.feed_data(piece)
        except httptools.HttpParserUpgrade:
            if not self._wants_websocket():  # the offer is ignored, but the parser has passed over any body
                head, self._parser = self._head, httptools.HttpRequestParser(self)
                self._begin_request()
                self._head = head
                self._parser.feed_data(_UPGRADE.sub(b"", head))

    def _wants_websocket(self) -> bool:
        return b"websocket" in self._request.headers.get(b"upgrade", b"").lower()

    def _examine(self) -> None:
        """Its head has come."""
        request, headers, self._examined = self._request, self._request.headers, True
        target = request.target.decode("latin-1")
        if target[:1] != "/" and (absolute := _ABSOLUTE.match(target)):
            target, headers[b"host"] = target[absolute.end() :], absolute[1].encode("latin-1")
        path, _, request.query = target.partition("?")
        request.path = path or "/"
        self._length = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", b"0")[-20:])
        if headers.get(b"transfer-encoding", b"chunked").lower() != b"chunked":
            self._give_up(text(HTTPStatus.NOT_IMPLEMENTED, "The only `Transfer-Encoding` here is chunked."))
        elif b"upgrade" in headers and self._wants_websocket():
            self._open_websocket(request)
        elif publishing.is_publish(request):
            self._admit_publish(request)
        elif self._length is None or self._length > _SKIPPED_BODY or b"expect" in headers:
            self._keep_alive, self._complete = False, True

    def _check_size(self) -> None:
        """Of a body that comes in chunks."""
        if self._publisher and self._in_body and self._length is None:
            try:
                self._publisher.check_size(max(len(self._body), (self._read - _LONGEST_HEAD) // 8))
            except Refused as error:
                self._give_up(self._publisher.refusal(error))

    # Carrying it out.

    def _open_websocket(self, request: Request) -> None:
        site = self.site
        try:
            grant = site.access.admit(*request.credentials(), page=False)
            site.check_room()
        except Refused as error:
            self._give_up(refusal(error))
            return
        if request.path not in ("/", "/ws"):
            self._give_up(text(HTTPStatus.NOT_FOUND, "The WebSocket is at / and /ws."))
        elif site.node.broker and not site.stopping:
            self._pass_to(Connection(site, site.node.broker, grant))
        else:
            self._relay("websocket")

    def _relay(self, protocol: str) -> None:
        if (active := self.site.node.active) and not self.site.stopping:
            self._pass_to(Relayed(self.site, protocol, active, lambda why: _unready(protocol, why).written(last=True)))
        else:
            self._give_up(_unready(protocol, self.site.why_unready))

    def _pass_to(self, successor: Socket) -> None:
        self.hand_over(successor, self._head.lstrip() + self._input)

    def _admit_publish(self, request: Request) -> None:
        site, expects = self.site, b"expect" in request.headers
        try:
            if request.method != b"POST":
                self._refusal = publishing.other_than_post(site, request)
            elif site.node.broker and not site.stopping:
                self._publisher = self._publisher or publishing.Publisher(self, site.node.broker, self._respond)
                self.protocol = "http"
                self._publisher.admit(request, self._length or 0)
            else:
                site.check_room()
                self._relay("http")
                return
        except Refused as error:
            self._refusal = self._publisher.refusal(error) if self._publisher else json_refusal(error)
        if self._refusal and (expects or self._length is None or self._length > _SKIPPED_BODY):
            self._give_up(self._refusal)
        elif expects and not self._complete:
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _request_received(self) -> None:
        request, self._answering = self._request, True
        if self._refusal:
            self._respond(self._refusal)
        elif self._publisher and publishing.is_publish(request):
            try:
                self._publisher.publish(request, bytes(self._body))
            except Refused as error:
                self._respond(self._publisher.refusal(error))
        else:
            self._page = self.loop.create_task(self._serve_page(request))

    async def _serve_page(self, request: Request) -> None:
        self._respond(await pages.answer(self.site, request))

    def _respond(self, response: Response) -> None:
        if self.ended or self.transport.is_closing():
            return
        last = not self._keep_alive
        self.transport.write(response.written(last=last, with_body=self._request.method != b"HEAD"))
        self._answering, self.heard_at = False, self.loop.time()
        if last:
            self._end()
            self.transport.close() if self._finished_sending else self.hang_up()
            return
        self._begin_request()
        if self._input or self._finished_sending or not self.reading:
            self.loop.call_soon(self._advance)
        else:
            self.adjust_reading()

    def _give_up(self, response: Response) -> None:
        self._keep_alive = False
        self._respond(response)

    def _end(self) -> None:
        self.ended, self._input, self._body, self._in_body = True, bytearray(), bytearray(), False
        self.adjust_reading()
        if self._publisher:
            self._publisher.leave()

    def _check_deadlines(self) -> None:
        now, config = self.loop.time(), self.config
        if self._answering or (self._in_body and not self.reading):
            late = False
        elif self._in_body:
            late = now - self.heard_at > SILENT_PERIODS * config.keepalive or bool(self.holds_up_others())
        elif self._head:
            late = now - self._began >= 0.99 * config.handshake_timeout
        else:
            late = now - self.heard_at > IDLE_TIMEOUT
        if late:
            self.abort()
        else:
            self.after(min(config.handshake_timeout, config.keepalive), self._check_deadlines)


def _unready(protocol: str, reason: str) -> Response:
    if protocol == "http":
        return json_refusal(Refused("limit_reached", reason))
    return text(HTTPStatus.SERVICE_UNAVAILABLE, reason)
