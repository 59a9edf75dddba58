"""A socket that speaks AMQP: its handshake, its heartbeats and its close."""

import platform
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from hanmq import __version__
from hanmq.broker import api
from hanmq.core.access import Grant
from hanmq.log import log
from hanmq.protocol.amqp import methods as m
from hanmq.protocol.amqp.errors import Fault, Reply
from hanmq.protocol.amqp.frames import (
    GREETING,
    HEARTBEAT,
    LARGEST_FRAME,
    METHOD,
    SMALLEST_FRAME_MAX,
    Cutter,
    Frame,
    frame,
)
from hanmq.protocol.amqp.tables import read_table
from hanmq.protocol.errors import Refused
from hanmq.protocol.websocket import CLOSE_TIMEOUT
from hanmq.server.amqp.session import Session
from hanmq.server.relayed import Relayed
from hanmq.server.site import Site
from hanmq.server.sockets import Socket

CHANNEL_MAX, HEARTBEAT_PERIOD = 2047, 60

_CAPABILITIES = (
    "publisher_confirms", "exchange_exchange_bindings", "basic.nack", "consumer_cancel_notify", "connection.blocked",
    "authentication_failure_close", "per_consumer_qos", "direct_reply_to",
)  # fmt: skip
_PROPERTIES = {
    "product": "HanMQ",
    "version": __version__,
    "platform": f"Python {platform.python_version()}",
    "capabilities": dict.fromkeys(_CAPABILITIES, True),
}
_START = m.CONNECTION_START.frame(0, 0, 9, _PROPERTIES, b"PLAIN AMQPLAIN", b"en_US")
_LEEWAY = 8
"""Some clients leave a frame's own bytes out of its size."""


def greet(site: Site) -> Socket:
    """What is to speak with a client whose first bytes say AMQP."""
    if site.node.active and not site.stopping and len(site.sockets) <= site.config.max_connections:
        return Relayed(site, "amqp", site.node.active, lambda _: b"")
    return AmqpConnection(site)


