"""A TCP proxy on loopback that can go silent, as a broken network does, or cut its connections."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"ws://127.0.0.1:{self.port}/"
        self._sockets, self._silenced, self._silent = [], set(), False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()

    def silence(self, *, only_answers=False):
        """Drop everything, with no FIN or RST: for ever on open connections, and until `heal` on new ones."""
        self._silent = True
        self._silenced.update(self._sockets[1::2] if only_answers else self._sockets)

    def heal(self):
        self._silent = False

    def cut(self):
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as sock:
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(self._target)
                except OSError:
                    near.close()
                    continue
                for sock in (near, far):
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [near, far]
                if self._silent:
                    self._silenced |= {near, far}
                for pair in ((near, far), (far, near)):
                    threading.Thread(target=self._copy, args=pair, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if source not in self._silenced:
                    sink.sendall(data)
        with suppress(OSError):
            if source not in self._silenced:
                sink.shutdown(socket.SHUT_RDWR)
