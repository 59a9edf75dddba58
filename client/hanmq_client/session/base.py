"""What every client does: stay connected, match answers to requests, and close in good order.

A driver opens a socket when `dial` says so, feeds `receive`, and writes what `advance` returns. It calls
`advance` after any input or `wake`, and at `deadline`. It hangs up once `needs_socket` is false.
One caller at a time may be inside a session, except in the methods that say otherwise.
"""

import itertools
import logging
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any, Protocol, Self

from websockets.uri import WebSocketURI

from hanmq.protocol import messages as m
from hanmq.protocol.content import decode_json
from hanmq.protocol.errors import HanMQError, Unconfirmed, describe
from hanmq_client.session.dialling import Dialling
from hanmq_client.session.durations import Duration, patience, plain_number
from hanmq_client.session.link import HANDSHAKE_TIMEOUT, Link, Received
from hanmq_client.session.message import Message
from hanmq_client.session.reading import Patterns, listed, messages_in
from hanmq_client.session.requests import Requests
from hanmq_client.session.settings import Settings
from hanmq_client.session.steps import Steps, Wait

logger = logging.getLogger("hanmq_client")


class Wake(Protocol):
    def __call__(self, alone: bool = False) -> None:
        """From any thread: have `advance` called soon. `alone` says that nothing more would join what waits."""


