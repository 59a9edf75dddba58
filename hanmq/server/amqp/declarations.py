"""A channel's methods on exchanges and queues."""

from contextlib import suppress
from typing import Any

from hanmq.broker import api
from hanmq.protocol.amqp import methods as m
from hanmq.protocol.amqp.arguments import binding_of, exchange_terms, queue_terms
from hanmq.protocol.amqp.errors import Fault, Reply
from hanmq.protocol.amqp.properties import DIRECT_REPLY
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.terms import own_name
from hanmq.server.amqp.link import Link

Table = dict[str, Any]


class Declarations:
    def __init__(self, link: Link, declarer: api.Declarer, channel: api.Channel, number: int) -> None:
        self._link, self._declarer, self._channel, self._number = link, declarer, channel, number
        self._last_queue = ""

    def named(self, queue: str) -> str:
        """The empty name stands for the queue that the channel declared last."""
        if not (queue or self._last_queue):
            raise Fault(Reply.NOT_FOUND, "no previously declared queue")
        return queue or self._last_queue

    async def declare_exchange(
        self, name: str, kind: str, passive: bool, durable: bool, auto_delete: bool, internal: bool, no_wait: bool,
        arguments: Table,
    ) -> None:  # fmt: skip
        if passive:
            self._declarer.look_at_exchange(own_name(name))
        else:
            terms = exchange_terms(kind, durable, auto_delete, internal, arguments)
            await self._declarer.declare_exchange(own_name(name), *terms)
        self._answer(no_wait, m.EXCHANGE_DECLARE_OK)

    async def delete_exchange(self, name: str, if_unused: bool, no_wait: bool) -> None:
        await self._declarer.delete_exchange(own_name(name), if_unused=if_unused)
        self._answer(no_wait, m.EXCHANGE_DELETE_OK)

    async def bind_exchange(self, destination: str, source: str, key: str, no_wait: bool, arguments: Table) -> None:
        if source:
            self._declarer.kind_of(own_name(destination))
        await self._declarer.bind_exchange(own_name(destination), self._binding(source, key, arguments))
        self._answer(no_wait, m.EXCHANGE_BIND_OK)

    async def unbind_exchange(self, destination: str, source: str, key: str, no_wait: bool, arguments: Table) -> None:
        if binding := self._if_possible(source, key, arguments):
            await self._declarer.unbind_exchange(own_name(destination), binding)
        self._answer(no_wait, m.EXCHANGE_UNBIND_OK)

    async def declare_queue(
        self, name: str, passive: bool, durable: bool, exclusive: bool, auto_delete: bool, no_wait: bool,
        arguments: Table,
    ) -> None:  # fmt: skip
        if f"{name}.".startswith(f"{DIRECT_REPLY}."):
            if name != DIRECT_REPLY and not self._channel.is_address(name.removeprefix(f"{DIRECT_REPLY}.")):
                raise Fault(Reply.NOT_FOUND, f"no queue '{name}' in vhost '/'")
            self._answer(no_wait, m.QUEUE_DECLARE_OK, name, 0, 1)
            return
        if passive:
            tally = await self._declarer.look_at_queue(self.named(name))
        else:
            tally = await self._declarer.declare_queue(name, queue_terms(durable, exclusive, auto_delete, arguments))
        self._last_queue = tally.queue
        self._answer(no_wait, m.QUEUE_DECLARE_OK, *tally)

    async def bind_queue(self, queue: str, exchange: str, key: str, no_wait: bool, arguments: Table) -> None:
        key = key if queue or key else self.named(queue)
        if exchange:
            self._declarer.check_exists(self.named(queue))
        await self._declarer.bind(self.named(queue), self._binding(exchange, key, arguments))
        self._answer(no_wait, m.QUEUE_BIND_OK)

    async def unbind_queue(self, queue: str, exchange: str, key: str, arguments: Table) -> None:
        key = key if queue or key else self.named(queue)
        if binding := self._if_possible(exchange, key, arguments):
            await self._declarer.unbind(self.named(queue), binding)
        self._answer(False, m.QUEUE_UNBIND_OK)

    async def purge_queue(self, queue: str, no_wait: bool) -> None:
        self._answer(no_wait, m.QUEUE_PURGE_OK, min(await self._declarer.purge(self.named(queue)), 2**32 - 1))

    async def delete_queue(self, queue: str, if_unused: bool, if_empty: bool, no_wait: bool) -> None:
        count = await self._declarer.delete_queue(self.named(queue), if_unused=if_unused, if_empty=if_empty)
        self._answer(no_wait, m.QUEUE_DELETE_OK, count)

    def _binding(self, exchange: str, key: str, arguments: Table) -> Binding:
        return binding_of(own_name(exchange), self._declarer.kind_of(own_name(exchange)), key, arguments)

    def _if_possible(self, exchange: str, key: str, arguments: Table) -> Binding | None:
        """To remove one that cannot exist is no fault."""
        with suppress(Fault, Refused):
            return self._binding(exchange, key, arguments)
        return None

    def _answer(self, no_wait: bool, method: m.Method, *values: object) -> None:
        if not no_wait:
            self._link.write(method.frame(self._number, *values))
