"""A channel's consumers, what they are sent, and their acks."""

from collections.abc import Callable, Sequence
from secrets import token_urlsafe
from typing import Any

from msgspec.structs import replace

from hanmq.broker import api
from hanmq.protocol.amqp import methods as m
from hanmq.protocol.amqp.arguments import refuse_lacking
from hanmq.protocol.amqp.deliveries import deliver_frames, get_ok_frames
from hanmq.protocol.amqp.errors import Fault, Reply, unmet
from hanmq.protocol.amqp.properties import DIRECT_REPLY
from hanmq.protocol.batch import Batch, Span
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Delivery, Subscribe
from hanmq.server.amqp.link import Link
from hanmq.server.amqp.tags import Tags

_NO_LIMIT = 2**31
_ACK_SIZE = 13


class Consumers:
    def __init__(
        self, link: Link, connection: api.Connection, channel: api.Channel, number: int, named: Callable[[str], str]
    ) -> None:
        self._link, self._connection, self._channel = link, connection, channel
        self._number, self._named = number, named
        self._by_tag: dict[str, api.Consumer] = {}
        self._tags = Tags()
        self.acked: list[int] = []
        self._uncommitted: list[tuple[Sequence[Span], api.Nack | None]] | None = None
        """None unless the channel has transactions."""
        self._each = self._together = 0
        self._flowing = True
        self._reply_tag = self._address = ""

    def reply_address(self) -> str:
        if not self._address:
            raise unmet("fast reply consumer does not exist")
        return f"{DIRECT_REPLY}.{self._address}"

    def close(self) -> None:
        self.acked.clear()
        self._end_replies()

    # From the broker.

    def deliver(self, consumer: api.Consumer, delivery: Delivery, *, shared: bool) -> int:
        return self._send(consumer.label, self._tags.give(consumer, delivery.all_ids()), delivery)

    def cancelled(self, consumer: api.Consumer, error: Refused) -> None:
        if self._by_tag.get(consumer.label) is consumer:
            del self._by_tag[consumer.label]
            if self._link.capabilities.get("consumer_cancel_notify"):
                self._link.notify(m.CANCEL.frame(self._number, consumer.label, True))

    def _send(self, consumer_tag: str, first_tag: int, delivery: Delivery) -> int:
        self._link.write(data := deliver_frames(self._number, consumer_tag, first_tag, delivery, self._link.frame_max))
        return len(data)

    def _replied(self, batch: Batch) -> None:
        """A caller that reads nothing loses its replies, as one does that has gone."""
        if not self._link.backed_up:
            delivery = Delivery("", 0, replace(batch, keys=[self.reply_address()]))
            self._send(self._reply_tag, self._tags.give(None, [0]), delivery)

    # Consuming.

    def flow(self, active: bool) -> None:
        self._flowing = active
        self._set_prefetch()
        self._link.write(m.CHANNEL_FLOW_OK.frame(self._number, active))

    def qos(self, size: int, count: int, together: bool) -> None:
        if size:
            raise Fault(Reply.NOT_IMPLEMENTED, f"prefetch_size!=0 ({size})")
        self._each, self._together = (self._each, count) if together else (count, self._together)
        for consumer in self._by_tag.values():
            self._limit(consumer)
        self._set_prefetch()
        self._link.write(m.QOS_OK.frame(self._number))

    async def consume(
        self, queue: str, tag: str, _: bool, no_ack: bool, sole: bool, no_wait: bool, arguments: dict[str, Any]
    ) -> None:
        tag, name = tag or f"amq.ctag-{token_urlsafe(16)}", self._named(queue)
        if tag in self._by_tag or tag == self._reply_tag:
            raise Fault(Reply.NOT_ALLOWED, f"attempt to reuse consumer tag '{tag}'")
        if name == DIRECT_REPLY:
            self._begin_replies(tag, no_ack)
        else:
            refuse_lacking(arguments)
            async with self._open(name):
                self._by_tag[tag] = self._channel.compete(name, tag, acks_itself=no_ack, sole=sole)
                self._limit(self._by_tag[tag])
                self._set_prefetch()
        if not no_wait:
            self._link.write(m.CONSUME_OK.frame(self._number, tag))

    def cancel(self, tag: str, no_wait: bool) -> None:
        if consumer := self._by_tag.pop(tag, None):
            self._channel.outbox.retire(consumer)
        elif tag == self._reply_tag:
            self._end_replies()
        if not no_wait:
            self._link.write(m.CANCEL_OK.frame(self._number, tag))

    async def get(self, queue: str, no_ack: bool) -> None:
        async with self._open(name := self._named(queue)):
            fetched = None if self._link.ended else await self._channel.fetch(name, acks_itself=no_ack)
        if fetched is None:
            self._link.write(m.GET_EMPTY.frame(self._number, ""))
            return
        consumer, delivery = fetched
        tag, left = self._tags.give(consumer, delivery.all_ids()), self._connection.declarer.ready_in(consumer.queue)
        self._link.write(get_ok_frames(self._number, tag, delivery, left, self._link.frame_max))

    def _open(self, name: str) -> api.Opening:
        self._connection.declarer.queue(name)
        return self._connection.open_queues(Subscribe([name], create=False), {name: True})

    def _limit(self, consumer: api.Consumer) -> None:
        self._channel.outbox.set_limit(consumer, 0 if consumer.acks_itself else self._each)

    def _set_prefetch(self) -> None:
        self._channel.set_prefetch((self._together or _NO_LIMIT) * self._flowing)

    def _begin_replies(self, tag: str, no_ack: bool) -> None:
        if self._address or not no_ack:
            raise unmet("reply consumer already set" if self._address else "reply consumer cannot acknowledge")
        self._reply_tag, self._address = tag, self._channel.open_address(self._replied)

    def _end_replies(self) -> None:
        if self._address:
            self._channel.close_address(self._address)
        self._reply_tag = self._address = ""

    # Settling.

    def ack(self, payload: bytes) -> None:
        if len(payload) == _ACK_SIZE and not payload[-1] & 1:
            self.acked.append(int.from_bytes(payload[4:-1]))
        else:
            tag, multiple = m.ACK.read(payload, 0)
            self.hand_in()
            self._settle(self._tags.claim(tag, multiple=multiple), None)

    def hand_in(self) -> None:
        """Carry out the acks that have been gathered."""
        if self.acked:
            tags, self.acked = self.acked, []
            if spans := self._tags.claim_each(tags):
                self._settle(spans, None)
            for tag in () if spans else tags:
                self._settle(self._tags.claim(tag, multiple=False), None)

    def reject(self, tag: int, requeue: bool) -> None:
        self.nack(tag, False, requeue)

    def nack(self, tag: int, multiple: bool, requeue: bool) -> None:
        self._settle(
            self._tags.claim(tag, multiple=multiple), api.Nack(reason="max_attempts" if requeue else "rejected")
        )

    def recover(self, requeue: bool) -> None:
        self.give_all_back(requeue)
        self._link.write(m.RECOVER_OK.frame(self._number))

    def give_all_back(self, requeue: bool) -> None:
        if not requeue:
            raise Fault(Reply.NOT_IMPLEMENTED, "requeue=false")
        for consumer, ids in self._tags.resolve(self._tags.claim(0, multiple=True)).items():
            self._channel.outbox.give_back(consumer, ids)

    def begin_transactions(self) -> None:
        self._uncommitted = self._uncommitted or []

    def commit(self) -> bool:
        """Returns whether anything was settled."""
        settlements, self._uncommitted = self._uncommitted or [], []
        for spans, nack in settlements:
            self._apply(spans, nack)
        return bool(settlements)

    def roll_back(self) -> None:
        for spans, _ in self._uncommitted or ():
            self._tags.unacked.add_all(spans)
        self._uncommitted = []

    def _settle(self, spans: Sequence[Span], nack: api.Nack | None) -> None:
        if self._uncommitted is None:
            self._apply(spans, nack)
        elif spans:
            self._uncommitted.append((spans, nack))

    def _apply(self, spans: Sequence[Span], nack: api.Nack | None) -> None:
        self._channel.set_prefetch(None)
        for consumer, ids in self._tags.resolve(spans).items():
            if nack:
                self._channel.nack(consumer, ids, nack)
            else:
                self._channel.ack(consumer, ids)
