"""A consumer's session: handing messages to callers, and sending back acks and the prefetch."""

import operator
from math import inf
from typing import Self

from hanmq.protocol import binary
from hanmq.protocol import messages as m
from hanmq.protocol.batch import Batch
from hanmq.protocol.content import decode_json
from hanmq.protocol.errors import describe
from hanmq_client.session.base import logger
from hanmq_client.session.calls import in_frames
from hanmq_client.session.durations import Duration, patience
from hanmq_client.session.handlers import Hand, Handlers
from hanmq_client.session.link import Link, Received
from hanmq_client.session.message import Message
from hanmq_client.session.prefetch import IDLE_AFTER
from hanmq_client.session.reading import OnGap
from hanmq_client.session.settings import Settings
from hanmq_client.session.steps import Steps, Wait
from hanmq_client.session.subscriptions import Subscriptions

_IDS_PER_FRAME = 4096
_ROOM_FOR_AN_ID = 64  # with its share of the error's text


class ConsumerSession(Subscriptions):
    def __init__(self, settings: Settings, prefetch: int | None, on_gap: OnGap | None) -> None:
        self._fixed_prefetch = prefetch = None if prefetch is None else operator.index(prefetch)
        if prefetch is not None and not 0 <= prefetch <= 2**31:
            raise ValueError("`prefetch` is a count of messages; leave it out to have it sized for you.")
        super().__init__(settings, prefetch, on_gap)
        self.buffer = self._incoming.buffer
        self._hungry: set[Hand] = set()
        """The callers that wait for a message."""
        self._prefetch_sent: int | None = None
        self._look_wanted = self._handlers_given_up = False

    def reopen(self) -> None:
        super().reopen()
        if not self.closed:
            self._handlers, self._handlers_given_up = Handlers(), False

    # From any thread.

    def take(self, hand: Hand) -> Message | None:
        """The next message, if there is one already."""
        try:
            while not self.closing:
                hand.message = message = self.buffer.popleft()
                # Looked at only once the hand shows it, so either this or the leaving sees the other.
                if not self._leaving:
                    return message
                self.wake()
                if message.queue not in self._leaving or message.queue not in self._incoming.ledgers:
                    return message
        except IndexError:
            pass
        hand.message = None
        return None

    def handler_ended(self, hand: Hand) -> None:
        self._handlers.hands.discard(hand)
        self.wake()

    def stop_waiting_for_handlers(self) -> None:
        self._handlers_given_up = True

    # Calls.

    def next_message(self, hand: Hand, timeout: float | None) -> Steps[Message | None]:
        """Wait for what `take` did not have. None if time ran out or the consumer is closing."""

        def ready() -> object:
            # Taking it here wakes only as many callers as there are messages.
            if hand.message is None and self.buffer and self.take(hand):
                self._hungry.discard(hand)
            # Handlers carry on with the other queues, and leave an error for `run` to raise.
            return hand.message or self.closing or (not self._handlers.begun and (self._errors or self._fatal))

        hand.message = None
        if not ready():
            self._hungry.add(hand)
            self._look_wanted = True
            try:
                yield Wait(ready, timeout)
            except BaseException:
                if hand.message:
                    self.buffer.appendleft(hand.message)
                    self.wake()
                raise
            finally:
                self._hungry.discard(hand)
        if not (hand.message or self.closing or self._handlers.begun):
            self._raise_error()
        return hand.message

    def receive_one(self, timeout: Duration | None) -> Steps[Message | None]:
        if self.closed:
            self._check_usable()
        return (yield from self.next_message(Hand(), patience(timeout)))

    def begin_handling(self, concurrency: int) -> list[Hand]:
        """Each hand is for one handler, which must pass it to `handler_ended` at last."""
        hands = self._handlers.begin(operator.index(concurrency))
        self._incoming.prefetch.set_concurrency(len(hands))
        self.wake()
        return hands

    def run(self) -> Steps[None]:
        """Wait until the consumer has closed, or raise what ended a subscription."""
        if not self._handlers.begun:
            logger.warning("`run` was called before `on_message`, so nothing handles messages yet.")
        yield Wait(lambda: self.closed or self._errors or self._fatal, None, for_broker=False)
        self._raise_error()

    def exit(self, error: BaseException | None) -> Steps[None]:
        if isinstance(error, Exception) and not self._handlers.begun:
            self._incoming.nack_taken(describe(error))
        yield from self.close()

    def close(self) -> Steps[None]:
        """Pause deliveries, wait for running handlers, send the acks, and return the rest."""
        if self._handlers.calling:
            self.close_soon()  # it cannot wait for itself
        else:
            yield from super().close()

    def _raise_error(self) -> None:
        if self._errors:
            raise self._errors.popleft()
        if self._fatal:
            raise self._fatal

    # The connection.

    def _fresh(self) -> Self:
        fresh = type(self)(self.settings, self._fixed_prefetch, self._on_gap)
        fresh._inherit(self)
        return fresh

    def _handlers_at_work(self) -> bool:
        return bool(self._handlers.hands) and not self._handlers_given_up

    def _connected(self, link: Link) -> None:
        self._prefetch_sent = None
        self._send_prefetch(link)
        self._subscribe_again(link)

    def _disconnected(self) -> None:
        self._incoming.forget(self._incoming.ledgers)
        self._incoming.prefetch.held = 0

    def _received(self, reply: Received, now: float) -> None:
        if isinstance(reply, m.Delivery):
            if (name := reply.subscription or reply.queue) not in self._leaving:
                self._incoming.deliver(reply, now)
                self._pump_at = now + IDLE_AFTER
                if name not in self._incoming.ledgers:
                    self._passed(name, max(reply.ids) if reply.ids else reply.first + len(reply.batch.keys) - 1)
        elif isinstance(reply, m.Ok) and reply.subscription:
            self._passed(reply.subscription, decode_json(reply.content)["position"])
        elif isinstance(reply, m.Failure) and reply.position is not None:
            self._missed(reply.subscription, reply.position, reply.error.reason)
        elif isinstance(reply, m.Failure):
            super()._received(reply, now)
            self._refused(reply)

    def _pump(self, now: float) -> None:
        link, busy = self._link, self._handlers.busy_queues() if self._leaving else None
        if self._incoming.has_settlements:
            self._send_settlements(link, now)
        if busy is not None:
            self._go_on_leaving(busy)
        gathering = bool(self._hungry) and not self._handlers.begun and not self.buffer
        if gathering:
            self._incoming.prefetch.starved()
        if now >= self._pump_at:
            self._look(link, gathering=gathering)
        elif self._look_wanted:
            self._pump_at, self._look_wanted = min(self._pump_at, now + IDLE_AFTER), False
        if link:
            self._send_prefetch(link)

    def _send_settlements(self, link: Link | None, now: float) -> None:
        """With no connection they are dropped: the broker has taken those messages back."""
        self._pump_at = now + IDLE_AFTER
        per_frame = min(_IDS_PER_FRAME, link.max_frame // _ROOM_FOR_AN_ID + 1) if link else _IDS_PER_FRAME
        for settlement in self._incoming.settlements(now, per_frame):
            if link and isinstance(settlement, m.Ack):
                link.send_binary(binary.encode_ack(settlement))
            elif link and isinstance(settlement, dict):
                link.send_json(settlement)
            elif link and isinstance(settlement, Batch):
                for part in in_frames(settlement, link):
                    link.send_binary(binary.encode_replies(part))

    def _send_prefetch(self, link: Link) -> None:
        prefetch = 0 if self.closing or self._incoming.crowded else self._incoming.prefetch.size
        if prefetch != self._prefetch_sent:
            self._prefetch_sent = prefetch
            link.send_json({"type": m.SUBSCRIBE, "extend": [], "prefetch": prefetch})

    def _look(self, link: Link | None, *, gathering: bool) -> None:
        """A while after the last activity: has the consumer gone idle, or is it stuck?"""
        self._pump_at = inf
        if link and gathering and self._incoming.prefetch.held:
            # The broker deals out a lost consumer's messages a few at a time, unless asked again.
            for name in self._incoming.ledgers.keys() & self._registered.keys():
                link.send_json({"type": m.SUBSCRIBE, "extend": [name], "ref": name})
        else:
            self._incoming.prefetch.shrink_if_idle()
