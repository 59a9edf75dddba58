"""All that a protocol may touch: typed operations in, deliveries and confirms out.

A connection has a grant. A channel is a scope of credit and of confirms, and a connection may have
many. A consumer is one subscription, and a channel may have several on one queue. An operation
raises `Refused` if it has no effect; any other exception must go to `Connection.runtime.fail`.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any, Protocol, cast

from hanmq.broker.admin.commands import dispatch
from hanmq.broker.admin.commands.base import Context
from hanmq.broker.admin.declaring import Declarer
from hanmq.broker.admin.reports import Reports
from hanmq.broker.publish.intake import Intake
from hanmq.broker.publish.numbering import Numbering
from hanmq.broker.publish.receipts import Line
from hanmq.broker.queues.services import Services
from hanmq.broker.runtime import ANSWER, COMMIT, TAKE_IN, Alarm, in_steps
from hanmq.broker.streams.stream import Stream
from hanmq.broker.subscribe.consumers import Consumer, Sink, StreamListener
from hanmq.broker.subscribe.outbox import Outbox
from hanmq.broker.subscribe.subscribing import Opened, opened
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.core.access import Grant
from hanmq.core.delivery.retries import Nack
from hanmq.protocol.batch import NO_EXTRAS, Batch, Span
from hanmq.protocol.errors import InUse, Refused
from hanmq.protocol.limits import check_name, find_invalid
from hanmq.protocol.messages import (
    LONGEST_WAIT,
    REQUEST_TTL,
    Answers,
    Confirm,
    Delivery,
    Failure,
    Publish,
    Replies,
    Subscribe,
)
from hanmq.protocol.reading import EVERY_KEY, Keys

__all__ = [
    "ANSWER", "TAKE_IN", "Alarm", "Channel", "ChannelPeer", "Connection", "Consumer", "Declarer", "Nack", "Opened",
    "Opening", "Parts", "Peer", "in_steps",
]  # fmt: skip

Opening = AbstractAsyncContextManager[Opened]


class Peer(Protocol):
    """What a connection needs of its protocol."""

    name: str
    address: str
    protocol: str

    def dismiss(self, error: Refused, queue: str | None = None) -> None:
        """Close, saying why."""

    def abort(self) -> None: ...


class ChannelPeer(Protocol):
    """One that subscribes is a `Sink` too."""

    def confirm(self, publish: Publish, confirm: Confirm) -> None: ...

    def answer(self, reply: Replies | Failure) -> None:
        """To one of its requests."""

    def unblocked(self) -> None:
        """No publish of the channel's waits for room any more."""


@dataclass(slots=True)
class Parts:
    services: Services
    catalogue: Catalogue
    intake: Intake
    reports: Reports
    reload: Callable[[], Awaitable[object]]


