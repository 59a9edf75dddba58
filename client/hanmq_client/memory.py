"""Memory for a socket's traffic: little for a quiet client, and kept at hand for a busy one."""

import functools

_SMALLEST, _LARGEST = 2**14, 2**18


@functools.cache
def expect_large_frames() -> None:
    """glibc hands back to the system what exceeds twice the largest block yet freed, so each large frame
    would be paged in afresh, at a third of a pipelined send's cost. Freeing one block of a few frames ends that."""
    bytes(4 * 2**20)


class ReadBuffer:
    """Making a large one for each read would cost more than the read."""

    def __init__(self) -> None:
        self.space = memoryview(bytearray(_SMALLEST))

    def filled(self, count: int) -> bytes:
        data = bytes(self.space[:count])
        if count == len(self.space) < _LARGEST:
            expect_large_frames()
            self.space = memoryview(bytearray(4 * count))
        return data
