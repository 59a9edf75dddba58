"""What the `websockets` Sans-I/O layer leaves to both ends: whole messages, and noticing a dead peer. No I/O."""

import logging
import struct
from collections.abc import Iterable
from typing import Any

from websockets.frames import CloseCode, Opcode
from websockets.protocol import Protocol

TEXT, BINARY, CONT = Opcode.TEXT, Opcode.BINARY, Opcode.CONT
CLOSE_TIMEOUT = 3.0
SILENT_PERIODS = 3

# At debug level the layer logs headers and frames, and those hold tokens.
LAYER_LOGGER = logging.getLogger("hanmq.websocket")
LAYER_LOGGER.setLevel(logging.WARNING)


def framed(opcode: Opcode, payloads: Iterable[bytes]) -> list[bytes]:
    """A server's frames, in pieces. The layer makes frames only for its own connection, and these may go to many."""
    first, size = 0x80 | opcode, 0
    parts: list[bytes] = []
    for payload in payloads:
        if (size := len(payload)) < 126:
            parts += (bytes((first, size)), payload)
        elif size < 2**16:
            parts += (struct.pack("!BBH", first, 126, size), payload)
        else:
            parts += (struct.pack("!BBQ", first, 127, size), payload)
    # Many small pieces are slow to write, and a large one is slow to copy.
    return parts if size >= 2**16 or not parts else [b"".join(parts)]


class Assembler:
    """Joins fragments, and fails the connection on text that is not UTF-8."""

    __slots__ = ("_fragments", "_layer", "gathered")

    def __init__(self, layer: Protocol) -> None:
        self._layer = layer
        self._fragments: tuple[Opcode, bytearray] | None = None
        self.gathered = 0
        """How much has come of a message that is not yet whole."""

    def messages(self, frames: list[Any]) -> list[tuple[Opcode, bytes]]:
        messages: list[tuple[Opcode, bytes]] = []
        for frame in frames:
            opcode, data = frame.opcode, frame.data
            frame.data = b""  # the layer keeps its last frame until the next one comes
            if not frame.fin or opcode is CONT:
                opcode, gathered = self._fragments = self._fragments or (opcode, bytearray())
                gathered += data
                self.gathered = len(gathered)
                if not frame.fin:
                    continue
                data, self._fragments, self.gathered = bytes(gathered), None, 0
            if opcode is BINARY or (opcode is TEXT and (data.isascii() or _is_utf8(data))):
                messages.append((opcode, data))
            elif opcode is TEXT:
                self._layer.fail(CloseCode.INVALID_DATA, "a text frame must be UTF-8")
                break
        return messages


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True


class Pulse:
    """A peer is dead once it has sent nothing, or has read nothing, for `SILENT_PERIODS` periods."""

    __slots__ = ("_drained_at", "due", "heard_at", "period", "written")

    def __init__(self, period: float, now: float) -> None:
        self.period, self.due = period, now + period
        self.heard_at = self._drained_at = now
        self.written = 0
        """The backlog at the last check, plus all that was written since."""

    def check(self, now: float, backlog: int, *, listening: bool = True) -> str | None:
        """Call it when `due`, with the bytes yet to be sent. Says why the peer is dead; if it is not, ping it."""
        if backlog < self.written or not backlog:
            self._drained_at = now
        # Pongs cannot be heard while reads are paused, nor asked for from behind a backlog.
        if not listening or 0 < backlog < self.written:
            self.heard_at = now
        self.written = backlog
        patience = SILENT_PERIODS * self.period
        left = min(self.heard_at, self._drained_at) + patience - now
        self.due = now + min(self.period, left + 0.01)
        if left > 0:
            return None
        return f"it {'read nothing' if backlog else 'answered no ping'} for {patience:g} s"
