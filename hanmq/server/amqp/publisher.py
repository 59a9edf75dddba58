"""A channel's publishes, from their frames until they are a batch. Those that come in a row share one."""

import asyncio
import struct
from collections.abc import Callable
from functools import lru_cache
from math import inf
from typing import Literal

from msgspec.structs import replace

from hanmq.broker import api
from hanmq.protocol.amqp import methods as m
from hanmq.protocol.amqp.errors import Fault, Reply, unmet
from hanmq.protocol.amqp.frames import BASIC_CLASS, BODY, HEADER, METHOD
from hanmq.protocol.amqp.properties import MOST_COPIES, Facts, facts_in, join_properties, split_properties
from hanmq.protocol.batch import BYTES, OVERHEAD, Batch, Extras
from hanmq.protocol.bindings import BY_NAME
from hanmq.protocol.limits import find_invalid, too_large
from hanmq.protocol.messages import Publish
from hanmq.protocol.terms import own_name
from hanmq.server.amqp.flights import REPLIES, Flight, Flights, Ledger
from hanmq.server.amqp.link import Link

_CONTENT_HEAD = struct.Struct("!HHQ")
_FLIGHT_WEIGHT = 1024
_NO_FACTS = facts_in(b"\0\0", 1)

_Way = tuple[str, bool]
"""An exchange, and whether they are replies."""


@lru_cache(4096)
def _read_publish(payload: bytes) -> tuple[_Way, str, bool]:
    exchange, key, mandatory, immediate = m.PUBLISH.read(payload, 0)
    if immediate:
        raise Fault(Reply.NOT_IMPLEMENTED, "immediate=true")
    return (own_name(exchange), own_name(exchange) == BY_NAME and key.startswith(REPLIES)), key, mandatory


class Publisher:
    def __init__(
        self, link: Link, connection: api.Connection, flights: Flights, ledger: Ledger, reply_address: Callable[[], str]
    ) -> None:
        self._link, self._config, self._connection = link, link.config, connection
        self._flights, self._ledger, self._reply_address = flights, ledger, reply_address
        self.expected = METHOD
        """The kind of frame that may come next."""
        self._way: _Way = ("", False)
        self._key, self._mandatory, self._facts, self._size = "", False, _NO_FACTS, 0
        self._parts = bytearray()
        self._gathered: list[tuple[str, bytes, Facts, bool]] = []
        self._uncommitted: list[Flight] = []
        self._unfinished = 0

    def select(self, mode: Literal["confirm", "tx"]) -> None:
        if self._flights.mode not in ("", mode):
            raise unmet(f"cannot switch from {self._flights.mode} to {mode} mode")
        self._flights.mode = mode

    # Frames.

    def begin(self, payload: bytes) -> None:
        way, self._key, self._mandatory = _read_publish(payload)
        if way != self._way:
            self.hand_in()
            self._way = way
        self.expected = HEADER

    def header(self, payload: bytes) -> None:
        class_, _, size = _CONTENT_HEAD.unpack_from(payload) if len(payload) >= 14 else (0, 0, 0)
        if class_ != BASIC_CLASS:
            raise Fault(Reply.UNEXPECTED_FRAME if class_ else Reply.FRAME_ERROR, "expected content header for class 60")
        if size > (limit := self._config.max_content):
            raise too_large("The size of the content", size, "max_content", limit)
        self._facts = facts = facts_in(payload[12:], self._config.max_nesting)
        if facts.unusual:
            self._prepare_for(facts)
        self._size, self.expected = size, BODY
        if not size:
            self.body(b"")

    def body(self, payload: bytes) -> None:
        if (len(payload) != self._size or self._parts) and not (payload := self._whole(payload)):
            return
        self.expected = METHOD
        self._gathered.append((self._key, payload, self._facts, self._mandatory))
        if self._facts.copies:
            self.hand_in()

    def _whole(self, part: bytes) -> bytes:
        """Empty until the last part has come."""
        if len(self._parts) + len(part) > self._size:
            raise Fault(Reply.FRAME_ERROR, f"The body is longer than the {self._size} bytes that its header announced.")
        self._hold(len(part))
        self._parts += part
        if len(self._parts) < self._size:
            return b""
        body, self._parts = bytes(self._parts), bytearray()
        self._hold(-len(body))
        return body

    def _prepare_for(self, facts: Facts) -> None:
        grant = self._connection.grant()
        # Anyone can give any login, so only an admin's is believed.
        if facts.user not in (None, grant.user.encode(), self._link.login.encode() if grant.admin else None):
            user = self._link.login if grant.admin else grant.user
            raise unmet(f"user_id property set to {facts.user!r} but authenticated user was '{user}'")
        if facts.wants_direct_reply:
            fields = split_properties(facts.properties) | {"reply_to": self._reply_address().encode()}
            self._facts = replace(facts, properties=join_properties(fields))
        if len(facts.copies) > MOST_COPIES:
            raise too_large("The number of keys in CC and BCC", len(facts.copies), "a fixed limit", MOST_COPIES)
        if facts.copies:
            self.hand_in()

    # Batches.

    def hand_in(self) -> None:
        if not self._gathered:
            return
        gathered, self._gathered, exchange = self._gathered, [], self._way[0]
        keys, bodies, facts, mandatory = map(list, zip(*gathered))
        batch = self._batch(keys, bodies, facts, delays=self._connection.declarer.entrance_delays(exchange))
        weight = _FLIGHT_WEIGHT + batch.measure()[1] + sum([OVERHEAD + len(key) for key in facts[0].copies])
        flight = Flight(Publish(batch, exchange, via="amqp", copies=facts[0].copies), mandatory, weight)
        if self._flights.mode == "tx":
            self._hold(weight)
            self._uncommitted.append(flight)
        else:
            self._flights.launch(flight)

    def _batch(self, keys: list[str], bodies: list[bytes], facts: list[Facts], *, delays: bool) -> Batch:
        kinds = bytearray([one.kind for one in facts])
        headers, ttls = [one.headers for one in facts], [one.ttl for one in facts]
        if any(kinds):  # content that is not what it claims to be is still a message
            for index in find_invalid(Batch(keys, bodies, bytes(kinds)), self._config):
                kinds[index] = BYTES
        extras = Extras(ttls if min(ttls) < inf else None, properties=[one.properties for one in facts])
        if delays and any(column := [one.delay for one in facts]):
            extras.delays = column
        return Batch(keys, bodies, bytes(kinds), None, headers if any(headers) else None, b"", extras)

    # Transactions.

    async def commit(self) -> None:
        flights, answered = self._uncommitted, asyncio.Event()
        self.abandon()
        for flight in flights:
            self._flights.launch(flight)
        self._flights.when_answered(answered.set)
        await answered.wait()

    def abandon(self) -> None:
        """Drop what is not whole, or not committed."""
        self._uncommitted, self._parts = [], bytearray()
        self._hold(-self._unfinished)

    def _hold(self, size: int) -> None:
        if size > 0 and (total := self._ledger.unfinished + size) > (
            limit := 2 * max(self._config.max_frame, self._config.max_content)
        ):
            raise too_large("The size of unfinished messages and transactions", total, "twice max_frame", limit)
        self._unfinished += size
        self._ledger.unfinished += size
