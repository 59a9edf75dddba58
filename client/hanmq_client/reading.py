"""Where a socket's input lands."""

_SMALLEST, _LARGEST = 2**14, 2**20


class ReadBuffer:
    """Small for a client that gets little, as making a large one for each read costs more than the read."""

    def __init__(self) -> None:
        self.space = memoryview(bytearray(_SMALLEST))

    def filled(self, count: int) -> bytes:
        data = bytes(self.space[:count])
        if count == len(self.space) < _LARGEST:
            self.space = memoryview(bytearray(4 * count))
        return data
