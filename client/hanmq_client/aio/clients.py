"""`AsyncProducer`, `AsyncConsumer` and `AsyncAdmin`: a session's calls, awaited."""

import asyncio
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import closing
from time import monotonic
from typing import Any, Concatenate, Self, Unpack

from hanmq_client.aio.driver import Driver
from hanmq_client.session.admin import AdminSession
from hanmq_client.session.base import Session
from hanmq_client.session.consumer import ConsumerSession
from hanmq_client.session.durations import Duration
from hanmq_client.session.handlers import Hand, Handler, handler_failed, own_hand, reply_with, validating
from hanmq_client.session.message import GapMark, Message
from hanmq_client.session.options import PLAIN, SendOptions, extra_for
from hanmq_client.session.outgoing import FRAME_WEIGHT, Routed
from hanmq_client.session.producer import ProducerSession
from hanmq_client.session.reading import OnGap
from hanmq_client.session.settings import Options, Settings, Urls
from hanmq_client.session.steps import Steps
from hanmq_client.signals import closing_on_signal

_YIELD_PERIOD = 0.01


def awaited[Kind: Session, **Arguments, Result](
    call: Callable[Concatenate[Kind, Arguments], Steps[Result]],
) -> Callable[Concatenate[AsyncClient[Kind], Arguments], Coroutine[Any, Any, Result]]:
    @functools.wraps(call)
    async def method(self: AsyncClient[Kind], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        loop = self._driver.bind()
        return await self._driver.run(call(self._session, *args, **kwargs), loop)

    return method


class AsyncClient[Kind: Session]:
    def __init__(self, session: Kind) -> None:
        self._session, self._driver = session, Driver(session)
        self.name, self.timeout = session.settings.name, session.timeout

    async def __aenter__(self) -> Self:
        await self._driver.run(self._session.enter())
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._driver.run(self._session.exit(error))

    @property
    def closed(self) -> bool:
        return self._session.closed

    connect = awaited(Session.connect)

    async def close(self) -> None:
        """Finish what is under way, and disconnect. Raises if something sent was not confirmed."""
        await self._driver.run(self._session.close())


class AsyncProducer(AsyncClient[ProducerSession]):
    def __init__(
        self, url: Urls = None, name: str | None = None, *, routing_key: str | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(ProducerSession(Settings(url, name, **options), routing_key))

    @property
    def failed(self) -> int:
        """How many pipelined messages the next `flush` will raise for, so far."""
        return self._session.failed

    @property
    def unroutable(self) -> int:
        """How many messages have been confirmed as matching no queue."""
        return self._session.unroutable

    @property
    def duplicates(self) -> int:
        """How many messages have been confirmed as repeating a `dedup_id`."""
        return self._session.duplicates

    async def send(
        self, content: object, routing_key: str | None = None, *, wait: bool = True, **options: Unpack[SendOptions]
    ) -> Routed | None:
        """Publish a str, bytes or any JSON value, and return how many queues it entered.

        With `wait=False` it returns None without waiting for the confirm; `flush` reports failures.
        """
        if wait:
            return await self._driver.run(self._session.send(content, routing_key, options))
        outgoing = self._session.outgoing
        if outgoing.pending_weight >= FRAME_WEIGHT:
            await self._driver.run(self._session.make_room())
        outgoing.add(content, routing_key, extra_for(None, None, **options) if options else PLAIN)
        return None

    async def send_many(
        self,
        contents: Iterable[object],
        routing_key: str | None = None,
        *,
        wait: bool = True,
        **options: Unpack[SendOptions],
    ) -> None:
        """Publish each of `contents`, pipelined. Unless `wait` is false, wait, and raise if one failed."""
        with closing(self._session.send_many(contents, routing_key, wait, options)) as calls:
            for call in calls:
                await self._driver.run(call)

    flush = awaited(ProducerSession.flush)
    request = awaited(ProducerSession.request)
    cancel = awaited(ProducerSession.cancel)


class AsyncConsumer(AsyncClient[ConsumerSession]):
    def __init__(
        self, url: Urls = None, name: str | None = None, *, prefetch: int | None = None, on_gap: OnGap | None = None,
        **options: Unpack[Options],
    ) -> None:  # fmt: skip
        super().__init__(ConsumerSession(Settings(url, name, **options), prefetch, on_gap))
        self._hand = Hand()
        self._tasks: list[asyncio.Task[None]] = []
        self._yield_at = 0.0

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Every message, until the consumer is closed. A generator costs each less than `__anext__` would."""
        session, buffer = self._session, self._session.buffer
        while True:
            if monotonic() > self._yield_at:
                await self._let_others_run()
            if buffer and not session.closing and type(buffer[0]) is Message:
                yield buffer.popleft()
            elif message := await anext(self, None):
                yield message
            else:
                return

    async def __anext__(self) -> Message:
        session = self._session
        while type(message := await self._driver.run(session.next_message(Hand(), None))) is GapMark:
            await _tell(message)
        if message is None:
            raise StopAsyncIteration
        return message

    @property
    def buffered(self) -> int:
        """How many messages can be received without waiting."""
        return len(self._session.buffer)

    register = awaited(ConsumerSession.register)
    unregister = awaited(ConsumerSession.unregister)
    unbind = awaited(ConsumerSession.unbind)
    history = awaited(ConsumerSession.history)

    def position(self, subscription: str) -> int:
        """The id behind which a listener would resume. What lies before it is received or `buffered`."""
        return self._session.position(subscription)

    async def receive(self, timeout: Duration | None = None) -> Message | None:
        """The next message, or None if `timeout` runs out or the consumer closes meanwhile."""
        if monotonic() > self._yield_at:
            await self._let_others_run()
        session, run = self._session, self._driver.run
        while type(message := session.take(self._hand) or await run(session.receive_one(timeout))) is GapMark:
            await _tell(message)
        return message

    def on_message(self, handler: Handler, concurrency: int = 1, *, model: Any = None) -> Handler:
        """Call a handler for each message: ack when it returns, and nack with the error if it raises."""
        return self._start(handler, concurrency, model, replies=False)

    def on_request(self, handler: Handler, concurrency: int = 1, *, model: Any = None) -> Handler:
        """The same, and what the handler returns or raises is the reply to a request."""
        return self._start(handler, concurrency, model, replies=True)

    def _start(self, handler: Handler, concurrency: int, model: Any, *, replies: bool) -> Handler:
        loop, checked = self._driver.bind(), validating(handler, model)
        for hand in self._session.begin_handling(concurrency):
            self._tasks.append(task := loop.create_task(self._handle(checked, hand, replies)))
            task.add_done_callback(functools.partial(self._handler_ended, hand))
        return handler

    async def run(self) -> None:
        """Wait while handlers run, until `close`, SIGTERM or SIGINT. Raises if a subscription ends."""
        with closing_on_signal(self._session):
            try:
                await self._driver.run(self._session.run())
            finally:
                await self.close()

    async def _let_others_run(self) -> None:
        """A caller whose work never awaits would otherwise hold up its own acks and the keepalive."""
        await asyncio.sleep(0)
        self._yield_at = monotonic() + _YIELD_PERIOD

    async def _handle(self, handler: Handler, hand: Hand, replies: bool) -> None:
        session = self._session
        own_hand.set(hand)
        while message := session.take(hand) or await self._driver.run(session.next_message(hand, None)):
            try:
                result = message.content() if type(message) is GapMark else handler(message)
                if result is not None and inspect.isawaitable(result):
                    result = await result
            except (Exception, asyncio.CancelledError) as error:
                # Something that the handler awaited may have been cancelled, and not this task.
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                handler_failed(message, error)
            else:
                reply_with(message, result) if replies else message.ack()
            if monotonic() > self._yield_at:
                await self._let_others_run()

    def _handler_ended(self, hand: Hand, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        self._session.handler_ended(hand)


async def _tell(gap: GapMark) -> None:
    if inspect.isawaitable(result := gap.content()):
        await result


class AsyncAdmin(AsyncClient[AdminSession]):
    def __init__(self, url: Urls = None, name: str | None = None, **options: Unpack[Options]) -> None:
        super().__init__(AdminSession(Settings(url, name, **options)))

    command = awaited(AdminSession.command)
    declare = awaited(AdminSession.declare)
    bind = awaited(AdminSession.bind)
    unbind = awaited(AdminSession.unbind)
    delete = awaited(AdminSession.delete)
    queues = awaited(AdminSession.queues)
    exchanges = awaited(AdminSession.exchanges)
    connections = awaited(AdminSession.connections)
    overview = awaited(AdminSession.overview)
    peek = awaited(AdminSession.peek)
    history = awaited(AdminSession.history)
    purge = awaited(AdminSession.purge)
    replay = awaited(AdminSession.replay)
    move = awaited(AdminSession.move)
    pause = awaited(AdminSession.pause)
    resume = awaited(AdminSession.resume)
    reload = awaited(AdminSession.reload)
