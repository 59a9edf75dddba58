"""One client's requests, carried out in order.

Most finish at once. One that must wait, for room or for the store, holds up those behind it; only
acks and nacks overtake a waiting publish, since they are what makes the room.
"""

import time
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Protocol

from hanmq.broker import commands
from hanmq.broker.intake import Receipt
from hanmq.broker.outbox import Outbox
from hanmq.broker.subscribing import subscribe
from hanmq.core.grants import Grant
from hanmq.log import log
from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import check_name, find_invalid

if TYPE_CHECKING:
    from hanmq.broker.broker import Broker
    from hanmq.broker.queue import Queue

Waiting = Coroutine[None, None, None]


class Peer(Protocol):
    """What a session needs of its connection."""

    name: str
    address: str

    @property
    def writable(self) -> bool:
        """There is room for deliveries."""

    @property
    def swamped(self) -> bool:
        """There is no room even for replies."""

    def reply(self, reply: m.Reply) -> None: ...
    def deliver(self, delivery: m.Delivery, *, bare: bool, batch: bool, shared: bool) -> int: ...
    def flush(self) -> None: ...
    def set_reading(self, reading: bool) -> None: ...
    def authenticate(self, token: str) -> Grant: ...
    def expel(self) -> None: ...
    def abort(self) -> None: ...