class Connection:
    __slots__ = (
        "_alarm", "_auth_by", "_declarer", "_grant", "_on_close", "_parts", "_reloading", "_renewal", "channels",
        "gone", "peer", "runtime",
    )  # fmt: skip

    def __init__(self, parts: Parts, peer: Peer, grant: Grant | None, on_close: Callable[[Connection], None]) -> None:
        self._parts, self.peer, self._grant, self._on_close = parts, peer, grant, on_close
        self.runtime = parts.services.runtime
        self.channels: list[Channel] = []
        self.gone = self._reloading = False
        self._renewal: Callable[[Grant], Grant] | None = None
        self._declarer: Declarer | None = None
        self._auth_by = self.runtime.tick() + parts.services.config.auth_timeout
        self._alarm = Alarm(self.runtime, self.check_grant)
        self._alarm.set(self._grant_ends())

    def grant(self) -> Grant:
        if self._grant is None:
            raise Refused("unauthorized", "This broker needs a token. Send it in an `auth` command first.")
        return self._grant

    def authenticate(self, arguments: dict[str, Any], look_up: Callable[[str], Grant]) -> Grant:
        """Change to a token's grant, and end the subscriptions that it does not cover."""
        return self._change_grant(look_up(dispatch.parse(dispatch.Auth, "auth", arguments).token))

    def review_grant(self, renew: Callable[[Grant], Grant]) -> None:
        """The users have changed. Dismiss the peer if its token is no longer good."""
        self._renewal = renew if self._reloading else None
        if self._reloading:  # it has asked for this, and is answered first
            return
        try:
            if self._grant and not self.gone and (grant := renew(self._grant)) is not self._grant:
                self._change_grant(grant)
        except Refused as error:
            self.peer.dismiss(error)

    def _change_grant(self, grant: Grant) -> Grant:
        self._grant = grant = grant if self._declarer is None else grant.owning(self._declarer)
        self._alarm.set(self._grant_ends())
        for consumer in [] if grant.admin else [one for channel in self.channels for one in channel.consumers]:
            consumer.check_reading(list(self._parts.catalogue.router.given_by_users(consumer.queue)))
        return grant

    def check_grant(self) -> None:
        """Dismiss the peer if no token has come in time, or if the one it gave has expired."""
        if self.gone:
            return
        if (ends := self._grant_ends()) > self.runtime.tick():
            self._alarm.set(ends)
        elif self._grant:
            self.peer.dismiss(Refused("unauthorized", "The token expired. Renew it with `auth`."))
        else:
            timeout = self._parts.services.config.auth_timeout
            self.peer.dismiss(Refused("unauthorized", f"No token came within {timeout:g} s (auth_timeout)."))

    def channel(self, peer: ChannelPeer, producer: str = "") -> Channel:
        """A channel that names a producer has its numbered messages stored once, on whatever connection they come."""
        self.channels.append(channel := Channel(self._parts, peer, self.grant, producer))
        return channel

    def close_channel(self, channel: Channel) -> None:
        self.channels.remove(channel)
        channel.close(clean=True)

    @property
    def declarer(self) -> Declarer:
        if self._declarer is None:
            self._declarer = Declarer(self._parts.catalogue, self._context)
            self._grant = self.grant().owning(self._declarer)
        return self._declarer

    async def command(self, name: str, arguments: dict[str, Any]) -> object:
        context = self._context()
        if any(channel.unconfirmed for channel in self.channels):
            await self.sync()
        self._reloading = name == "reload"  # the one command that can end its own caller's grant
        try:
            return await dispatch.run(context, name, arguments)
        finally:
            self._reloading = False
            if self._renewal:
                self.runtime.soon(COMMIT, partial(self.review_grant, self._renewal))

    def sync(self) -> Awaitable[bool]:
        """Resolves once all so far has been tried, to whether the acks among it were stored."""
        return self._parts.services.journal.sync()

    def _context(self) -> Context:
        parts = self._parts
        return Context(parts.services, parts.catalogue, parts.reports, self.grant(), parts.reload)

    def open_queues(self, request: Subscribe, acks: Mapping[str, bool]) -> Opening:
        """Make and bind a request's queues. Inside, they are there to `consume`."""
        return opened(self._parts.services, self._parts.catalogue, self.grant(), request, acks, self._declarer)

    def leave(self, *, clean: bool) -> None:
        """The peer has gone. What it sent before may still be carried out, until `close`."""
        self.gone = True
        self._alarm.cancel()
        for channel in self.channels:
            channel.close(clean=clean)
        if self._declarer is not None:
            self._declarer.leave()

    def close(self) -> None:
        for channel in self.channels:
            channel.stop_publishing()
        self._on_close(self)

    def describe(self) -> dict[str, Any] | None:
        if self.gone:
            return None
        outboxes = [channel.outbox for channel in self.channels if channel.consumers]
        sent_at = [at for outbox in outboxes if (at := outbox.credit.oldest_sent_at) is not None]
        return {
            "name": self.peer.name,
            "address": self.peer.address,
            "protocol": self.peer.protocol,
            "user": self._grant.user if self._grant else None,
            "queues": [*{consumer.queue.name: None for outbox in outboxes for consumer in outbox.consumers}],
            "unacked": sum(outbox.credit.held for outbox in outboxes),
            "oldest_unacked_age": round(self.runtime.tick() - min(sent_at), 3) if sent_at else None,
        }

    def _grant_ends(self) -> float:
        if self._grant is None:
            return self._auth_by
        if self._grant.expires is None:
            return inf
        return self.runtime.tick() + min(self._grant.expires - self.runtime.now(), LONGEST_WAIT)


