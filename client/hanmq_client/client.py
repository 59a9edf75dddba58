"""What every client does: stay connected, match answers to requests, and close in good order."""

import asyncio
import itertools
import logging
import os
import random
import ssl
import threading
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, Self, TypedDict

from hanmq.protocol import messages as m
from hanmq.protocol.content import encode_json
from hanmq.protocol.errors import HanMQError, Refused, Unconfirmed
from hanmq.protocol.limits import too_large
from hanmq_client.link import Link, Received, parse_url

DEFAULT_URL = "ws://localhost:9993/"
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 1.0

logger = logging.getLogger("hanmq_client")
connection_logger = logger.getChild("connection")

Urls = str | Sequence[str] | None


class Options(TypedDict, total=False):
    token: str | Callable[[], str] | None
    timeout: float
    ssl: ssl.SSLContext | None


class _Request:
    def __init__(self, frame: bytes, *, repeatable: bool) -> None:
        self.frame, self.repeatable = frame, repeatable
        self.sent = False
        self.answer: m.Ok | m.Failure | None = None


class AsyncClient:
    def __init__(
        self,
        url: Urls = None,
        name: str | None = None,
        *,
        token: str | Callable[[], str] | None = None,
        timeout: float = 30,
        ssl: ssl.SSLContext | None = None,
    ) -> None:
        urls = url or os.environ.get("HANMQ_URL") or DEFAULT_URL
        self._uris = [parse_url(one) for one in (urls.split(",") if isinstance(urls, str) else urls)]
        self.name, self.timeout = name or f"python-{os.getpid()}", timeout
        self._token = os.environ.get("HANMQ_TOKEN", "") if token is None else token
        self._ssl = ssl
        self._link: Link | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread_id = 0
        self._task: asyncio.Task[None] | None = None
        self._refs = itertools.count(1)
        self._requests: dict[int, _Request] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._problem = "it has not answered yet"
        self._outage_reported = False
        self._fatal: HanMQError | None = None
        self._closing: asyncio.Task[None] | None = None
        self.closed = False

    async def __aenter__(self) -> Self:
        try:
            await self.connect()
        except BaseException:
            await self._disconnect()
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        await self.close()

    async def connect(self, timeout: float | None = None) -> None:
        """Wait for a connection. Other calls do so by themselves."""
        if not await self._until(lambda: self._link is not None, self.timeout if timeout is None else timeout):
            raise HanMQError(self._unreachable())

    async def close(self) -> None:
        """Finish what is under way, and disconnect. Raises if something sent was not confirmed."""
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
            await self._closing
        else:
            await asyncio.wait([self._closing])

    # For subclasses. All of it runs on the client's event loop.

    def _connected(self, link: Link) -> None:
        """Restore on a new connection what the last one had."""

    def _disconnected(self) -> None:
        """Forget what belonged to the connection."""

    def _received(self, reply: Received) -> None:
        """Take anything that is not the answer to a `_request`."""
        if isinstance(reply, m.Failure):
            logger.warning("The broker reported %r", str(reply.error))

    def _pump(self) -> None:
        """Send what callers have left to be sent."""

    async def _finish(self) -> None:
        """The last work before disconnecting."""

    def _wake(self) -> None:
        """Have `_pump` called soon. Safe from any thread."""
        if self._loop is None:
            self._start()
        assert self._loop
        on_loop = threading.get_ident() == self._thread_id
        try:
            (self._loop.call_soon if on_loop else self._loop.call_soon_threadsafe)(self._pump_and_flush)
        except RuntimeError:
            if not self._loop.is_closed():
                raise

    async def _until(self, condition: Callable[[], object], timeout: float | None) -> bool:
        """Wait for a condition that is looked at after each `_notify`. False if time ran out."""
        loop = self._loop or self._start()
        deadline = None if timeout is None else loop.time() + timeout
        while not condition():
            self._check_usable()
            if deadline is not None and loop.time() >= deadline:
                return False
            self._waiters.append(waiter := loop.create_future())
            await self._wait(waiter, deadline and deadline - loop.time() + 0.001)
        return True

    async def _wait(self, waiter: asyncio.Future[Any], timeout: float | None) -> None:
        timer = None if timeout is None else waiter.get_loop().call_later(timeout, _release, waiter)
        try:
            await waiter
        finally:
            if timer:
                timer.cancel()
            if self._waiters and waiter in self._waiters:
                self._waiters.remove(waiter)

    def _notify(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            _release(waiter)

    def _check_usable(self) -> None:
        if self._fatal:
            raise self._fatal
        if self.closed:
            raise HanMQError("The client is closed.")

    def _unreachable(self) -> str:
        where = ", ".join(f"{uri.host}:{uri.port}" for uri in self._uris)
        return f"Cannot reach a broker at {where}: {self._problem}."

    def _no_answer(self, what: str) -> str:
        return f"{what} within {self.timeout:g} s." + ("" if self._link else f" {self._unreachable()}")

    async def _request(self, envelope: dict[str, Any], *, repeatable: bool = True) -> Any:
        """Send a request and return its result. Only a repeatable one is sent again on a new connection."""
        self._check_usable()
        ref = next(self._refs)
        request = _Request(encode_json({**envelope, "ref": ref}), repeatable=repeatable)
        self._requests[ref] = request
        try:
            self._pump_and_flush()
            if not await self._until(lambda: request.answer or ref not in self._requests, self.timeout):
                raise (Unconfirmed if request.sent else HanMQError)(self._no_answer("No answer came"))
        finally:
            self._requests.pop(ref, None)
        if request.answer is None:
            raise Unconfirmed("The connection was lost before the answer came.")
        if isinstance(request.answer, m.Failure):
            raise request.answer.error
        return request.answer.content

    # The connection.

    def _start(self) -> asyncio.AbstractEventLoop:
        self._loop, self._thread_id = asyncio.get_running_loop(), threading.get_ident()
        if not self.closed:
            self._task = self._loop.create_task(self._run())
        return self._loop

    async def _run(self) -> None:
        try:
            await self._stay_connected()
        except asyncio.CancelledError:
            if not self.closed and self._closing is None:
                # The event loop is ending and nobody closed the client, so do that now.
                self._task = asyncio.create_task(self._stay_connected())
                await self.close_and_log()
            raise

    async def close_and_log(self) -> None:
        try:
            await self.close()
        except HanMQError as error:
            logger.error("%s", error)

    async def _stay_connected(self) -> None:
        backoff = _FIRST_BACKOFF
        for attempt in itertools.count(1):
            if self._link or await self._open(attempt - 1):
                assert self._link
                await self._link.over.wait()
                self._link, self._problem, backoff = None, "the connection was lost", _FIRST_BACKOFF
                self._report_outage()
                self._requests = {r: q for r, q in self._requests.items() if q.repeatable or not q.sent}
                for request in self._requests.values():
                    request.sent = False
                self._disconnected()
                self._notify()
            if self._fatal:
                return
            if attempt % len(self._uris) == 0:
                await asyncio.sleep(backoff * random.uniform(0.5, 1))
                backoff = min(1.5 * backoff, _LONGEST_BACKOFF)

    async def _open(self, attempt: int) -> bool:
        try:
            token = self._token() if callable(self._token) else self._token
            link = Link(self._uris[attempt % len(self._uris)], self.name, token.strip(), self._dispatch)
            await link.connect(self._ssl)
        except (Refused, ssl.SSLCertVerificationError) as error:
            self._fatal = error if isinstance(error, Refused) else HanMQError(f"The broker is not trusted: {error}")
            self._failed(self._fatal)
            self._notify()
            return False
        except Exception as error:
            refused = isinstance(error, ConnectionRefusedError)
            self._problem = "nothing is listening there" if refused else str(error) or "timed out"
            if attempt == len(self._uris) - 1:
                self._report_outage()
            return False
        if self._outage_reported:
            self._outage_reported = False
            connection_logger.warning("Connected to the broker.")
        self._link = link
        self._connected(link)
        self._pump_and_flush()
        self._notify()
        return True

    def _report_outage(self) -> None:
        if not self._outage_reported:
            self._outage_reported = True
            connection_logger.warning("%s Trying again.", self._unreachable())

    def _failed(self, error: HanMQError) -> None:
        """No connection will ever be made again."""

    def _pump_and_flush(self) -> None:
        self._pump()
        if link := self._link:
            for ref, request in self._requests.items():
                if not request.sent:
                    request.sent = True
                    if (size := len(request.frame)) <= link.max_frame:
                        link.send_text(request.frame)
                    else:
                        request.answer = m.Failure(
                            too_large("The size of the request", size, "max_frame", link.max_frame), ref
                        )
                        self._notify()
            link.flush()

    def _dispatch(self, replies: list[Received]) -> None:
        for reply in replies:
            if isinstance(reply, m.Ok | m.Failure) and isinstance(reply.ref, int) and reply.ref in self._requests:
                self._requests.pop(reply.ref).answer = reply
            else:
                self._received(reply)
        self._notify()

    async def _close(self) -> None:
        try:
            if self._loop:
                await self._finish()
        finally:
            await self._disconnect()

    async def _disconnect(self) -> None:
        self.closed = True
        if self._task:
            self._task.cancel()
        link, self._link = self._link, None
        self._failed(Unconfirmed("The client was closed before the message was confirmed."))
        self._notify()
        if link:
            link.close()
            await link.gone.wait()


def _release(waiter: asyncio.Future[Any]) -> None:
    if not waiter.done():
        waiter.set_result(None)