class Session:
    def __init__(self, broker: "Broker", peer: Peer, grant: Grant | None) -> None:
        self.broker, self.peer, self._grant = broker, peer, grant
        self.ended = False
        self.unconfirmed = 0
        self._outbox: Outbox | None = None
        self._backlog: deque[m.Request] | None = None
        self._backlog_bytes = 0
        self._backlog_has_acks = False
        self._waiting_on: m.Request | None = None
        self._warned_unroutable_at = 0.0
        broker.sessions.add(self)

    @property
    def grant(self) -> Grant:
        if self._grant is None:
            raise Refused("unauthorized", "This broker needs a token. Send it in an `auth` command first.")
        return self._grant

    @property
    def user(self) -> str | None:
        return self._grant.user if self._grant else None

    @property
    def outbox(self) -> Outbox:
        # Made when first needed, to keep idle connections and publishers small.
        if self._outbox is None:
            self._outbox = Outbox(self)
        return self._outbox

    @property
    def outbox_if_any(self) -> Outbox | None:
        return self._outbox

    def receive(self, requests: Iterable[m.Request], size: int) -> None:
        for request in requests:
            free = self._waiting_on is None and not self._backlog and not self.peer.swamped
            if free or (isinstance(request, m.Ack | m.Nack) and isinstance(self._waiting_on, m.Publish)):
                self._start(request)
            else:
                self._backlog = self._backlog or deque()
                self._backlog.append(request)
                self._backlog_has_acks |= isinstance(request, m.Ack | m.Nack)
        if self._backlog or self._waiting_on:
            self._backlog_bytes += size
            self.peer.set_reading(self._backlog_bytes < self.broker.config.max_buffer)

    def resume(self) -> None:
        """Go on with what was held up."""
        while self._backlog and self._waiting_on is None and (self.ended or not self.peer.swamped):
            self._start(self._backlog.popleft())
        if isinstance(self._waiting_on, m.Publish):
            self._overtake()
        if self._outbox:
            self._outbox.fill_soon()
        if not self._backlog:
            self._backlog, self._backlog_bytes = None, 0
            self.peer.set_reading(True)
            if self.ended and self._waiting_on is None:
                self.broker.sessions.discard(self)

    def end(self, *, clean: bool) -> None:
        """The connection has gone. What it sent before is still carried out."""
        self._overtake()
        self.ended = True
        if self._outbox:
            self._outbox.close(clean=clean)
        if not self.broker.failure.done():
            self.resume()

    def dismiss(self, error: Refused, queue: str | None = None) -> None:
        """Close the connection, saying why."""
        log.warning("client_dismissed", client=self.peer.name, address=self.peer.address, reason=str(error))
        self.peer.reply(m.Failure(error, queue=queue))
        self.peer.expel()

    def check_expiry(self) -> None:
        if self._grant and not self.ended and self._grant.expires is not None and self._grant.expires <= time.time():
            self.dismiss(Refused("unauthorized", "The token expired. Renew it with `auth`."))

    def cancel(self, queue: str, error: Refused) -> None:
        """End one subscription, saying why."""
        self.outbox.unsubscribe(queue)
        self.peer.reply(m.Failure(error, queue=queue))

    def recheck(self, queue: "Queue") -> None:
        """End a subscription that the grant no longer covers."""
        try:
            self.grant.check_reading(queue.name, queue.definition.bindings)
        except Refused as error:
            self.cancel(queue.name, error)

    def authenticate(self, token: str) -> None:
        self._grant = self.peer.authenticate(token)
        for subscription in list(self._outbox.subscriptions.values()) if self._outbox else ():
            self.recheck(subscription.queue)

    def ok(self, ref: m.Ref, content: object = None) -> None:
        if ref is not None:
            self.peer.reply(m.Ok(content, ref))

    def _overtake(self) -> None:
        if self._backlog and self._backlog_has_acks:
            backlog, self._backlog, self._backlog_has_acks = self._backlog, deque(), False
            for request in backlog:
                handle: Callable[[m.Request], None]
                handle = self._start if isinstance(request, m.Ack | m.Nack) else self._backlog.append
                handle(request)

    def _start(self, request: m.Request) -> None:
        try:
            waiting = self._carry_out(request)
        except Refused as error:
            self._refuse(request, error)
            return
        if waiting:
            self._waiting_on = request
            # A task that is cancelled before it starts would leave the coroutine open.
            self.broker.spawn(self._finish(request, waiting)).add_done_callback(lambda _: waiting.close())

    async def _finish(self, request: m.Request, waiting: Waiting) -> None:
        try:
            await waiting
        except Refused as error:
            self._refuse(request, error)
        self._waiting_on = None
        self.resume()

    def _refuse(self, request: m.Request, error: Refused) -> None:
        for ref in (isinstance(request, m.Publish) and request.refs) or [request.ref]:
            self.peer.reply(m.Failure(error, ref))

    def _carry_out(self, request: m.Request) -> Waiting | None:
        match request:
            case m.Publish():
                return self._publish(request)
            case m.Failure():
                self.peer.reply(request)
                return None
            case m.Command():
                return commands.run(self, request)
        self.grant  # noqa: B018 - refuses a caller who has none
        match request:
            case m.Ack():
                self.outbox.ack(request.queue, request.spans)
            case m.Nack():
                self.outbox.nack(request)
            case m.Unsubscribe():
                for name in request.queues:
                    self.outbox.unsubscribe(name)
            case m.Subscribe():
                return subscribe(self, request)
        self.ok(request.ref)
        return None

    def _publish(self, publish: m.Publish) -> Waiting | None:
        grant, config = self.grant, self.broker.config
        # Sizes first: matching a key against a grant takes time, and the key is kept.
        check_name("an exchange's name", publish.exchange, config)
        refusals = find_invalid(publish.batch, config)
        refusals |= grant.find_forbidden(publish, refusals)
        self.broker.registry.exchange(publish.exchange)
        self.unconfirmed += 1
        return self.broker.intake.publish(Receipt(publish, refusals, self._confirm))

    def _confirm(self, publish: m.Publish, confirm: m.Confirm) -> None:
        self.unconfirmed -= 1
        self.peer.reply(confirm)
        if confirm.refs and 0 in confirm.routed and time.monotonic() - self._warned_unroutable_at >= 1:
            for index, (ref, routed) in enumerate(zip(confirm.refs, confirm.routed)):
                if ref is None and not routed and index not in confirm.refusals:
                    self._warned_unroutable_at = time.monotonic()
                    fate = "dropped" if self.broker.config.unroutable == "drop" else "put in `dead-letter`"
                    reason = f"No queue is bound to the key {publish.batch.keys[index]!r}, so the message was {fate}."
                    self.peer.reply(m.Failure(Refused("unroutable", f"{reason} Subscribe or declare first.")))
                    break
