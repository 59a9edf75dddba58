"""Runs a session for any number of threads.

One thread at a time *leads*: it alone reads and writes the socket, and it wakes the others when what they wait
for has come. A caller that must wait leads if nobody does, so a lone caller never waits for another thread. The
background thread connects, and leads while the callers are away.

The lock guards the session, and is never held while the socket is used.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Final, cast

from websockets.uri import WebSocketURI

from hanmq.protocol.errors import HanMQError
from hanmq_client.blocking import process
from hanmq_client.blocking.line import Bell, Line
from hanmq_client.session.base import Session
from hanmq_client.session.link import HANDSHAKE_TIMEOUT
from hanmq_client.session.steps import Steps, Wait

_AWAY_AFTER = 0.05
"""How long the socket is left to callers, after one last used it."""


class Driver[Kind: Session]:
    def __init__(self, session: Kind) -> None:
        self.session: Final = session
        session.wake = self.wake
        self.pid = os.getpid()
        self._lock, self._started = threading.RLock(), threading.Lock()
        self._line = Line()
        self._bell = Bell()
        self._thread = threading.Thread(target=self._work, name="hanmq-client", daemon=True)
        self._inside: dict[int, Wait | None] = {}
        """The threads that are in a call, and what each waited for last."""
        self._stepping: int | None = None
        self._leader: object = None
        self._followers: dict[Wait, Bell] = {}
        self._stale = False
        """The session has something to do, and has not been advanced since."""
        self._dozing = False
        self._away_at = 0.0

    @property
    def reentered(self) -> bool:
        """Whether this thread is inside a call already, as in a signal handler that interrupts one."""
        return threading.get_ident() in self._inside

    def run[Result](self, steps: Steps[Result]) -> Result:
        if (me := threading.get_ident()) in self._inside:
            raise HanMQError(
                "This thread is waiting for this client already. In a signal or log handler, send with wait=False. "
                "Under gevent or eventlet, patch threads too."
            )
        self._check_process()
        try:
            self._inside[me] = None
            return self._follow(steps, me)
        except BaseException:
            if self.pid == os.getpid():
                with suppress(RuntimeError):
                    self._lock.release()  # Ctrl-C at the start of a `with` can leave it held
                with self._lock:
                    self._withdraw(self._inside.get(me))
                    steps.close()
            raise
        finally:
            self._inside.pop(me, None)
            if self._stale:
                self._rouse()

    def wake(self, alone: bool = False) -> None:
        self._stale = True
        if alone and self._leader is None and self._line.open and not self.reentered and self.pid == os.getpid():
            self.run(wait for wait in [Wait(lambda: True, 0)])  # cheaper than waking a thread to write it
        elif self._stepping != threading.get_ident():
            self._rouse()

    def finish(self) -> None:
        """Once the session is closed: let its thread end."""
        if self._started.acquire(blocking=False):
            self._line.close()
        elif self._thread.is_alive():
            self._bell.ring()
            self._thread.join(0.1)  # it may be held up in a name lookup, which nothing can end

    def abandon(self) -> None:
        """From a finalizer: the program has dropped its client."""
        if self._started.acquire(blocking=False):
            self._line.close()
        else:
            self.session.close_soon()

    def crash(self, error: Exception) -> None:
        if self.pid == os.getpid():
            with self._lock:
                self.session.crashed(error)
            self.wake()

    def disown(self) -> None:
        """In a forked child. No lock may be taken, as its holder is gone."""
        self.session.closing = True
        self._line.disown()

    def _rouse(self) -> None:
        """Have some thread advance the session."""
        if self.pid != os.getpid():
            return
        if self._leader is not None:
            self._line.interrupt()
        elif not self.session.closed and not self._started.locked() and self._started.acquire(blocking=False):
            process.adopt(self)
            self._thread.start()
        else:
            self._bell.ring()

    # Waiting.

    def _follow[Result](self, steps: Steps[Result], me: int) -> Result:
        began = monotonic()
        while True:
            with self._lock:
                try:
                    self._stepping = me
                    self._inside[me] = wait = next(steps)
                except StopIteration as done:
                    return cast(Result, done.value)
                finally:
                    self._stepping = None
            self._wait(wait, wait.deadline(began))
            if wait.timeout is None:
                began = monotonic()

    def _wait(self, wait: Wait, deadline: float) -> None:
        bell, first = None, True
        while True:
            with self._lock:
                if self._leader is None and not self._line.open:
                    self._advance()
                elif self._leader is None and wait.for_broker:
                    self._leader = wait
                if self._leader is wait:
                    self._followers.pop(wait, None)
                elif wait.condition() or not (first or monotonic() < deadline):
                    self._stale |= first
                    self._withdraw(wait)
                    return
                else:
                    self._followers[wait] = bell = bell or Bell()
                    self._away_at = monotonic() + _AWAY_AFTER
            if self._leader is wait:
                over = self._lead(wait.condition, deadline)
                with self._lock:
                    self._step_down()
                if over:
                    return
            elif bell:
                if first or self._leader is self._thread:
                    self._stale = True
                    self._rouse()
                bell.wait(deadline - monotonic())
                self._check_process()
            first = False

    def _withdraw(self, wait: Wait | None) -> None:
        if wait:
            self._followers.pop(wait, None)
        # With no leader, this may be the follower that was called on to lead.
        if self._leader is wait or self._leader is None:
            self._step_down()

    def _lead(self, condition: Callable[[], object], deadline: float) -> bool:
        """False if the connection ended first."""
        done = self._exchange(False, condition)
        while not done and self._line.open:
            readable = self._line.wait(min(deadline, self.session.deadline) - monotonic())
            self._check_process()
            done = self._exchange(readable, condition)
            self._away_at = (now := monotonic()) + _AWAY_AFTER
            if now >= deadline:
                return True
        return done

    def _step_down(self) -> None:
        self._leader = None
        for wait, bell in self._followers.items():
            if wait.for_broker and self._line.open:
                bell.ring()
                return
        if self._stale or self._dozing or self._line.backlog or not self._line.open:
            self._bell.ring()

    def _check_process(self) -> None:
        # Unlike a thread, a greenlet lives on in a forked child.
        if self.pid != os.getpid():
            raise HanMQError("The process forked during this call, which goes on in the parent.")

    # The leader's work.

    def _exchange(self, readable: bool, condition: Callable[[], object]) -> bool:
        line, session = self._line, self.session
        try:
            try:
                data = line.read() if readable else b""
            except (OSError, EOFError) as error:
                with self._lock:
                    data = b""
                    if session.needs_socket:
                        session.lost(error if isinstance(error, OSError) else None, monotonic())
            with self._lock:
                if data:
                    session.receive(data, monotonic())
                data = self._advance()
                done, needed = bool(condition()), session.needs_socket
            if not needed:
                line.hang_up()
            elif data or line.backlog:
                line.write(data)
        except BaseException:
            # Such as Ctrl-C in a caller's thread.
            with self._lock:
                self._stale = True
                session.start_over(monotonic())
            raise
        return done

    def _advance(self) -> bytes:
        self._stale = False
        data = self.session.advance(monotonic(), self._line.backlog)
        if self._followers:
            for wait in [wait for wait in self._followers if wait.condition()]:
                self._followers[wait].ring()
                del self._followers[wait]
        return data

    # The background thread.

    def _work(self) -> None:
        self._inside[threading.get_ident()] = None
        while self.pid == os.getpid():
            try:
                if not self._attend():
                    del self._inside[threading.get_ident()]
                    self._line.close()
                    process.release(self)
                    return
            except Exception as error:
                self.crash(error)
        while True:
            Bell().wait(inf)  # in a child, `threading` has forgotten this greenlet and would fail at its end

    def _attend(self) -> bool:
        """Do the next thing that no caller does. False once the session is over."""
        session, line, uri = self.session, self._line, None
        with self._lock:
            now, self._dozing = monotonic(), False
            if self._leader is None and not line.open:
                self._advance()
                if session.gone:
                    return False
                uri, due = session.dial(now), session.deadline
            elif self._leader is not None or self._wanted():
                self._dozing = now >= self._away_at
                due = inf if self._dozing else self._away_at
            elif self._stale or line.backlog or now >= self._away_at:
                self._leader, due = self._thread, now
            else:
                due = self._away_at
        if uri:
            self._dial(uri)
        elif self._leader is self._thread:
            self._lead_while_away()
        else:
            self._bell.wait(due - now)
        return True

    def _wanted(self) -> bool:
        return any(wait.for_broker for wait in list(self._followers))

    def _lead_while_away(self) -> None:
        try:
            self._exchange(True, bool)
            while self._line.open and not self._wanted() and (self._line.backlog or monotonic() >= self._away_at):
                readable = self._line.wait(self.session.deadline - monotonic())
                self._check_process()
                self._exchange(readable, bool)
        finally:
            if self.pid == os.getpid():
                with self._lock:
                    self._step_down()

    def _dial(self, uri: WebSocketURI) -> None:
        try:
            link = self.session.settings.link_to(uri, self.session.producer)
            connected = socket.create_connection((uri.host, uri.port), HANDSHAKE_TIMEOUT)
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except Exception as error:
            with self._lock:
                self.session.lost(error, monotonic())
            return
        self._check_process()
        with self._lock:
            self._line.attach(connected)
            self.session.connected(link)
            self._stale = True
            self._step_down()