class Session:
    producer = ""
    """The id under which the broker knows its numbered messages."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.timeout = settings, settings.timeout
        self.wake: Wake = lambda alone=False: None
        self.closing = self.closed = False
        self._dialling = Dialling(settings.uris)
        self._socket: Link | None = None
        self._link: Link | None = None
        """The same as `_socket`, but only while messages can pass."""
        self._refs = itertools.count(1)
        self._requests = Requests(self._refs)
        self._fatal: HanMQError | None = None
        self._close_by = inf
        self._pump_at = inf
        """When `_pump` has something to do of its own accord."""
        self._close_awaited = False

    # For drivers.

    @property
    def needs_socket(self) -> bool:
        return self._socket is not None

    @property
    def gone(self) -> bool:
        return self.closed and self._socket is None

    @property
    def deadline(self) -> float:
        if self._socket:
            return min(self._socket.deadline, self._close_by, self._pump_at)
        return min(inf if self.closed or self._fatal else self._dialling.due, self._close_by, self._pump_at)

    def dial(self, now: float) -> WebSocketURI | None:
        """Where to connect, if it is time to. Report the outcome to `connected` or `lost`."""
        return None if now < self._dialling.due or self.closed or self._fatal else self._dialling.begin(now)

    def connected(self, link: Link) -> None:
        if not self.closed:
            self._socket, link.deadline = link, self._dialling.began + HANDSHAKE_TIMEOUT

    def receive(self, data: bytes, now: float) -> None:
        if (link := self._socket) is None:
            return
        try:
            replies = link.receive(data, now)
        except (OSError, HanMQError) as error:
            self.lost(error, now)
            return
        if link.open and self._link is None:
            self._link = link
            self._dialling.succeeded()
            self._connected(link)
        for reply in replies:
            if not (self._requests.open and self._requests.take(reply)):
                self._received(reply, now)
        if not link.open:
            self._link_ended()

    def advance(self, now: float, backlog: int) -> bytes:
        """Do all that is due, and return what to write. `backlog` is how much the socket has yet to take."""
        if self._socket and now >= self._socket.deadline:
            try:
                self._socket.check(now, backlog)
            except OSError as error:
                self.lost(error, now)
        self._pump(now)
        if self._requests.open and self._link:
            self._requests.send(self._link)
        if self.closing:
            self._go_on_closing(now)
        return self._socket.data_to_send() if self._socket else b""

    def lost(self, error: Exception | None, now: float) -> None:
        """The socket could not be opened, has failed, or (with None) has come to its end."""
        link, self._socket = self._socket, None
        self._link_ended()
        problem = link.explain(error) if link else error or ConnectionError("the connection was lost")
        if link and isinstance(problem, HanMQError):
            self._give_up(problem)
        elif not self.closed:
            self._dialling.failed(problem, now)

    def dial_again(self) -> None:
        """The socket, or the attempt at one, is gone through no fault of the broker's."""
        self._socket, self._dialling.due = None, -inf
        self._link_ended()

    def start_over(self, now: float) -> None:
        """Some input or output may have been missed. Send what waits, and move to a new connection."""
        if self._link:
            self._pump(now)
        if self._socket:
            self._socket.close(now)
        self._link_ended()

    def crashed(self, error: Exception) -> None:
        """Something raised where no caller could see it, so every caller is told from now on."""
        self._socket = None
        self._link_ended()
        fatal = HanMQError(f"The client has stopped after an error: {describe(error)}")
        fatal.__cause__ = error
        self._give_up(fatal)

    def successor(self) -> Self:
        """A session that goes on in a forked child, with nothing of the parent's messages."""
        successor = self._fresh()
        if self.closed:
            successor.close_now()
        return successor

    def reopen(self) -> None:
        """Undo a close that the program did not ask for."""
        if not self._close_awaited:
            self.closing = self.closed = False
            self._dialling = Dialling(self.settings.uris)

    def close_soon(self) -> None:
        """From any thread: close with nobody waiting for it. What fails is logged."""
        self.closing = True
        self.wake()

    def close_now(self) -> None:
        """Close, or finish closing, with no goodbye."""
        self.closing, self._socket, self._close_by = True, None, inf
        self._link_ended()
        self._stop_work()

    def stop_waiting_for_handlers(self) -> None:
        """From any thread."""

    def wait_closed(self, patience_with_handlers: float | None = None) -> Steps[None]:
        self.closing = True
        try:
            if self._handlers_at_work():
                yield Wait(lambda: not self._handlers_at_work(), patience_with_handlers, for_broker=False)
        finally:
            self.stop_waiting_for_handlers()
            self.wake()
        if not self.gone:
            yield Wait(lambda: self.gone, (patience_with_handlers or 0) + self.timeout)
        self.close_now()
        self.wake()

    # Calls.

    def connect(self, timeout: Duration | None = None) -> Steps[None]:
        """Wait for a connection. Other calls do so by themselves."""
        if not (yield from self._until(lambda: self._link, self.timeout if timeout is None else patience(timeout))):
            raise HanMQError(self._dialling.unreachable()) from self._dialling.problem

    def enter(self) -> Steps[None]:
        try:
            yield from self.connect()
        except BaseException:
            self.close_now()
            self.wake()
            raise

    def exit(self, error: BaseException | None) -> Steps[None]:
        return self.close()

    def close(self) -> Steps[None]:
        """Finish what is under way, and disconnect. Raises if something sent was not confirmed."""
        self._close_awaited = True
        try:
            yield from self.wait_closed()
        except BaseException:
            self._close_awaited = False
            raise

    def history(
        self, queue: str, keys: Patterns = None, *, before: int | None = None, limit: int | None = None
    ) -> Steps[list[Message]]:
        """A stream's newest messages that match, before an id. They come oldest first."""
        numbers = {"before": before, "limit": limit}
        content = {"queue": queue, "keys": listed(keys)} | {name: plain_number(one) for name, one in numbers.items()}
        envelope = {"type": m.COMMAND, "extend": "history", "content": content}
        return self._request(envelope, decode=partial(messages_in, decode=self.settings.decode))

    # For subclasses to fill in.

    def _fresh(self) -> Self:
        return type(self)(self.settings)

    def _connected(self, link: Link) -> None:
        """Restore on a new connection what the last one had."""

    def _disconnected(self) -> None:
        """Forget what belonged to the connection."""

    def _received(self, reply: Received, now: float) -> None:
        """Take anything that is not the answer to a request."""
        if isinstance(reply, m.Failure):
            logger.warning("The broker reported %r", str(reply.error))

    def _pump(self, now: float) -> None:
        """Send what callers have left to be sent."""

    def _handlers_at_work(self) -> bool:
        return False

    def _all_answered(self) -> bool:
        return True

    def _ended(self) -> None:
        """No message will pass any more, as the client is closed or has been turned away."""

    # For subclasses to use.

    def _check_usable(self) -> None:
        if self._fatal:
            raise self._fatal
        if self.closed:
            raise HanMQError("The client is closed.")

    def _until(self, condition: Callable[[], object], timeout: float | None) -> Steps[bool]:
        """False if time ran out."""
        if not condition():
            self._check_usable()
            yield Wait(lambda: condition() or self.closed or self._fatal, timeout)
            if not condition():
                self._check_usable()
                return False
        return True

    def _no_answer(self, what: str, timeout: float | None = None) -> str:
        return f"{what} within {timeout or self.timeout:g} s." + (
            "" if self._link else f" {self._dialling.unreachable()}"
        )

    def _request(
        self, envelope: dict[str, Any], *, repeatable: bool = True, decode: Callable[[bytes], Any] = decode_json
    ) -> Steps[Any]:
        self._check_usable()
        request = self._requests.add(envelope, repeatable=repeatable)
        try:
            if not (yield from self._until(lambda: request.done, self.timeout)):
                raise (Unconfirmed if request.sent else HanMQError)(self._no_answer("No answer came"))
        finally:
            self._requests.withdraw(request)
        if request.answer is None:
            raise Unconfirmed("The connection was lost before the answer came.")
        if isinstance(request.answer, m.Failure):
            raise request.answer.error
        return decode(request.answer.content)

    # The rest.

    def _link_ended(self) -> None:
        if self._link:
            self._link = None
            self._requests.link_ended()
            self._disconnected()

    def _give_up(self, error: HanMQError) -> None:
        self._fatal = error
        self._ended()

    def _go_on_closing(self, now: float) -> None:
        if now >= self._close_by:
            self.close_now()
        elif not self.closed and not self._handlers_at_work():
            self._close_by = min(self._close_by, now + self.timeout)
            if self._all_answered():
                self._pump(now)  # a handler may have acked and ended since the last
                if self._socket and self._socket.was_open:
                    self._socket.close(now)
                    self._link_ended()
                    self._stop_work()
                else:
                    self.close_now()

    def _stop_work(self) -> None:
        if not self.closed:
            self.closed = True
            self._ended()
