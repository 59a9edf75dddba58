"""A new socket, until its first bytes tell AMQP from HTTP."""

from hanmq.server.amqp.connection import greet
from hanmq.server.http.connection import HttpConnection
from hanmq.server.sockets import Socket

_AMQP, _GREETING_SIZE = b"AMQP", 8


class Doorway(Socket):
    _first = b""

    def data_received(self, data: bytes) -> None:
        self._first = data = self._first + data
        if not _AMQP.startswith(data[:4]):
            self.hand_over(HttpConnection(self.site), data)
        elif len(data) >= _GREETING_SIZE:
            self.hand_over(greet(self.site), data)