class Channel(Line):
    __slots__ = ("_grant", "_numbering", "_outbox", "_parts", "_peer")

    def __init__(self, parts: Parts, peer: ChannelPeer, grant: Callable[[], Grant], producer: str) -> None:
        super().__init__(peer.unblocked)
        self._parts, self._peer, self._grant = parts, peer, grant
        self._numbering = Numbering(parts.intake.producers, producer) if producer else None
        self._outbox: Outbox | None = None

    @property
    def outbox(self) -> Outbox:
        # Made when first needed, to keep idle connections and publishers small.
        if self._outbox is None:
            self._outbox = Outbox(self._parts.services, cast(Sink, self._peer), self._grant)
        return self._outbox

    @property
    def consumers(self) -> Mapping[Consumer, int]:
        return self._outbox.consumers if self._outbox else {}

    def publish(self, publish: Publish) -> None:
        """It is taken in with the others of this turn of the loop, and answered through `confirm`."""
        grant = self._grant()
        if publish.exchange:
            check_name("an exchange's name", publish.exchange, self._parts.services.config)
        for key in publish.copies:
            check_name("a routing key", key, self._parts.services.config)
        if grant.subject:
            publish.batch = publish.batch.with_extras(users=[grant.subject] * len(publish.batch.keys))
        if publish.request:
            self._expect_replies(publish)
        receipt = self.receipt(grant, publish, self._refuse_requests if publish.request else self._peer.confirm)
        if self._numbering:
            self._numbering.number(receipt)
        self._parts.intake.publish(receipt)

    def note_answered(self, number: int) -> None:
        """Its producer will send no lower one again, so how those fared can be forgotten."""
        if self._numbering:
            self._numbering.note_answered(self._grant(), number)

    def pass_on(self, answers: Answers) -> None:
        """A reply needs no grant but to be let in. If one is past a limit, both sides are told."""
        self._grant()
        replies, batch = self._parts.services.replies, answers.batch
        for address in () if answers.error is None else batch.keys:
            replies.refuse(address, Refused("failed", answers.error or ""))
        faults = find_invalid(batch, self._parts.services.config)
        for index, fault in faults.items():
            replies.refuse(batch.keys[index], Refused("failed", f"The reply was refused. {fault.reason}"))
        replies.reply(batch)
        if faults:
            raise faults[min(faults)]

    def _expect_replies(self, publish: Publish) -> None:
        batch = publish.batch
        ttls = (batch.extras or NO_EXTRAS).ttls or [inf] * len(batch)
        if inf in ttls:
            ttls = [REQUEST_TTL if ttl == inf else ttl for ttl in ttls]
        addresses = self._parts.services.replies.expect(self._peer.answer, publish, ttls)
        publish.batch = batch.slice(0, len(addresses)).with_extras(ttls=ttls[: len(addresses)], reply_tos=addresses)

    def _refuse_requests(self, publish: Publish, confirm: Confirm) -> None:
        """Those that were taken in are answered by their replies."""
        for index, error in confirm.refusals.items():
            self._parts.services.replies.refuse(((publish.batch.extras or NO_EXTRAS).reply_tos or [])[index], error)

    def catch_up(self) -> None:
        """Have earlier publishes take effect, or block, before a request that must come after them."""
        if self.unconfirmed:
            self._parts.intake.take_in()

    def hurry(self, size: int) -> None:
        """The publishes since the last call took this many bytes, so they should not be kept for long."""
        if self.unconfirmed:
            self._parts.intake.hurry(size)

    def set_prefetch(self, prefetch: int | None) -> None:
        """With None it is only a sign of life, which ends the pause after an ack timeout."""
        self._grant()
        if prefetch is not None:
            self.outbox.credit.set_prefetch(prefetch)
        self.outbox.resume()

    def consume(
        self, name: str, *, acks: bool, label: str = "", keys: Keys | None = None, first: int | None = None,
        progress: bool = False,
    ) -> Consumer:  # fmt: skip
        """The last three are for a stream: it is read from the id `first`, or from its end."""
        catalogue, outbox, keys = self._parts.catalogue, self.outbox, keys or EVERY_KEY
        if isinstance(queue := catalogue.queue(name), Stream) and not acks:
            self._grant().check_keys(name, keys)
            self._parts.services.listened.check(counted := len(keys))
            consumer: Consumer = StreamListener(outbox, queue, label, keys, first or queue.end, progress=progress)
        elif isinstance(queue, Stream) or first:
            raise Refused("conflict", f"The queue {name!r} was made anew meanwhile. Subscribe again.")
        else:
            self._grant().check_reading(name, catalogue.router.given_by_users(queue))
            self._parts.services.listened.check(counted := int(bool(label)))
            if queue.subscribers.sole:
                raise _in_use(name)
            consumer = Consumer(outbox, queue, label, acks=acks)
        outbox.add(consumer, counted)
        return consumer

    def compete(self, name: str, label: str, *, acks_itself: bool, sole: bool) -> Consumer:
        """A consumer as AMQP has it: it may gather messages before it acks any, and may want the queue to itself."""
        if sole and self._parts.catalogue.queue(name).subscribers:
            raise _in_use(name)
        consumer = self.consume(name, acks=True, label=label)
        consumer.acks_itself, consumer.holding.takes_suspects = acks_itself, True
        consumer.queue.subscribers.sole = consumer if sole else None
        return consumer

    async def fetch(self, name: str, *, acks_itself: bool) -> tuple[Consumer, Delivery] | None:
        """The next message of an open queue, and who holds it."""
        services, queue, outbox = self._parts.services, self._parts.catalogue.queue(name), self.outbox
        if queue.inlet.expected:
            await services.journal.sync()
        await services.room.wait_until(
            lambda: queue.deleted or bool(queue.outlet.available(queue.backlog.ready)) or not queue.fetching,
            queue.settings.prepare_timeout,
        )
        if queue.deleted or outbox.closed:
            return None
        self._grant().check_reading(name, self._parts.catalogue.router.given_by_users(queue))
        return outbox.fetch(queue, acks_itself=acks_itself)

    def open_address(self, receive: Callable[[Batch], None]) -> str:
        """Where replies reach this channel, with no queue between."""
        return self._parts.services.replies.open_address(receive)

    def close_address(self, address: str) -> None:
        self._parts.services.replies.close_address(address)

    def is_address(self, address: str) -> bool:
        return self._parts.services.replies.is_open(address)

    def end_isolation(self, consumer: Consumer) -> None:
        """It must gather several messages before it acks any, even those that a lost consumer held."""
        self.outbox.credit.trust_if_isolating(consumer.holding)

    def cancel(self, consumer: Consumer) -> None:
        """What it holds goes back, in order and with no attempt counted."""
        self.outbox.remove(consumer)

    def ack(self, consumer: Consumer, ids: Sequence[Span]) -> None:
        """The spans ascend and do not overlap. Ids that it does not hold are ignored."""
        self.outbox.ack(consumer, ids)

    def nack(self, consumer: Consumer, ids: Sequence[Span], nack: Nack) -> None:
        self.outbox.nack(consumer, ids, nack)

    def resume_deliveries(self) -> None:
        """The peer is writable again."""
        if self._outbox:
            self._outbox.fill_soon()

    def stop_publishing(self) -> None:
        if self._numbering:
            self._numbering.let_go()

    def close(self, *, clean: bool) -> None:
        self._parts.services.replies.forget(self._peer.answer)
        if self._outbox:
            self._outbox.close(clean=clean)


def _in_use(queue: str) -> InUse:
    return InUse("conflict", f"queue '{queue}' in vhost '/' in exclusive use")
