"""One channel: which of its parts carries out a method, and its closing after a fault."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from hanmq.broker import api
from hanmq.log import log
from hanmq.protocol import messages
from hanmq.protocol.amqp import methods as m
from hanmq.protocol.amqp.errors import Fault, Reply, unmet
from hanmq.protocol.errors import Refused
from hanmq.server.amqp.consumers import Consumers
from hanmq.server.amqp.declarations import Declarations
from hanmq.server.amqp.flights import Flights, Ledger
from hanmq.server.amqp.link import Link
from hanmq.server.amqp.publisher import Publisher

Waiting = Coroutine[None, None, None] | None


class Channel:
    protocol = "amqp"

    def __init__(self, link: Link, connection: api.Connection, ledger: Ledger, number: int) -> None:
        self._link, self._connection, self._number = link, connection, number
        self.name, self.address, self.flush = link.name, link.address, link.flush
        self._channel = channel = connection.channel(self)
        self.declarations = Declarations(link, connection.declarer, channel, number)
        self.consumers = Consumers(link, connection, channel, number, self.declarations.named)
        self._flights = Flights(link, connection, channel, number, ledger, self.fail)
        self.publisher = Publisher(link, connection, self._flights, ledger, self.consumers.reply_address)
        self.deliver, self.cancelled = self.consumers.deliver, self.consumers.cancelled
        self.fault: Fault | None = None
        """It is closing, and takes only the frames of that."""
        self._released = False

    @property
    def can_wait(self) -> bool:
        """Whether all that it has gathered is publishes that will get no answer."""
        return not (self._flights.mode or self.consumers.acked)

    def carry_out(self, method: m.Method, arguments: list[Any]) -> Waiting:
        if method not in _HANDLERS:
            reply = Reply.CHANNEL_ERROR if method.name.startswith("connection") else Reply.COMMAND_INVALID
            raise Fault(reply, f"A client cannot send {method.name} on channel {self._number}.")
        part, handler = _HANDLERS[method]
        return handler(getattr(self, part) if part else self, *arguments)

    def fail(self, fault: Fault, cause: bytes) -> None:
        """The client is told once what it published before has been answered."""
        if not self.fault:
            self.fault = fault
            if fault.reply == Reply.ACCESS_REFUSED:
                log.warning("client_refused", client=self.name, address=self.address, reason=str(fault))
            for hand_in in (self.publisher.hand_in, self.consumers.hand_in):
                with suppress(Fault, Refused):
                    hand_in()
            self.release()
            self._flights.when_answered(
                lambda: self._link.write(m.CHANNEL_CLOSE.frame(self._number, *m.closing(fault, cause)))
            )

    def release(self) -> None:
        """What it holds goes back."""
        if not self._released:
            self._released = True
            self.publisher.abandon()
            self.consumers.close()
            self._connection.close_channel(self._channel)

    # From the broker.

    @property
    def writable(self) -> bool:
        return self._link.writable

    def confirm(self, publish: messages.Publish, confirm: messages.Confirm) -> None:
        self._flights.confirmed(confirm)

    def dismiss(self, error: Refused, queue: str | None = None) -> None:
        self._connection.peer.dismiss(error, queue)

    def answer(self, reply: object) -> None:
        """It makes no requests: its replies come by an address."""

    def unblocked(self) -> None:
        """Its session goes by confirms."""

    # Confirms and transactions.

    def _select_confirms(self, no_wait: bool) -> None:
        self.publisher.select("confirm")
        if not no_wait:
            self._link.write(m.CONFIRM_SELECT_OK.frame(self._number))

    def _select_transactions(self) -> None:
        self.publisher.select("tx")
        self.consumers.begin_transactions()
        self._link.write(m.TX_SELECT_OK.frame(self._number))

    async def _commit(self) -> None:
        self._check_transactional()
        await self.publisher.commit()
        if not self.fault:
            if self.consumers.commit() and not await self._connection.sync():
                raise unmet("partial tx completion: the disk is full. The acks are stored once there is room.")
            self._link.write(m.TX_COMMIT_OK.frame(self._number))

    def _roll_back(self) -> None:
        self._check_transactional()
        self.publisher.abandon()
        self.consumers.roll_back()
        self._link.write(m.TX_ROLLBACK_OK.frame(self._number))

    def _check_transactional(self) -> None:
        if self._flights.mode != "tx":
            raise unmet("channel is not transactional")


_HANDLERS: dict[m.Method, tuple[str, Callable[..., Waiting]]] = {
    m.EXCHANGE_DECLARE: ("declarations", Declarations.declare_exchange),
    m.EXCHANGE_DELETE: ("declarations", Declarations.delete_exchange),
    m.EXCHANGE_BIND: ("declarations", Declarations.bind_exchange),
    m.EXCHANGE_UNBIND: ("declarations", Declarations.unbind_exchange),
    m.QUEUE_DECLARE: ("declarations", Declarations.declare_queue),
    m.QUEUE_BIND: ("declarations", Declarations.bind_queue),
    m.QUEUE_UNBIND: ("declarations", Declarations.unbind_queue),
    m.QUEUE_PURGE: ("declarations", Declarations.purge_queue),
    m.QUEUE_DELETE: ("declarations", Declarations.delete_queue),
    m.CHANNEL_FLOW: ("consumers", Consumers.flow),
    m.QOS: ("consumers", Consumers.qos),
    m.CONSUME: ("consumers", Consumers.consume),
    m.CANCEL: ("consumers", Consumers.cancel),
    m.CANCEL_OK: ("consumers", lambda *_: None),
    m.GET: ("consumers", Consumers.get),
    m.REJECT: ("consumers", Consumers.reject),
    m.NACK: ("consumers", Consumers.nack),
    m.RECOVER: ("consumers", Consumers.recover),
    m.RECOVER_ASYNC: ("consumers", Consumers.give_all_back),
    m.CONFIRM_SELECT: ("", Channel._select_confirms),
    m.TX_SELECT: ("", Channel._select_transactions),
    m.TX_COMMIT: ("", Channel._commit),
    m.TX_ROLLBACK: ("", Channel._roll_back),
}
