"""The broker's end of a WebSocket: the `websockets` Sans-I/O layer on an asyncio transport.

It adds deadlines, a frame limit that can change, and one socket write for a burst of frames.
Only the layer's documented names are used, since the others change without notice.
"""

from typing import Any

from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request
from websockets.protocol import State
from websockets.server import ServerProtocol

from hanmq.protocol.websocket import CLOSE_TIMEOUT, Assembler, Pulse
from hanmq.server.site import Site
from hanmq.server.sockets import Socket

_CLEAN = (CloseCode.NORMAL_CLOSURE, CloseCode.GOING_AWAY, CloseCode.NO_STATUS_RCVD)
_LONGEST_FRAME_HEADER = 14


class WebSocket(Socket):
    def __init__(self, site: Site, layer: ServerProtocol) -> None:
        super().__init__(site)
        self.layer = layer
        self.keepalive = 0.0
        self.frame_limit: int | None = None
        """For the time being, a lower limit than the layer's own."""
        self._assembler = Assembler(layer)
        self._pulse = Pulse(0, 0)
        self._unwritten: list[bytes] = []
        self._since_frame = 0

    def handshake_received(self, event: Request) -> None:
        """The HTTP request has come. Call `opened` if the upgrade succeeded."""
        raise NotImplementedError

    def messages_received(self, messages: list[tuple[Opcode, bytes]]) -> None:
        """Whole messages, as many as one read held. That may be none."""
        raise NotImplementedError

    def frame_too_large(self) -> None:
        """The last chance to `write` before close 1009."""
        raise NotImplementedError

    def dropping(self, reason: str) -> None:
        """The keepalive has given the peer up."""
        raise NotImplementedError

    def end(self, *, clean: bool) -> None:
        """Called once, when no more messages can pass. Clean is our own `close`, or the peer's with no fault named."""
        raise NotImplementedError

    @property
    def unfinished(self) -> int:
        """About how much has come of a message that is not yet whole."""
        return 0 if self.ended else self._assembler.gathered + self._since_frame

    def opened(self, keepalive: float) -> None:
        self.keepalive = keepalive
        self._pulse = Pulse(keepalive, self.loop.time())
        self.after(keepalive, self._check_alive)

    def write(self, frames: list[bytes]) -> None:
        """Queue serialised frames for the next `flush`."""
        if not self.ended:
            self._unwritten += frames

    def flush(self) -> None:
        chunks, self._unwritten = self._unwritten, []
        chunks += self.layer.data_to_send()  # last, as it may hold a close frame
        if chunks and not self.transport.is_closing():
            self._pulse.written += sum(map(len, chunks))
            self.transport.writelines(chunks)
            if not chunks[-1]:
                self._shut_down_writing()

    def close(self, code: CloseCode = CloseCode.NORMAL_CLOSURE) -> None:
        if self.layer.state is State.OPEN:
            self.layer.send_close(code)
            self.flush()
            self._finish(clean=True)
        elif not self.keepalive:
            self.abort()

    def go_away(self) -> None:
        self.close(CloseCode.GOING_AWAY)

    def data_received(self, data: bytes) -> None:
        layer = self.layer
        if self.ended and layer.state is State.CLOSED:
            return
        self.heard_at = self.loop.time()
        layer.receive_data(data)
        frames: list[Any] = layer.events_received()
        self._since_frame = 0 if frames else self._since_frame + len(data)
        if not self.keepalive:
            self._shake_hands(frames)
        unanswered = len(frames)
        if self.keepalive and not self.ended:
            messages = self._assembler.messages(frames)
            unanswered -= len(messages)
            self.messages_received(messages if self.frame_limit is None else self._within(self.frame_limit, messages))
        if layer.close_expected():
            self._closed()
        elif unanswered:  # the layer has pongs for them
            self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(clean=False)
        super().connection_lost(exc)

    def _shake_hands(self, events: list[Any]) -> None:
        if events and type(events[0]) is not Frame:
            self.handshake_received(events.pop(0))
            self.flush()

    def _within(self, limit: int, messages: list[tuple[Opcode, bytes]]) -> list[tuple[Opcode, bytes]]:
        """The messages before the first that is too large, be it whole or still on its way."""
        unfinished = self.unfinished - _LONGEST_FRAME_HEADER
        for index, size in enumerate([*(len(data) for _, data in messages), unfinished]):
            if size > limit:
                self.layer.fail(CloseCode.MESSAGE_TOO_BIG)
                return messages[:index]
        return messages

    def _closed(self) -> None:
        if self.ended or not self.keepalive:
            self.flush()
            self._finish(clean=False)
            return
        self.layer.receive_eof()  # only then does the layer tell how the connection ended
        received, sent = self.layer.close_exc.rcvd, self.layer.close_exc.sent
        if received is None and sent and sent.code == CloseCode.MESSAGE_TOO_BIG:
            self.frame_too_large()
        self.flush()
        self._finish(clean=received is not None and received.code in _CLEAN)

    def _check_alive(self) -> None:
        now, self._pulse.heard_at = self.loop.time(), max(self.heard_at, self._pulse.heard_at)
        dead = self._pulse.check(now, self.transport.get_write_buffer_size(), listening=self.reading)
        if reason := dead or (self.unfinished and self.holds_up_others()):
            self.dropping(reason)
            self.abort()
            return
        self.layer.send_ping(b"")
        self.flush()
        self.after(self._pulse.due - now, self._check_alive)

    def _shut_down_writing(self) -> None:
        # Closing with unread input would reset the connection and lose our last frames.
        if self.transport.can_write_eof():
            self.transport.write_eof()
        elif self.ended or not self.keepalive or self.layer.close_code != CloseCode.ABNORMAL_CLOSURE:
            self.transport.close()

    def _finish(self, *, clean: bool) -> None:
        if not self.ended:
            self.ended = True
            self.after(CLOSE_TIMEOUT, self.abort)
            self.set_reading(True)
            self.end(clean=clean)
