"""One end of a WebSocket: the `websockets` Sans-I/O layer on an asyncio transport.

The server and the clients both build on it. It adds what the layer leaves out: fragment
reassembly, UTF-8 checks, keepalive, deadlines, and one socket write for a burst of frames.
"""

import asyncio
import logging
from collections.abc import Iterable
from typing import Any, cast

from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

TEXT, BINARY, CONT = Opcode.TEXT, Opcode.BINARY, Opcode.CONT
CLOSE_TIMEOUT = 3.0
SILENT_PERIODS = 3

# At debug level the layer logs headers and frames, and those hold tokens.
LAYER_LOGGER = logging.getLogger("hanmq.websocket")
LAYER_LOGGER.setLevel(logging.WARNING)


def framed(opcode: Opcode, payloads: Iterable[bytes], *, mask: bool = False) -> bytes:
    return b"".join([Frame(opcode, payload).serialize(mask=mask) for payload in payloads])


class WebSocket(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, layer: Protocol, handshake_timeout: float) -> None:
        self.layer = layer
        self.loop = asyncio.get_running_loop()
        self.keepalive = 0.0
        self.reading = True
        self.ended = False
        self._timer = self.loop.call_later(handshake_timeout, self.abort)
        self._fragments: tuple[Opcode, bytearray] | None = None
        self._unwritten: list[bytes] = []
        self._heard_at = self._drained_at = 0.0
        self._backlog = 0

    def handshake_received(self, event: Any) -> None:
        """The HTTP request or response has come. Call `opened` if the upgrade succeeded."""
        raise NotImplementedError

    def messages_received(self, messages: list[tuple[Opcode, bytes]]) -> None:
        """Whole messages, as many as one read held."""
        raise NotImplementedError

    def end(self, *, clean: bool) -> None:
        """Called once, when no more messages can pass. Only a closing handshake is clean."""
        raise NotImplementedError

    def opened(self, keepalive: float) -> None:
        self.keepalive = keepalive
        self._heard_at = self._drained_at = self.loop.time()
        self._after(keepalive, self._check_alive)

    def write(self, frames: bytes) -> None:
        """Queue serialised frames for the next `flush`."""
        if not self.ended:
            self._unwritten.append(frames)

    def flush(self) -> None:
        # The layer's own output may hold a close frame, so it goes last.
        control = self.layer.data_to_send()
        chunks, self._unwritten = self._unwritten + control, []
        if chunks and not self.transport.is_closing():
            self._backlog += sum(map(len, chunks))
            self.transport.writelines(chunks)
            if control and not control[-1]:
                self._shut_down_writing()

    def close(self, code: CloseCode = CloseCode.NORMAL_CLOSURE) -> None:
        if self.layer.state is State.OPEN:
            self.layer.send_close(code)
            self.flush()
            self._finish(clean=True)
        elif self.layer.state is State.CONNECTING:
            self.abort()

    def abort(self) -> None:
        if hasattr(self, "transport"):
            self.transport.abort()

    def set_reading(self, reading: bool) -> None:
        if reading != self.reading and not self.transport.is_closing():
            self.reading = reading
            self._heard_at = self.loop.time()
            if reading:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._heard_at = self.loop.time()
        layer = self.layer
        layer.receive_data(data)
        events: list[Any] = layer.events_received()
        frames = events
        if events and type(events[0]) is not Frame:
            handshake, *frames = events
            self.handshake_received(handshake)
            self.flush()
        if frames and self.keepalive and not self.ended:
            self.messages_received(self._assemble(frames))
        if layer.state is not State.OPEN and (layer.close_expected() or layer.handshake_exc):
            self.failing(layer.parser_exc)
            self.flush()
            self._finish(clean=layer.close_rcvd is not None)
        elif frames:
            self.answer()

    def answer(self) -> None:
        """Send what the input has called for."""
        self.flush()

    def failing(self, error: Exception | None) -> None:
        """The last chance to `write` before the close frame."""

    def connection_lost(self, exc: Exception | None) -> None:
        self._finish(clean=False)
        self._timer.cancel()

    def _assemble(self, frames: list[Any]) -> list[tuple[Opcode, bytes]]:
        messages: list[tuple[Opcode, bytes]] = []
        for frame in frames:
            opcode, data = frame.opcode, frame.data
            if not frame.fin or opcode is CONT:
                opcode, gathered = self._fragments = self._fragments or (opcode, bytearray())
                gathered += data
                if not frame.fin:
                    continue
                data, self._fragments = bytes(gathered), None
            if opcode is TEXT and not data.isascii():
                try:
                    data.decode()
                except UnicodeDecodeError:
                    self.layer.fail(CloseCode.INVALID_DATA, "a text frame must be UTF-8")
                    break
            if opcode is TEXT or opcode is BINARY:
                messages.append((opcode, data))
        return messages

    def _check_alive(self) -> None:
        now = self.loop.time()
        backlog = self.transport.get_write_buffer_size()
        if backlog < self._backlog or not backlog:
            self._drained_at = now
        # Pongs cannot be heard while reads are paused, nor asked for from behind a backlog.
        if not self.reading or 0 < backlog < self._backlog:
            self._heard_at = now
        self._backlog = backlog
        left = min(self._heard_at, self._drained_at) + SILENT_PERIODS * self.keepalive - now
        if left <= 0:
            self.abort()
            return
        self.layer.send_ping(b"")
        self.flush()
        self._after(min(self.keepalive, left + 0.01), self._check_alive)

    def _shut_down_writing(self) -> None:
        # Closing with unread input would reset the connection and lose our last frames.
        if self.layer.side is Side.SERVER and self.transport.can_write_eof():
            self.transport.write_eof()
        elif self.layer.close_rcvd or not self.keepalive:
            self.transport.close()

    def _finish(self, *, clean: bool) -> None:
        if not self.ended:
            self.ended = True
            self._after(CLOSE_TIMEOUT, self.abort)
            self.set_reading(True)
            self.end(clean=clean)

    def _after(self, delay: float, callback: Any) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(delay, callback)
