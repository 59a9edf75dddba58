"""Frames: cutting them out of what a socket brings, and writing them."""

import struct

from hanmq.protocol.amqp.errors import Fault, Reply

GREETING = b"AMQP\x00\x00\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
LARGEST_FRAME, SMALLEST_FRAME_MAX = 131072, 4096
BASIC_CLASS = 60

_END = 0xCE
_OVERHEAD = 8
_HEAD = struct.Struct("!BHI")
_CONTENT_HEAD = struct.Struct("!BHIHHQ")

Frame = tuple[int, int, bytes]
"""Its kind, its channel and its payload."""


def frame(kind: int, channel: int, payload: bytes) -> bytes:
    return b"%b%b\xce" % (_HEAD.pack(kind, channel, len(payload)), payload)


def content_frames(channel: int, properties: bytes, body: bytes, frame_max: int) -> bytes:
    """What follows a method that carries a message."""
    size, most = len(body), frame_max - _OVERHEAD
    head = _CONTENT_HEAD.pack(HEADER, channel, 12 + len(properties), BASIC_CLASS, 0, size)
    bodies = [frame(BODY, channel, body[at : at + most]) for at in range(0, size, most)] if size > most else None
    return b"%b%b\xce%b" % (head, properties, b"".join(bodies) if bodies else body and frame(BODY, channel, body))


class Cutter:
    __slots__ = ("fault", "frame_max", "rest")

    def __init__(self, frame_max: int) -> None:
        self.frame_max, self.rest = frame_max, b""
        self.fault: Fault | None = None
        """After this, nothing more can be cut."""

    def cut(self, data: bytes) -> list[Frame]:
        frames: list[Frame] = []
        data, at, unpack = self.rest + data if self.rest else data, 0, _HEAD.unpack_from
        length, most = 0 if self.fault else len(data), self.frame_max - _OVERHEAD
        while at + 7 <= length:
            kind, channel, size = unpack(data, at)
            if size > most:
                reason = f"The size of a frame is {size + _OVERHEAD}, over the limit of {self.frame_max} (frame_max)."
                self.fault = Fault(Reply.FRAME_ERROR, reason)
                break
            if (end := at + 7 + size) >= length:
                break
            if data[end] != _END:
                self.fault = Fault(Reply.FRAME_ERROR, "A frame does not end with the byte 0xCE.")
                break
            frames.append((kind, channel, data[at + 7 : end]))
            at = end + 1
        self.rest = b"" if self.fault else data[at:]
        return frames
