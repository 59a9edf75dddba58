"""`Consumer`. Messages and acks pass between threads through lock-free lists, not through the loop."""

import inspect
import threading
import time
from collections.abc import Iterator
from functools import partial
from queue import SimpleQueue
from types import TracebackType
from typing import Unpack

from hanmq_client.background import BlockingClient, blocking
from hanmq_client.client import Options, Urls
from hanmq_client.consumer import AsyncConsumer, Handler, handler_failed
from hanmq_client.message import Message
from hanmq_client.signals import on_stop_signal


class Consumer(BlockingClient[AsyncConsumer]):
    def __init__(
        self, url: Urls = None, name: str | None = None, *, prefetch: int | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(partial(AsyncConsumer, url, name, prefetch=prefetch, **options))

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._core._nack_in_hand(error)
        self.close()

    def __iter__(self) -> Iterator[Message]:
        """Every message, until the consumer is closed."""
        while (message := self._next(None)) is not None:
            yield message

    @property
    def buffered(self) -> int:
        """How many messages can be received without waiting."""
        return self._core.buffered

    register = blocking(AsyncConsumer.register)
    unregister = blocking(AsyncConsumer.unregister)

    def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None if `timeout` runs out or the consumer closes meanwhile."""
        if self._core.closed:
            self._core._check_usable()
        return self._next(timeout)

    def on_message(self, handler: Handler, concurrency: int = 1) -> Handler:
        """Call a handler, in threads: ack when it returns, and nack with the error if it raises."""
        if inspect.iscoroutinefunction(handler):
            raise TypeError("`Consumer` cannot await a coroutine function. Use `AsyncConsumer`.")
        self._started()
        self._core._begin_handling(concurrency)
        for _ in range(concurrency):
            self._handlers.append(
                threading.Thread(target=self._handle, args=[handler], name="hanmq-handler", daemon=True)
            )
            self._handlers[-1].start()
        return handler

    def run(self) -> None:
        """Block while handlers run, until `close`, SIGTERM or SIGINT. Raises if a subscription ends."""
        self._started()
        self._core._check_handler()
        try:
            with on_stop_signal(partial(self._run_ends.put, True)):
                while not self._core._ended() and not self._run_ends.get():
                    pass
            self._core._raise_error()
        finally:
            self.close()

    def close(self) -> None:
        """Pause deliveries, wait for running handlers, send the acks, and return the rest."""
        if self._background is None:
            return
        self._core._stop_deliveries()
        if threading.current_thread() in self._handlers:
            # It cannot wait for itself, so the closing goes on after the handler has returned.
            threading.Thread(target=self.close, name="hanmq-closing").start()
            return
        for handler in self._handlers:
            handler.join()
        super().close()

    def _before_exit(self) -> None:
        if self._background:
            self._core._stop_deliveries()
            for handler in self._handlers:
                handler.join(self._core.timeout)

    def _reset(self) -> None:
        registered = self._core._registered if hasattr(self, "_core") else {}
        super()._reset()
        core = self._core
        core._registered = dict(registered)
        for name, fields in registered.items():
            if fields["ack"]:
                core._incoming.expect_acks(name)
        self._handlers: list[threading.Thread] = []
        self._arrival = threading.Condition(threading.Lock())
        # Unlike a condition, this may be used from a signal handler, which puts True.
        self._run_ends: SimpleQueue[bool] = SimpleQueue()
        # The core must not hold this object, or a consumer that is dropped would never be closed.
        core._on_change = partial(_tell_waiters, core, self._arrival, self._run_ends)

    def _next(self, timeout: float | None) -> Message | None:
        core = self._core
        deadline = None
        while not core._stopping:
            try:
                core._in_hand = message = core._buffer.popleft()
            except IndexError:
                if timeout is not None:
                    deadline = deadline or time.monotonic() + timeout
                if not self._wait(deadline and deadline - time.monotonic()):
                    break
            else:
                return message
        return None

    def _wait(self, timeout: float | None) -> bool:
        self._started()
        with self._core._starving(), self._arrival:
            return self._arrival.wait_for(self._core._can_go_on, timeout)

    def _handle(self, handler: Handler) -> None:
        while (message := self._next(None)) is not None:
            try:
                result = handler(message)
                if result is not None and inspect.iscoroutine(result):
                    result.close()
                    raise TypeError("The handler returned a coroutine, which `Consumer` cannot await.")
            except BaseException as error:
                handler_failed(message, error)
            else:
                message.ack()


def _tell_waiters(core: AsyncConsumer, arrival: threading.Condition, run_ends: SimpleQueue[bool]) -> None:
    ended = core._ended()
    if core._waiting:
        with arrival:
            arrival.notify(len(core._waiting) if ended else len(core._buffer))
    if ended and run_ends.empty():
        run_ends.put(False)