class AmqpConnection(Socket):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.login, self.capabilities = "", dict[str, object]()
        self.frame_max, self.channel_max = LARGEST_FRAME, CHANNEL_MAX
        self._cutter = Cutter(min(LARGEST_FRAME, self.config.max_frame_before_auth))
        self._next: tuple[m.Method, Callable[..., None]] | None = None
        """In the handshake."""
        self._password = ""
        self._session: Session | None = None
        self._unwritten: list[bytes] = []
        self._heartbeat = 0
        self._closing = False

    # From the socket.

    def data_received(self, data: bytes) -> None:
        self.heard_at = self.loop.time()
        if not (self._next or self.ended):
            data = self._greeted(data)
        frames = self._cutter.cut(data)
        if self._session is None or self.ended:
            frames = self._before_or_after_session(deque(frames))
        if self._session and not self.ended:
            self._session.receive(frames, len(data), self._cutter.fault)
        elif self._cutter.fault:
            self.close(self._cutter.fault)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end(clean=False)
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._session:
            self._session.drained()

    def stop_reading(self) -> None:
        super().stop_reading()
        if self._session:
            self._session.runtime.guarded(self._session.hurry)

    def go_away(self) -> None:
        self.close(Fault(Reply.CONNECTION_FORCED, "The broker is stopping."))
        self.flush()

    # For the session.

    def write(self, data: bytes) -> None:
        if not self.ended:
            self._unwritten.append(data)
            if self._session:
                self._session.runtime.soon(api.ANSWER, self.flush)
            else:
                self.flush()

    def notify(self, data: bytes) -> None:
        assert self._session
        self._session.notify(data)

    def flush(self) -> None:
        chunks, self._unwritten = self._unwritten, []
        if chunks and not self.transport.is_closing():
            self.transport.writelines(chunks)

    def adjust_reading(self) -> None:
        if session := self._session:
            unfinished = session.unfinished + (0 if self.ended else len(self._cutter.rest))
            self.limit_input(session.pending_bytes, unfinished, stalled=session.stalled)

    @property
    def may_hold_back(self) -> bool:
        return not self.site.budget.exhausted

    def authenticate(self, token: str) -> Grant:
        return self.site.access.authenticate(token)

    def close(self, fault: Fault | None, method: bytes = b"") -> None:
        if self.ended:
            return
        if fault is None:
            self.write(m.CONNECTION_CLOSE_OK.frame(0))
        else:
            self.write(m.CONNECTION_CLOSE.frame(0, *m.closing(fault, method)))
            if fault.reply != Reply.CONNECTION_FORCED:
                log.warning("client_dismissed", client=self.name, address=self.address, reason=str(fault))
        self.flush()
        self._end(clean=fault is None or fault.reply == Reply.CONNECTION_FORCED)
        self._closing = fault is not None and not self._cutter.fault
        if self._closing:
            self.after(CLOSE_TIMEOUT, self.abort)
            self.set_reading(True)
        else:
            self.hang_up()

    # The handshake.

    def _greeted(self, data: bytes) -> bytes:
        if data.startswith(GREETING):
            self.write(_START)
            self._next = m.CONNECTION_START_OK, self._start_ok
            return data[len(GREETING) :]
        self.write(GREETING)  # which says what is spoken here
        self._end(clean=False)
        self.hang_up()
        return b""

    def _before_or_after_session(self, frames: deque[Frame]) -> list[Frame]:
        """Returns the frames that are the session's."""
        while frames and (self._session is None or self.ended):
            kind, channel, payload = frames.popleft()
            if (kind, channel) == (METHOD, 0) and payload[:4] in (m.CONNECTION_CLOSE.code, m.CONNECTION_CLOSE_OK.code):
                self._told_to_close(asked=payload[:4] == m.CONNECTION_CLOSE.code)
            elif kind != HEARTBEAT and not self.ended:
                try:
                    self._shake_hands(kind, channel, payload)
                except Fault as fault:
                    self.close(fault, payload)
                except Refused as error:
                    reply = Reply.NOT_ALLOWED if error.code == "limit_reached" else Reply.ACCESS_REFUSED
                    self.close(Fault(reply, error.reason), payload)
        return list(frames)

    def _told_to_close(self, *, asked: bool) -> None:
        if not self.ended:
            self.close(None)
        elif self._closing and not self.transport.is_closing():
            self._closing = False
            self.transport.write(m.CONNECTION_CLOSE_OK.frame(0) * asked)
            self.transport.close()

    def _shake_hands(self, kind: int, channel: int, payload: bytes) -> None:
        assert self._next
        method, step = self._next
        if (kind, channel, payload[:4]) != (METHOD, 0, method.code):
            raise Fault(Reply.COMMAND_INVALID if kind == METHOD else Reply.UNEXPECTED_FRAME, f"expected {method.name}")
        step(*method.read(payload, self.config.max_nesting))

    def _start_ok(self, properties: dict[str, Any], mechanism: str, response: bytes, _: str) -> None:
        name = properties.get("connection_name") or properties.get("product") or ""
        self.name = str(name)[: self.config.max_name]
        self.capabilities = given if isinstance(given := properties.get("capabilities"), dict) else {}
        if mechanism == "PLAIN":
            self.login, self._password = ["", *response.decode(errors="replace").split("\0", 2)][-2:]
        elif mechanism == "AMQPLAIN":
            table = read_table(response, 1)
            self.login, self._password = str(table.get("LOGIN", "")), str(table.get("PASSWORD", ""))
        else:
            raise Fault(Reply.ACCESS_REFUSED, f"Log in with PLAIN or AMQPLAIN, not {mechanism}.")
        try:
            self.authenticate(self._password)
        except Refused as error:
            raise Fault(Reply.ACCESS_REFUSED, f"Login was refused. The password is the token. {error.reason}") from None
        self._cutter.frame_max, self._next = LARGEST_FRAME, (m.CONNECTION_TUNE_OK, self._tune_ok)
        self.write(m.CONNECTION_TUNE.frame(0, CHANNEL_MAX, LARGEST_FRAME, HEARTBEAT_PERIOD))

    def _tune_ok(self, channel_max: int, frame_max: int, heartbeat: int) -> None:
        if 0 < frame_max < SMALLEST_FRAME_MAX:
            raise Fault(Reply.NOT_ALLOWED, f"frame_max is {frame_max}, and must be at least {SMALLEST_FRAME_MAX}.")
        self.channel_max, self._heartbeat = min(channel_max or CHANNEL_MAX, CHANNEL_MAX), heartbeat
        self.frame_max = min(frame_max or LARGEST_FRAME, LARGEST_FRAME)
        self._cutter.frame_max, self._next = self.frame_max + _LEEWAY, (m.CONNECTION_OPEN, self._open)

    def _open(self, virtual_host: str, *_: object) -> None:
        site = self.site
        if virtual_host not in ("/", ""):
            raise Fault(Reply.NOT_ALLOWED, f"vhost {virtual_host} not found. The one virtual host is /.")
        site.check_room()
        if site.node.broker is None or site.stopping:
            raise Fault(Reply.CONNECTION_FORCED, site.why_unready)
        grant = self.authenticate(self._password)  # again, as the users may have been reloaded meanwhile
        self.write(m.CONNECTION_OPEN_OK.frame(0, ""))
        self.protocol, self._session = "amqp", Session(site.node.broker, self, grant)
        if not self._heartbeat and (own := self.transport.get_extra_info("socket")):
            own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._wait_for_next_beat()
        log.debug("client_connected", client=self.name, address=self.address)

    # Staying alive, and ending.

    def _wait_for_next_beat(self) -> None:
        self.after(self._heartbeat / 2 or self.config.keepalive, self._check_alive)

    def _check_alive(self) -> None:
        assert self._session
        silent = self._heartbeat and self.reading and self.loop.time() - self.heard_at > 2 * self._heartbeat
        reason = f"it sent no heartbeat for {2 * self._heartbeat} s" if silent else None
        if reason := reason or (self.holds_up_others() if self._session.unfinished else None):
            log.warning("client_dropped", client=self.name, address=self.address, reason=reason)
            self.abort()
            return
        if self._heartbeat and not self.congested:
            self.write(frame(HEARTBEAT, 0, b""))
        self._wait_for_next_beat()

    def _end(self, *, clean: bool) -> None:
        if not self.ended:
            self.ended = True
            if self._session:
                log.debug("client_left", client=self.name, address=self.address, clean=clean)
                self._session.end(clean=clean)
