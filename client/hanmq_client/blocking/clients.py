"""`Producer`, `Consumer` and `Admin`: a session's calls, blocking."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from math import inf
from os import getpid
from time import monotonic
from typing import Any, Concatenate, Self, Unpack

from hanmq_client.blocking import process
from hanmq_client.blocking.driver import Driver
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

# Asking for the process's id costs half as much as a pipelined send, so an answer is good for this long.
_QUICKER_THAN_A_FORK = 20e-6


def blocking[Kind: Session, **Arguments, Result](
    call: Callable[Concatenate[Kind, Arguments], Steps[Result]],
) -> Callable[Concatenate[BlockingClient[Kind], Arguments], Result]:
    @functools.wraps(call)
    def method(self: BlockingClient[Kind], /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        driver = self._driver()
        return driver.run(call(driver.session, *args, **kwargs))

    return method


class BlockingClient[Kind: Session]:
    """It has no socket or thread until first used, so a server may make it before it forks or patches."""

    def __init__(self, session: Kind) -> None:
        self._session = session
        self._drivers: dict[int, Driver[Any]] = {}
        self._latest: Driver[Kind]
        self._trusted_until = -inf

    def __enter__(self) -> Self:
        driver = self._driver()
        driver.run(driver.session.enter())
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._close(lambda session: session.exit(error))

    connect = blocking(Session.connect)

    def close(self) -> None:
        """Finish what is under way, and disconnect. Raises if something sent was not confirmed."""
        self._close(lambda session: session.close())

    def _close(self, call: Callable[[Kind], Steps[None]]) -> None:
        if (driver := self._driver()).reentered:
            driver.session.close_soon()
            return
        try:
            driver.run(call(driver.session))
        finally:
            if driver.session.gone:
                driver.finish()

    def _driver(self) -> Driver[Kind]:
        """This process's. Some servers fork without telling Python, so calls ask which process they are in."""
        if (now := monotonic()) > self._trusted_until:
            self._latest = self._drivers.get(getpid()) or self._new_driver()
            self._trusted_until = now + _QUICKER_THAN_A_FORK
        return self._latest

    def _new_driver(self) -> Driver[Kind]:
        process.disown_inherited()
        driver = self._drivers.setdefault(getpid(), new := Driver(self._session.successor()))
        if driver is new:
            self._session = driver.session
            weakref.finalize(self, driver.abandon).atexit = False
        else:
            new.abandon()
        return driver


