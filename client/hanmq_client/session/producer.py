"""A producer's session: messages go out in frames, and are sent again until they are answered."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import nullcontext
from functools import partial
from math import inf
from os import urandom
from typing import Any, Self

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.batch import JSON
from hanmq.protocol.content import DECODERS, encode_content, encode_json
from hanmq.protocol.errors import HanMQError, Refused, Unconfirmed
from hanmq.protocol.limits import too_large
from hanmq_client.memory import expect_large_frames
from hanmq_client.session.base import Session, logger
from hanmq_client.session.calls import Call, Calls
from hanmq_client.session.durations import Duration, wait_in_broker
from hanmq_client.session.link import Link, Received
from hanmq_client.session.options import SendOptions, checked_id, extra_for
from hanmq_client.session.outgoing import FRAME_WEIGHT, Duplicate, Failures, Flight, Outgoing, Routed, Waiter
from hanmq_client.session.settings import Settings
from hanmq_client.session.steps import Steps, Wait

_ANSWER_TIME = 2.0
"""How much longer than its timeout a request waits for the broker to say that time is up."""


class ProducerSession(Session):
    def __init__(self, settings: Settings, routing_key: str | None) -> None:
        super().__init__(settings)
        self._routing_key = routing_key
        self.outgoing = Outgoing(routing_key, self._refs, lambda: self.wake())
        self.producer, self._has_holes = urandom(16).hex(), False
        self.unroutable = self.duplicates = 0
        self._failures, self._calls = Failures(), Calls(self._refs)
        self._warned_at = -inf

    @property
    def failed(self) -> int:
        return self._failures.count

    def reopen(self) -> None:
        super().reopen()
        if not self.closed and not self._fatal:
            self.outgoing.pending_weight, self._failures = 0, Failures()

    # Calls.

    def send(self, content: object, routing_key: str | None, options: SendOptions) -> Steps[Routed]:
        if self.outgoing.pending_weight >= FRAME_WEIGHT:
            yield from self.make_room()
        self.outgoing.add(content, routing_key, extra_for(waiter := Waiter(), None, **options))
        try:
            yield Wait(lambda: waiter.result is not None, self.timeout)
        finally:
            if waiter.result is None:
                waiter.left = self._has_holes = True
                if self._link is None:
                    self.outgoing.launch()
                self.outgoing.drop_abandoned()
        if waiter.result is None:
            raise Unconfirmed(self._no_answer("The message was not confirmed"))
        if isinstance(waiter.result, HanMQError):
            raise waiter.result
        return waiter.result

    def send_many(
        self, contents: Iterable[object], routing_key: str | None, wait: bool, options: SendOptions
    ) -> Generator[Steps[None]]:
        """From any thread, since `contents` may be slow to give. It yields the calls to make on the way."""
        if isinstance(contents, str | bytes | dict):
            raise TypeError("`send_many` takes a list of contents. For one, use `send`.")
        if options.get("dedup_id") is not None:
            raise TypeError("With one `dedup_id` for all, only the first would be stored. `send` each with its own.")
        with Failures() if wait else nullcontext() as failures:
            outgoing, extra = self.outgoing, extra_for(None, failures, **options)
            for content in contents:
                if outgoing.pending_weight >= FRAME_WEIGHT:
                    yield self.make_room()
                outgoing.add(content, routing_key, extra)
            if failures:
                yield self._flush(failures)

    def request(
        self, content: object, routing_key: str | None = None, *, timeout: Duration = m.REQUEST_TTL,
        headers: dict[str, Any] | None = None, exchange: str | None = None, group: str | None = None,
    ) -> Steps[Any]:  # fmt: skip
        """Publish a request, and return the reply of the consumer that takes it. It is never sent twice."""
        self._check_usable()
        ttl, key = wait_in_broker("timeout", timeout), self._key(routing_key, exchange)
        body, kind = encode_content(content)
        call = Call(key, body, kind, encode_json(headers) if headers else b"", ttl, checked_id("group", group))
        if exchange:
            call.exchange = str.encode(exchange).decode()  # if it cannot be sent, it must not fail its whole frame
        self._calls.unsent[call] = None
        try:
            yield Wait(lambda: call.outcome, ttl + _ANSWER_TIME)
        finally:
            if call.outcome is None:
                self._calls.withdraw(call)
        if call.outcome is None:
            raise (Unconfirmed if call.ref else HanMQError)(self._no_answer("No answer came", ttl + _ANSWER_TIME))
        if isinstance(call.outcome, HanMQError):
            raise call.outcome
        body, kind = call.outcome
        return self.settings.decode(body) if kind == JSON else DECODERS[kind](body)

    def cancel(
        self, dedup_id: str, routing_key: str | None = None, *, exchange: str | None = None,
        headers: dict[str, Any] | None = None,
    ) -> Steps[int]:  # fmt: skip
        """Remove the message with this id from the queues that the key leads to, and return from how many."""
        content = {"dedup_id": checked_id("dedup_id", dedup_id), "key": self._key(routing_key, exchange)}
        envelope = {"type": m.COMMAND, "extend": "cancel"}
        yield from self._until(partial(self.outgoing.is_settled, self.outgoing.added), self.timeout)
        arguments = {**content, "exchange": exchange or "", "headers": headers}
        return int((yield from self._request({**envelope, "content": arguments}, repeatable=False)))

    def _key(self, given: str | None, exchange: str | None) -> str:
        return self.outgoing.checked_key(self._routing_key if given is None else given, exchange)

    def make_room(self) -> Steps[None]:
        """To be called before adding to `outgoing`, whenever its pending weight has reached `FRAME_WEIGHT`."""
        expect_large_frames()
        if not (yield from self._until(lambda: self.outgoing.pending_weight < FRAME_WEIGHT, self.timeout)):
            raise Unconfirmed(self._no_answer("This message was not sent, as earlier ones were not confirmed"))

    def flush(self) -> Steps[None]:
        """Wait for the confirm of everything sent so far, and raise if any pipelined message failed."""
        return self._flush(None)

    def close(self) -> Steps[None]:
        yield from super().close()
        self._raise_failures(None)

    def _flush(self, own: Failures | None) -> Steps[None]:
        settled = yield from self._until(partial(self.outgoing.is_settled, self.outgoing.added), self.timeout)
        self._raise_failures(own)
        if not settled:
            raise Unconfirmed(self._no_answer("Not every message was confirmed"))

    def _raise_failures(self, failures: Failures | None) -> None:
        if failures is None:
            failures, self._failures = self._failures, Failures()
        if error := failures.summary():
            raise error

    # The connection.

    def _fresh(self) -> Self:
        return type(self)(self.settings, self._routing_key)

    def _connected(self, link: Link) -> None:
        self.outgoing.drop_abandoned()
        self._transmit(sorted(self.outgoing.flights.values(), key=lambda flight: flight.sequence), link)

    def _disconnected(self) -> None:
        self._calls.link_ended()

    def _pump(self, now: float) -> None:
        if self._calls.unsent and self._link:
            self._calls.send(self._link)
        if self._fatal or self.closed:
            self._fail_all(self._fatal or Unconfirmed("The client was closed."))
        elif (flights := self.outgoing.launch()) and self._link:
            self._transmit(flights, self._link)

    def _transmit(self, flights: list[Flight], link: Link) -> None:
        for flight in flights:
            if self._has_holes:  # in the numbers that the broker has accepted, which it may now forget
                flight.publish.answered, self._has_holes = self.outgoing.lowest_unanswered, False
            frame = binary.encode_publish(flight.publish)
            if not link.reads_jobs and binary.needs_jobs(flight.publish):
                self._fail(flight, Refused("bad_frame", "This broker is too old for `dedup_id`, `group` and `at`."))
                continue
            if len(frame) <= link.max_frame and (link.reads_columns or not binary.needs_columns(flight.publish)):
                link.send_binary(frame)
            elif len(flight.publish.batch) > 1:
                self._transmit(self.outgoing.halve(flight), link)
            else:
                self._fail(flight, too_large("The size of the message", len(frame), "max_frame", link.max_frame))

    def _received(self, reply: Received, now: float) -> None:
        if isinstance(reply, m.Replies):
            self._calls.take(reply)
            return
        flight = None if isinstance(reply, m.Delivery) else self.outgoing.flights.get(reply.ref)
        if flight and isinstance(reply, m.Confirm):
            self._settle(flight, reply.routed, reply.refusals, set(reply.duplicates or ()))
            if not all(reply.routed) and (unroutable := reply.routed.count(0) - len(reply.refusals)):
                self.unroutable += unroutable
                self._warn_unroutable(flight, reply, now)
        elif flight and isinstance(reply, m.Failure):
            self._fail(flight, reply.error)
        elif not (isinstance(reply, m.Failure) and self._calls.fail(reply.ref, reply.error)):
            super()._received(reply, now)

    def _all_answered(self) -> bool:
        return self.outgoing.is_settled(self.outgoing.added)

    def _ended(self) -> None:
        self._calls.abandon(self._fatal or HanMQError("The client is closed."))
        self._fail_all(self._fatal or Unconfirmed(self._no_answer("No confirm came")))
        if self.closed and not self._close_awaited and (error := self._failures.summary()):
            logger.error("%s", error)

    def _fail_all(self, error: HanMQError) -> None:
        self.outgoing.launch(regardless=True)
        self.outgoing.pending_weight = FRAME_WEIGHT  # so that the next send comes to `make_room`, which raises
        for flight in list(self.outgoing.flights.values()):
            self._fail(flight, error)

    def _fail(self, flight: Flight, error: HanMQError) -> None:
        count = len(flight.publish.batch)
        self._settle(flight, [0] * count, dict.fromkeys(range(count), error), set())

    def _settle(
        self, flight: Flight, routed: list[int], errors: Mapping[int, HanMQError], duplicates: set[int]
    ) -> None:
        for index, waiter in enumerate(flight.waiters):
            waiter.result = errors.get(index) or (Duplicate if index in duplicates else Routed)(routed[index])
        if errors or duplicates:
            self.duplicates, self._has_holes = self.duplicates + len(duplicates - errors.keys()), True
        if errors and not flight.waiters:
            failures = flight.failures if flight.failures and not flight.failures.abandoned else self._failures
            if not failures.first and not self.closing:
                logger.warning("A pipelined message failed: %r", str(next(iter(errors.values()))))
            failures.add(flight, errors)
        self.outgoing.land(flight.publish.ref)

    def _warn_unroutable(self, flight: Flight, confirm: m.Confirm, now: float) -> None:
        if flight.waiters or now - self._warned_at >= 1:
            self._warned_at = now
            index = next(i for i, count in enumerate(confirm.routed) if not count and i not in confirm.refusals)
            logger.warning("No queue is bound to the key %r.", flight.publish.batch.keys[index])
