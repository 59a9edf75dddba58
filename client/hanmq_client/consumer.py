"""`AsyncConsumer`. The blocking `Consumer` runs one of these in the background."""

import asyncio
import inspect
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import Any, Self, Unpack

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.errors import HanMQError
from hanmq_client.client import AsyncClient, Options, Urls, logger
from hanmq_client.incoming import Incoming
from hanmq_client.link import Link, Received
from hanmq_client.message import Message
from hanmq_client.prefetch import IDLE_AFTER
from hanmq_client.signals import on_stop_signal

Handler = Callable[[Message], object]

_YIELD_PERIOD = 0.005


class AsyncConsumer(AsyncClient):
    def __init__(
        self, url: Urls = None, name: str | None = None, *, prefetch: int | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(url, name, **options)
        if prefetch is not None and not 0 <= prefetch <= 2**31:
            raise ValueError("`prefetch` is a count of messages; leave it out to have it sized for you.")
        self._incoming = Incoming(prefetch, self._wake)
        self._buffer = self._incoming.buffer
        self._registered: dict[str, dict[str, Any]] = {}
        self._errors: deque[HanMQError] = deque()
        self._on_change: Callable[[], None] = lambda: None
        self._prefetch_sent: int | None = None
        self._watchdog: asyncio.TimerHandle | None = None
        self._waiting: set[object] = set()
        """The callers that wait for a message."""
        self._registering = asyncio.Lock()
        self._stopping = False
        self._in_hand: Message | None = None
        self._handling = False
        self._handlers: list[asyncio.Task[None]] = []
        self._yield_at = 0.0

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._nack_in_hand(error)
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self, timeout: float | None = None) -> Message:
        # A caller whose work never awaits would otherwise hold up its own acks and the keepalive.
        if time.monotonic() > self._yield_at:
            await asyncio.sleep(0)
            self._yield_at = time.monotonic() + _YIELD_PERIOD
        if not (self._buffer or await self._wait_for_message(timeout)) or self._stopping:
            raise StopAsyncIteration
        self._in_hand = message = self._buffer.popleft()
        return message

    @property
    def buffered(self) -> int:
        """How many messages can be received without waiting."""
        return len(self._buffer)

    async def register(
        self,
        queues: str | Iterable[str],
        append: bool = True,
        *,
        ack: bool = True,
        bindings: object = None,
        create: bool = True,
        watch: bool = False,
    ) -> None:
        """Subscribe to queues, creating those that do not exist. `append=False` leaves all others."""
        if not isinstance(append, bool):
            raise TypeError("Give several queues as a list: the second argument is `append`.")
        names, fields = _names(queues), {"ack": ack, "bindings": bindings, "create": create, "watch": watch}
        async with self._registering:
            present = self._registered.items()
            await self._leave([name for name, old in present if (old["ack"] != ack if name in names else not append)])
            await self._join(names, fields)

    async def unregister(self, queues: str | Iterable[str]) -> None:
        """Leave queues. Their messages that are not yet acked go back."""
        async with self._registering:
            await self._leave(_names(queues))

    async def receive(self, timeout: float | None = None) -> Message | None:
        """The next message, or None if `timeout` runs out or the consumer closes meanwhile."""
        self._check_usable()
        try:
            return await self.__anext__(timeout)
        except StopAsyncIteration:
            return None

    def on_message(self, handler: Handler, concurrency: int = 1) -> Handler:
        """Call a handler for each message: ack when it returns, and nack with the error if it raises."""
        self._begin_handling(concurrency)
        self._handlers = [asyncio.create_task(self._handle(handler)) for _ in range(concurrency)]
        return handler

    async def run(self) -> None:
        """Wait while handlers run, until `close`, SIGTERM or SIGINT. Raises if a subscription ends."""
        self._check_handler()
        loop, signalled = self._loop or self._start(), []

        def stop() -> None:
            signalled.append(True)
            loop.call_soon_threadsafe(self._notify)

        try:
            with on_stop_signal(stop):
                await self._until(lambda: signalled or self._ended(), None)
            self._raise_error()
        finally:
            await self.close()

    async def close(self) -> None:
        """Pause deliveries, wait for running handlers, send the acks, and return the rest."""
        if asyncio.current_task() in self._handlers:
            # It cannot wait for itself, so the closing goes on after the handler has returned.
            self._stopping = True
            self._closing = self._closing or asyncio.create_task(self._close())
        else:
            await super().close()

    # Shared with the blocking consumer.

    def _begin_handling(self, concurrency: int) -> None:
        if self._handling:
            raise HanMQError("This consumer has a handler already.")
        if concurrency < 1:
            raise ValueError("`concurrency` must be at least 1.")
        self._handling = True
        self._incoming.prefetch.set_concurrency(concurrency)
        self._wake()

    def _check_handler(self) -> None:
        if not self._handling:
            logger.warning("`run` was called before `on_message`, so nothing handles messages yet.")

    def _ended(self) -> bool:
        return bool(self._stopping or self.closed or self._fatal or self._errors)

    def _can_go_on(self) -> bool:
        """Whether a caller that waits for a message has something to act on."""
        # Handlers carry on with the other queues, and leave an error for `run` to raise.
        return bool(self._buffer or self._stopping or self.closed or (not self._handling and self._ended()))

    def _raise_error(self) -> None:
        if self._errors:
            raise self._errors.popleft()
        if self._fatal:
            raise self._fatal

    @contextmanager
    def _starving(self) -> Iterator[None]:
        self._waiting.add(caller := object())
        if self._incoming.prefetch.held or not self._prefetch_sent:
            self._wake()
        try:
            yield
        finally:
            self._waiting.remove(caller)
        if not (self._buffer or self._stopping or self._handling):
            self._raise_error()

    def _nack_in_hand(self, error: BaseException | None) -> None:
        if isinstance(error, Exception) and self._in_hand and not self._handling:
            self._in_hand.nack(error=error)

    def _stop_deliveries(self) -> None:
        self._stopping = True
        self._wake()
        self._on_change()

    # On the event loop.

    async def _join(self, names: list[str], fields: dict[str, Any]) -> None:
        for name in names if fields["ack"] else ():
            self._incoming.expect_acks(name)
        try:
            await self._request({"type": m.SUBSCRIBE, "extend": names, **fields})
        except BaseException:
            # After a timeout or a cancellation the broker may still carry it out.
            new = [name for name in names if name not in self._registered]
            for name in new:
                self._drop(name)
            if self._link:
                self._link.send_json({"type": m.UNSUBSCRIBE, "extend": new})
                self._link.flush()
            raise
        self._registered |= dict.fromkeys(names, fields)

    async def _leave(self, names: list[str]) -> None:
        if names:
            for name in names:
                self._registered.pop(name, None)
            await self._request({"type": m.UNSUBSCRIBE, "extend": names})
            for name in names:
                self._drop(name)

    async def _wait_for_message(self, timeout: float | None) -> bool:
        with self._starving():
            if timeout == 0:
                await asyncio.sleep(0)
            return await self._until(self._can_go_on, timeout)

    async def _handle(self, handler: Handler) -> None:
        with suppress(HanMQError):  # `run` raises it
            async for message in self:
                try:
                    result = handler(message)
                    if result is not None and inspect.isawaitable(result):
                        await result
                except (Exception, asyncio.CancelledError) as error:
                    # Something that the handler awaited may have been cancelled, and not this task.
                    if (task := asyncio.current_task()) and task.cancelling():
                        raise
                    handler_failed(message, error)
                else:
                    message.ack()

    async def _finish(self) -> None:
        self._stop_deliveries()
        self._notify()
        if self._handlers:
            await asyncio.wait(self._handlers)
        self._pump_and_flush()

    def _notify(self) -> None:
        super()._notify()
        self._on_change()

    def _failed(self, error: HanMQError) -> None:
        self._stopping = self._stopping or self.closed
        if self._watchdog:
            self._watchdog.cancel()

    def _connected(self, link: Link) -> None:
        self._prefetch_sent = None
        self._pump_prefetch(link)
        self._subscribe_again(link, self._registered)

    def _subscribe_again(self, link: Link, registered: dict[str, dict[str, Any]]) -> None:
        for name, fields in registered.items():
            link.send_json({"type": m.SUBSCRIBE, "extend": [name], "ref": name, **fields})

    def _disconnected(self) -> None:
        self._incoming.forget(None)
        self._incoming.prefetch.held = 0

    def _received(self, reply: Received) -> None:
        if isinstance(reply, m.Delivery):
            self._incoming.deliver(reply, time.monotonic())
            if self._incoming.crowded and self._link:
                self._pump_prefetch(self._link)
        elif isinstance(reply, m.Failure):
            super()._received(reply)
            # A subscribe that is made again has its queue's name as its ref.
            if queue := reply.queue or (isinstance(reply.ref, str) and reply.ref):
                self._errors.append(reply.error)
                if reply.error.code != "slow_consumer":
                    self._registered.pop(queue, None)
                    self._drop(queue)

    def _drop(self, queue: str) -> None:
        if self._incoming.ledgers.pop(queue, None):
            self._incoming.forget(queue)

    def _pump(self) -> None:
        # Read before the acks are taken: a caller acks first, and only then waits.
        gathering = self._waiting and not self._handling and not self._buffer
        link = self._link
        for settlement in self._incoming.settlements(time.monotonic()):
            if link and isinstance(settlement, m.Ack):
                link.send_binary(binary.encode_ack(settlement))
            elif link and isinstance(settlement, dict):
                link.send_json(settlement)
        if gathering:
            self._incoming.prefetch.starved()
        if link:
            self._pump_prefetch(link)
            if self._watchdog is None and not self._stopping:
                self._watchdog = link.loop.call_later(IDLE_AFTER, self._watch, self._incoming.received)

    def _pump_prefetch(self, link: Link) -> None:
        prefetch = 0 if self._stopping or self._incoming.crowded else self._incoming.prefetch.size
        if prefetch != self._prefetch_sent:
            self._prefetch_sent = prefetch
            link.send_json({"type": m.SUBSCRIBE, "extend": [], "prefetch": prefetch})

    def _watch(self, received_before: int) -> None:
        """Looks, a while after the last activity, whether the consumer has gone idle or is stuck."""
        self._watchdog, link, prefetch = None, self._link, self._incoming.prefetch
        if link is None:
            return
        if self._incoming.received != received_before or time.monotonic() < prefetch.idle_at:
            self._pump()
        elif prefetch.held and self._waiting and not self._handling:
            # The broker deals out a lost consumer's messages a few at a time, unless asked again.
            self._subscribe_again(link, {name: {} for name in self._registered})
        else:
            prefetch.shrink_if_idle()
            self._pump_prefetch(link)
        link.flush()


def _names(queues: str | Iterable[str]) -> list[str]:
    names = [queues] if isinstance(queues, str) else list(queues)
    "".join(names).encode()  # what is not text must fail in the caller's own call
    return names


def handler_failed(message: Message, error: BaseException) -> None:
    logger.error("The handler failed for message %d of the queue %r.", message.id, message.queue, exc_info=error)
    message.nack(error=error)
