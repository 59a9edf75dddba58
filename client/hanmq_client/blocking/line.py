"""A socket that never blocks, and two ways to sleep that another thread can end."""

import _socket
import os
import select
import socket
import threading
from collections import deque
from contextlib import suppress

from hanmq_client.memory import ReadBuffer

_LONGEST_SLEEP = 3600.0


class Bell:
    """Unlike an event, it may be rung from a signal handler or a finalizer."""

    def __init__(self) -> None:
        self._silent = threading.Lock()
        self._silent.acquire()

    def ring(self) -> None:
        if self._silent.locked():
            with suppress(RuntimeError):
                self._silent.release()

    def wait(self, timeout: float) -> None:
        self._silent.acquire(timeout=max(0, min(timeout, _LONGEST_SLEEP)))


class Line:
    """For one thread at a time, but for `interrupt`. It holds one socket after another."""

    def __init__(self) -> None:
        self._alarm, self._button = socket.socketpair()
        self._alarm.setblocking(False)
        self._button.setblocking(False)
        self._interrupted = False
        self._socket: _socket.socket | None = None
        self._inode = 0
        self._buffer = ReadBuffer()
        self._unsent: deque[memoryview] = deque()
        self._sent: list[int] = []
        """How much of the first of `_unsent` each send took."""
        self.open = False

    @property
    def backlog(self) -> int:
        return sum(map(len, self._unsent.copy())) - sum(self._sent) if self._unsent else 0

    def attach(self, connected: socket.socket) -> None:
        # It never blocks, so it needs none of the Python code that gevent and eventlet wrap around it.
        self._socket = bare = _socket.socket(fileno=connected.detach())
        bare.setblocking(False)
        self._inode = os.fstat(bare.fileno()).st_ino if hasattr(os, "fork") else 0
        self.open = True

    def write(self, data: bytes) -> None:
        """What the socket does not take now goes with later writes."""
        assert self._socket
        unsent, sent = self._unsent, self._sent
        if data:
            unsent.append(memoryview(data))
        try:
            while unsent:
                # One call into C, so that Ctrl-C cannot come between a send and the note of it.
                sent.extend(map(self._socket.send, [unsent[0][sum(sent) :]]))
                if sum(sent) < len(unsent[0]):
                    break
                del unsent[0], sent[:]
        except BlockingIOError:
            pass
        except OSError:
            # The broker's last words may say why. Reading finds them, and then the end.
            unsent.clear()
            sent.clear()
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def wait(self, timeout: float) -> bool:
        """Sleep until there is input (True), room for the backlog, or an `interrupt`."""
        assert self._socket
        main, alarm = self._socket.fileno(), self._alarm.fileno()
        readable = _readable(main, alarm, max(0, min(timeout, _LONGEST_SLEEP)), or_writable=self.backlog > 0)
        if alarm in readable and self.open:  # once disowned, the alarm is the parent's
            with suppress(BlockingIOError):
                self._alarm.recv(64)
        self._interrupted = False
        return main in readable

    def read(self) -> bytes:
        """Raises `EOFError` at the end of the input."""
        assert self._socket
        try:
            count = self._socket.recv_into(self._buffer.space)
        except BlockingIOError:
            return b""
        if not count:
            raise EOFError
        return self._buffer.filled(count)

    def interrupt(self) -> None:
        if not self._interrupted:
            self._interrupted = True
            with suppress(OSError):
                self._button.send(b"!")

    def hang_up(self) -> None:
        if connected := self._socket:
            self._socket, self._unsent, self._sent, self.open = None, deque(), [], False
            connected.close()

    def close(self) -> None:
        self.hang_up()
        self._alarm.close()
        self._button.close()

    def disown(self) -> None:
        """In a forked child: let the connection die with the parent, and touch nothing that the two share."""
        self.open = False
        with suppress(OSError):
            # A server may have closed the descriptor, and given its number to something else.
            if self._socket and os.fstat(self._socket.fileno()).st_ino == self._inode:
                with open(os.devnull, "rb") as nothing:
                    os.dup2(nothing.fileno(), self._socket.fileno(), inheritable=False)


def _readable(main: int, alarm: int, timeout: float, *, or_writable: bool) -> list[int]:
    """Nothing is kept between calls: a fork would share an epoll, and gevent ties a poll to one thread."""
    if not hasattr(select, "poll"):  # on Windows, and under eventlet
        return select.select([main, alarm], [main] * or_writable, [], timeout)[0]
    poll = select.poll()
    poll.register(main, select.POLLIN | select.POLLOUT * or_writable)
    poll.register(alarm, select.POLLIN)
    return [number for number, events in poll.poll(1000 * timeout) if events != select.POLLOUT]
