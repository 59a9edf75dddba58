"""Runs a session on an event loop: the one in which the client is first used, and the next once that has ended."""

import asyncio
from collections.abc import Callable
from math import inf
from threading import get_ident
from time import monotonic
from typing import cast

from websockets.uri import WebSocketURI

from hanmq.protocol.errors import HanMQError
from hanmq_client.memory import ReadBuffer
from hanmq_client.session.base import Session
from hanmq_client.session.link import HANDSHAKE_TIMEOUT, Link
from hanmq_client.session.steps import Steps


class Driver:
    def __init__(self, session: Session) -> None:
        self._session, session.wake = session, self.wake
        self._loop: asyncio.AbstractEventLoop | None = None
        self._sentry: asyncio.Task[None] | None = None
        self._thread = 0
        self._outlived = self._woken = False
        self._reset()

    async def run[Result](self, steps: Steps[Result], loop: asyncio.AbstractEventLoop | None = None) -> Result:
        """`loop` is what `bind` has just returned."""
        loop, began = loop or self.bind(), monotonic()
        try:
            while True:
                wait = next(steps)
                condition, deadline = wait.condition, wait.deadline(began)
                while True:
                    self._waiters[waiter := loop.create_future()] = condition, deadline
                    if not self._woken:
                        self.wake()
                    await waiter
                    if condition() or monotonic() >= deadline:
                        break
                if wait.timeout is None:
                    began = monotonic()
        except StopIteration as done:
            result: Result = done.value
            return result
        finally:
            steps.close()

    def bind(self) -> asyncio.AbstractEventLoop:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._loop and not self._loop.is_closed() and not self._session.gone:
                raise HanMQError("This client belongs to another event loop, which is still open. Make one for each.")
            if self._outlived:
                self._session.reopen()
            elif self._loop:
                self._session.dial_again()
            self._loop, self._thread, self._outlived = loop, get_ident(), False
            self._reset()
            self._sentry = None if self._session.gone else loop.create_task(self._close_with_the_loop())
        return loop

    def wake(self, alone: bool = False) -> None:
        if (loop := self._loop) is None or loop.is_closed():
            try:
                loop = self.bind()
            except RuntimeError:  # with no loop running, the next call sends it
                return
        if not self._woken:
            self._woken = True
            # A signal handler runs on the loop's thread, yet must end its sleep.
            on_loop = get_ident() == self._thread and not self._session.closing
            (loop.call_soon if on_loop else loop.call_soon_threadsafe)(self._wake_up)

    def _reset(self) -> None:
        self._socket: _Socket | None = None
        self._waiters: dict[asyncio.Future[None], tuple[Callable[[], object], float]] = {}
        self._dialling: asyncio.Task[tuple[_Socket, Link]] | None = None
        self._over = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = inf
        self._woken = False

    def _wake_up(self) -> None:
        self._woken = False
        self._turn()

    def _turn(self, data: bytes = b"") -> None:
        assert self._loop
        session, socket, now = self._session, self._socket, monotonic()
        try:
            if data:
                session.receive(data, now)
            data = session.advance(now, socket.transport.get_write_buffer_size() if socket else 0)
            if data and socket and not socket.transport.is_closing():
                socket.transport.write(data)
        except Exception as error:
            session.crashed(error)
        if socket and not session.needs_socket:
            self._socket = None
            socket.transport.abort()
        if not self._socket:
            self._go_on_without_socket(self._loop, now)
        # One timer serves every caller. It is moved only forwards, as going off early does no harm.
        if (due := min(self._release_waiters(now), session.deadline)) < self._timer_due or session.closed:
            self._set_timer(self._loop, due, now)

    def _go_on_without_socket(self, loop: asyncio.AbstractEventLoop, now: float) -> None:
        if self._session.closed:
            self._over.set()
            if self._dialling:
                self._dialling.cancel()
        elif uri := self._session.dial(now):
            self._dialling = loop.create_task(self._dial(loop, uri))
            self._dialling.add_done_callback(self._dialled)

    def _release_waiters(self, now: float) -> float:
        """Returns the next deadline of those that stay."""
        soonest = inf
        for waiter, (condition, deadline) in list(self._waiters.items()):
            if waiter.cancelled():
                del self._waiters[waiter]
            elif condition() or now >= deadline:
                del self._waiters[waiter]
                waiter.set_result(None)
            elif deadline < soonest:
                soonest = deadline
        return soonest

    def _set_timer(self, loop: asyncio.AbstractEventLoop, due: float, now: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_due = due
        self._timer = None if due == inf else loop.call_later(max(0, due - now) + 0.001, self._time_up)

    def _time_up(self) -> None:
        self._timer_due = inf
        self._turn()

    async def _dial(self, loop: asyncio.AbstractEventLoop, uri: WebSocketURI) -> tuple[_Socket, Link]:
        link = self._session.settings.link_to(uri, self._session.producer)
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            _, socket = await loop.create_connection(lambda: _Socket(self._turn, self._closed), uri.host, uri.port)
        return socket, link

    def _dialled(self, task: asyncio.Task[tuple[_Socket, Link]]) -> None:
        self._dialling = None
        if task.cancelled():
            self._session.dial_again()
        elif isinstance(error := task.exception(), Exception):
            self._session.lost(error, monotonic())
        else:
            self._socket, link = task.result()
            self._session.connected(link)
            if self._socket.transport.is_closing():
                self._session.lost(None, monotonic())
        self._turn()

    def _closed(self, socket: _Socket, error: Exception | None) -> None:
        if socket is self._socket:
            self._socket = None
            self._session.lost(error, monotonic())
            self._turn()

    async def _close_with_the_loop(self) -> None:
        try:
            await self._over.wait()
        except asyncio.CancelledError:
            # The event loop is ending, and nobody has closed the client.
            self._outlived = not self._session.closing
            await self.run(self._session.wait_closed(self._session.timeout))
            self._turn()
            raise


class _Socket(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, received: Callable[[bytes], None], closed: Callable[[_Socket, Exception | None], None]) -> None:
        self._received, self._closed = received, closed
        self._buffer = ReadBuffer()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer.space

    def buffer_updated(self, nbytes: int) -> None:
        self._received(self._buffer.filled(nbytes))

    def eof_received(self) -> None:
        self.transport.abort()  # closing would wait to write what nobody will read

    def connection_lost(self, exc: Exception | None) -> None:
        self._closed(self, exc)
