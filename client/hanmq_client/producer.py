"""`AsyncProducer`, and `Producer`, which blocks."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Unpack

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.errors import HanMQError, Unconfirmed
from hanmq.protocol.limits import too_large
from hanmq_client.background import BlockingClient, blocking
from hanmq_client.client import AsyncClient, Options, Urls, logger
from hanmq_client.link import Link, Received
from hanmq_client.outgoing import FRAME_WEIGHT, PLAIN, Failures, Flight, Outgoing, SendOptions, Waiter, extra_for


class AsyncProducer(AsyncClient):
    def __init__(
        self, url: Urls = None, name: str | None = None, *, routing_key: str | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(url, name, **options)
        self._outgoing = Outgoing(routing_key, self._refs, self._wake)
        self._failures = Failures()
        self._warned_at = 0.0
        self.unroutable = 0
        """How many messages have been confirmed as matching no queue."""

    @property
    def failed(self) -> int:
        """How many pipelined messages the next `flush` will raise for, so far."""
        return self._failures.count

    async def send(
        self, content: object, routing_key: str | None = None, *, wait: bool = True, **options: Unpack[SendOptions]
    ) -> int | None:
        """Publish a str, bytes or any JSON value, and return how many queues it entered.

        With `wait=False` it returns None without waiting for the confirm; `flush` reports failures.
        """
        outgoing = self._outgoing
        if outgoing.pending_weight >= FRAME_WEIGHT:
            await self._make_room()
        if not wait:
            outgoing.add(content, routing_key, extra_for(None, **options) if options else PLAIN)
            return None
        waiter: Waiter = (self._loop or self._start()).create_future()
        outgoing.add(content, routing_key, extra_for(waiter, **options))
        await self._wait(waiter, self.timeout)
        result = waiter.result()
        if result is None:
            outgoing.drop_abandoned()
            raise Unconfirmed(self._no_answer("The message was not confirmed"))
        if isinstance(result, HanMQError):
            raise result
        return result

    async def send_many(
        self,
        contents: Iterable[object],
        routing_key: str | None = None,
        *,
        wait: bool = True,
        **options: Unpack[SendOptions],
    ) -> None:
        """Publish each of `contents`, pipelined. Unless `wait` is false, wait, and raise if one failed."""
        with Failures() if wait else nullcontext() as failures:
            outgoing, extra = self._outgoing, extra_for(failures, **options)
            for content in _each(contents):
                if outgoing.pending_weight >= FRAME_WEIGHT:
                    await self._make_room()
                outgoing.add(content, routing_key, extra)
            if failures:
                await self._flush(failures)

    async def flush(self) -> None:
        """Wait for the confirm of everything sent so far, and raise if any pipelined message failed."""
        await self._flush(None)

    async def _flush(self, own: Failures | None) -> None:
        settled = await self._settle()
        if own:
            own.raise_any()
        else:
            self._raise_failures()
        if not settled:
            raise Unconfirmed(self._no_answer("Not every message was confirmed"))

    async def _settle(self) -> bool:
        self._pump_and_flush()
        return await self._until(partial(self._outgoing.is_settled, self._outgoing.added), self.timeout)

    def _raise_failures(self) -> None:
        failures, self._failures = self._failures, Failures()
        failures.raise_any()

    async def _make_room(self) -> None:
        self._check_usable()
        self._pump_and_flush()
        # Yield even if there is room, or confirms would be read only once the window is full.
        await asyncio.sleep(0)
        if not await self._until(lambda: self._outgoing.pending_weight < FRAME_WEIGHT, self.timeout):
            raise Unconfirmed(self._no_answer("This message was not sent, as earlier ones were not confirmed"))

    async def _finish(self) -> None:
        if not await self._settle():
            self._failed(Unconfirmed(self._no_answer("No confirm came")))

    async def _close(self) -> None:
        await super()._close()
        self._raise_failures()

    def _failed(self, error: HanMQError) -> None:
        self._outgoing.launch(regardless=True)
        self._outgoing.pending_weight = FRAME_WEIGHT  # so that the next send comes to `_check_usable`
        for flight in list(self._outgoing.flights.values()):
            self._fail(flight, error)

    def _fail(self, flight: Flight, error: HanMQError) -> None:
        self._outgoing.land(flight.publish.ref)
        count = len(flight.publish.batch)
        self._answer(flight, [0] * count, dict.fromkeys(range(count), error))

    def _connected(self, link: Link) -> None:
        self._outgoing.drop_abandoned()
        self._transmit(sorted(self._outgoing.flights.values(), key=lambda flight: flight.sequence), link)

    def _pump(self) -> None:
        if self._fatal or self.closed:
            self._failed(self._fatal or Unconfirmed("The client was closed."))
        elif (flights := self._outgoing.launch()) and self._link:
            self._transmit(flights, self._link)

    def _transmit(self, flights: list[Flight], link: Link) -> None:
        for flight in flights:
            frame = binary.encode_publish(flight.publish)
            if len(frame) <= link.max_frame:
                link.send_binary(frame)
            elif len(flight.publish.batch) > 1:
                self._transmit(self._outgoing.halve(flight), link)
            else:
                self._fail(flight, too_large("The size of the message", len(frame), "max_frame", link.max_frame))
                self._notify()

    def _dispatch(self, replies: list[Received]) -> None:
        super()._dispatch(replies)
        if self._outgoing.pending_weight:
            self._pump()

    def _received(self, reply: Received) -> None:
        flight = self._outgoing.land(getattr(reply, "ref", None))
        if flight and isinstance(reply, m.Confirm):
            self._answer(flight, reply.routed, dict(reply.refusals))
        elif flight and isinstance(reply, m.Failure):
            self._fail(flight, reply.error)
        else:
            super()._received(reply)

    def _answer(self, flight: Flight, routed: list[int], errors: dict[int, HanMQError]) -> None:
        for index, waiter in enumerate(flight.waiters):
            if not waiter.done():
                waiter.set_result(errors.get(index) or routed[index])
        if errors and not flight.waiters:
            failures = flight.failures if flight.failures and not flight.failures.abandoned else self._failures
            if not failures.first and not self._closing:
                logger.warning("A pipelined message failed: %r", str(next(iter(errors.values()))))
            failures.add(flight, errors)
        unroutable = routed.count(0) - len(errors)
        self.unroutable += unroutable
        if unroutable and (flight.waiters or time.monotonic() - self._warned_at >= 1):
            self._warned_at = time.monotonic()
            index = next(i for i, count in enumerate(routed) if not count and i not in errors)
            logger.warning("No queue is bound to the key %r.", flight.publish.batch.keys[index])


class Producer(BlockingClient[AsyncProducer]):
    def __init__(
        self, url: Urls = None, name: str | None = None, *, routing_key: str | None = None, **options: Unpack[Options]
    ) -> None:
        super().__init__(partial(AsyncProducer, url, name, routing_key=routing_key, **options))

    def send(
        self, content: object, routing_key: str | None = None, *, wait: bool = True, **options: Unpack[SendOptions]
    ) -> int | None:
        """Publish a str, bytes or any JSON value, and return how many queues it entered.

        With `wait=False` it returns None without waiting for the confirm; `flush` reports failures.
        """
        if wait:
            return self._call(self._core.send(content, routing_key, **options))
        outgoing = self._outgoing
        if outgoing.pending_weight >= FRAME_WEIGHT:
            self._call(self._core._make_room())
        outgoing.add(content, routing_key, extra_for(None, **options) if options else PLAIN)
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
        with Failures() if wait else nullcontext() as failures:
            outgoing, extra = self._outgoing, extra_for(failures, **options)
            for content in _each(contents):
                if outgoing.pending_weight >= FRAME_WEIGHT:
                    self._call(self._core._make_room())
                outgoing.add(content, routing_key, extra)
            if failures:
                self._call(self._core._flush(failures))

    flush = blocking(AsyncProducer.flush)

    @property
    def failed(self) -> int:
        """How many pipelined messages the next `flush` will raise for, so far."""
        return self._core.failed

    @property
    def unroutable(self) -> int:
        """How many messages have been confirmed as matching no queue."""
        return self._core.unroutable

    def _reset(self) -> None:
        super()._reset()
        self._outgoing = self._core._outgoing
        self._outgoing.pending_weight = FRAME_WEIGHT  # so that the first send starts the thread


def _each(contents: Iterable[object]) -> Iterable[object]:
    if isinstance(contents, str | bytes | dict):
        raise TypeError("`send_many` takes a list of contents. For one, use `send`.")
    return contents