class Producer(BlockingClient[ProducerSession]):
    def __init__(
        self, url: Urls = None, name: str | None = None, *, routing_key: str | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(ProducerSession(Settings(url, name, **options), routing_key))

    @property
    def failed(self) -> int:
        """How many pipelined messages the next `flush` will raise for, so far."""
        return self._driver().session.failed

    @property
    def unroutable(self) -> int:
        """How many messages have been confirmed as matching no queue."""
        return self._driver().session.unroutable

    @property
    def duplicates(self) -> int:
        """How many messages have been confirmed as repeating a `dedup_id`."""
        return self._driver().session.duplicates

    def send(
        self, content: object, routing_key: str | None = None, *, wait: bool = True, **options: Unpack[SendOptions]
    ) -> Routed | None:
        """Publish a str, bytes or any JSON value, and return how many queues it entered.

        With `wait=False` it returns None without waiting for the confirm; `flush` reports failures.
        """
        driver = self._latest if monotonic() < self._trusted_until else self._driver()
        if wait:
            return driver.run(driver.session.send(content, routing_key, options))
        outgoing = driver.session.outgoing
        if outgoing.pending_weight >= FRAME_WEIGHT:
            driver.run(driver.session.make_room())
        outgoing.add(content, routing_key, extra_for(None, None, **options) if options else PLAIN)
        return None

    def send_many(
        self,
        contents: Iterable[object],
        routing_key: str | None = None,
        *,
        wait: bool = True,
        **options: Unpack[SendOptions],
    ) -> None:
        """Publish each of `contents`, pipelined. Unless `wait` is false, wait, and raise if one failed."""
        driver = self._driver()
        with closing(driver.session.send_many(contents, routing_key, wait, options)) as calls:
            for call in calls:
                driver.run(call)

    flush = blocking(ProducerSession.flush)
    request = blocking(ProducerSession.request)
    cancel = blocking(ProducerSession.cancel)


class Consumer(BlockingClient[ConsumerSession]):
    def __init__(
        self, url: Urls = None, name: str | None = None, *, prefetch: int | None = None, on_gap: OnGap | None = None,
        **options: Unpack[Options],
    ) -> None:  # fmt: skip
        super().__init__(ConsumerSession(Settings(url, name, **options), prefetch, on_gap))
        self._hand = Hand()

    def __iter__(self) -> Iterator[Message]:
        """Every message, until the consumer is closed."""
        session, hand = self._driver().session, Hand()
        while message := session.take(hand) or self._wait_for_message(hand):
            if type(message) is GapMark:
                message.content()
            else:
                yield message

    @property
    def buffered(self) -> int:
        """How many messages can be received without waiting."""
        return len(self._driver().session.buffer)

    register = blocking(ConsumerSession.register)
    unregister = blocking(ConsumerSession.unregister)
    unbind = blocking(ConsumerSession.unbind)
    history = blocking(ConsumerSession.history)

    def position(self, subscription: str) -> int:
        """The id behind which a listener would resume. What lies before it is received or `buffered`."""
        return self._driver().session.position(subscription)

    def receive(self, timeout: Duration | None = None) -> Message | None:
        """The next message, or None if `timeout` runs out or the consumer closes meanwhile."""
        session = (driver := self._driver()).session
        while type(message := session.take(self._hand) or driver.run(session.receive_one(timeout))) is GapMark:
            message.content()
        return message

    def on_message(self, handler: Handler, concurrency: int = 1, *, model: Any = None) -> Handler:
        """Call a handler, in threads: ack when it returns, and nack with the error if it raises."""
        return self._start(handler, concurrency, model, replies=False)

    def on_request(self, handler: Handler, concurrency: int = 1, *, model: Any = None) -> Handler:
        """The same, and what the handler returns or raises is the reply to a request."""
        return self._start(handler, concurrency, model, replies=True)

    def _start(self, handler: Handler, concurrency: int, model: Any, *, replies: bool) -> Handler:
        if inspect.iscoroutinefunction(handler):
            raise TypeError("`Consumer` cannot await a coroutine function. Use `AsyncConsumer`.")
        driver, checked = self._driver(), validating(handler, model)
        for hand in driver.session.begin_handling(concurrency):
            threading.Thread(
                target=self._handle, args=[driver, checked, hand, replies], name="hanmq-handler", daemon=True
            ).start()
        return handler

    def run(self) -> None:
        """Block while handlers run, until `close`, SIGTERM or SIGINT. Raises if a subscription ends."""
        driver = self._driver()
        with closing_on_signal(driver.session):
            try:
                driver.run(driver.session.run())
            finally:
                self.close()

    def _wait_for_message(self, hand: Hand) -> Message | None:
        driver = self._driver()
        return driver.run(driver.session.next_message(hand, None))

    def _handle(self, driver: Driver[ConsumerSession], handler: Handler, hand: Hand, replies: bool) -> None:
        session = driver.session
        own_hand.set(hand)
        try:
            while message := session.take(hand) or driver.run(session.next_message(hand, None)):
                try:
                    result = message.content() if type(message) is GapMark else handler(message)
                    if result is not None and inspect.iscoroutine(result):
                        result.close()
                        raise TypeError("The handler returned a coroutine, which `Consumer` cannot await.")
                except BaseException as error:
                    handler_failed(message, error)
                else:
                    reply_with(message, result) if replies else message.ack()
        except Exception as error:
            driver.crash(error)
        finally:
            session.handler_ended(hand)


class Admin(BlockingClient[AdminSession]):
    def __init__(self, url: Urls = None, name: str | None = None, **options: Unpack[Options]) -> None:
        super().__init__(AdminSession(Settings(url, name, **options)))

    command = blocking(AdminSession.command)
    declare = blocking(AdminSession.declare)
    bind = blocking(AdminSession.bind)
    unbind = blocking(AdminSession.unbind)
    delete = blocking(AdminSession.delete)
    queues = blocking(AdminSession.queues)
    exchanges = blocking(AdminSession.exchanges)
    connections = blocking(AdminSession.connections)
    overview = blocking(AdminSession.overview)
    peek = blocking(AdminSession.peek)
    history = blocking(AdminSession.history)
    purge = blocking(AdminSession.purge)
    replay = blocking(AdminSession.replay)
    move = blocking(AdminSession.move)
    pause = blocking(AdminSession.pause)
    resume = blocking(AdminSession.resume)
    reload = blocking(AdminSession.reload)
