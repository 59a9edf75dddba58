"""A channel's publishes from the intake on. They are answered in order, and none vanishes.

One that cannot be stored is nacked. With no confirms it is tried again, and the connection is blocked meanwhile.
"""

from collections import OrderedDict
from collections.abc import Callable
from itertools import count
from math import inf
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hanmq.broker import api
from hanmq.protocol.amqp import methods as m
from hanmq.protocol.amqp.deliveries import return_frames
from hanmq.protocol.amqp.errors import Fault, fault_of, unmet
from hanmq.protocol.amqp.properties import DIRECT_REPLY
from hanmq.protocol.bindings import BY_NAME
from hanmq.protocol.errors import NeverFits, Refused, TurnedAway
from hanmq.protocol.messages import Answers, Confirm, Publish
from hanmq.server.amqp.link import Link

REPLIES = f"{DIRECT_REPLY}."
"""Begins the key of a reply."""

_RETRY_DELAY = 0.5
ORPHANED_AFTER = 30.0
"""Then what a client that has gone left held back becomes dead letters."""
_NO_ROOM = ("queue_full", "storage_full", "limit_reached", "unroutable")


class Ledger:
    """What the channels of one connection hold of its messages, in bytes."""

    def __init__(self, link: Link, on_landing: Callable[[], None]) -> None:
        self._link, self.on_landing = link, on_landing
        self.flying = 0
        self.unfinished = 0
        """Parts of messages, and transactions."""
        self.stalled: set[object] = set()

    def set_stalled(self, channel: object, reason: str | None) -> None:
        before = bool(self.stalled)
        (self.stalled.add if reason else self.stalled.discard)(channel)
        self.on_landing()
        if before != bool(self.stalled) and self._link.capabilities.get("connection.blocked"):
            self._link.write(m.CONNECTION_BLOCKED.frame(0, reason) if reason else m.CONNECTION_UNBLOCKED.frame(0))


class Flight(Struct):
    publish: Publish
    mandatory: list[bool]
    weight: int
    confirm: Confirm | None = None
    held_back: bool = False


class Flights:
    def __init__(
        self, link: Link, connection: api.Connection, channel: api.Channel, number: int, ledger: Ledger,
        fail: Callable[[Fault, bytes], None],
    ) -> None:  # fmt: skip
        self._link, self._runtime, self._channel, self._number = link, connection.runtime, channel, number
        self._ledger, self._fail = ledger, fail
        self.mode: Literal["", "confirm", "tx"] = ""
        self._flights: OrderedDict[int, Flight] = OrderedDict()
        self._refs, self._answered = count(), 0
        self._stalled = self._failed = False
        self._alone_since = inf
        self._alarm = api.Alarm(self._runtime, self._try_again)
        self._ack_start = m.ACK.frame(number, 0, False)[:-10]
        self._when_answered: list[Callable[[], None]] = []

    def launch(self, flight: Flight) -> None:
        flight.publish.ref = ref = next(self._refs)
        flight.publish.in_order = not self.mode
        self._flights[ref], flight.held_back = flight, self._stalled
        self._ledger.flying += flight.weight
        if not self._stalled:
            self._send(flight)

    def when_answered(self, callback: Callable[[], None]) -> None:
        if self._flights:
            self._when_answered.append(callback)
        else:
            callback()

    def confirmed(self, confirm: Confirm) -> None:
        flight = self._flights[confirm.ref or 0]
        if confirm.refusals and not self.mode and self._hold_back(flight, confirm):
            return
        flight.confirm = confirm
        if self._stalled:
            self._alarm.set(0)
        acked = self._answered
        while self._flights and (first := next(iter(self._flights.values()))).confirm:
            self._ledger.flying -= self._flights.popitem(last=False)[1].weight
            acked = self._answer(first, first.confirm, acked)
        self._ack_up_to(self._answered, acked)
        self._ledger.on_landing()
        while self._when_answered and not self._flights:
            self._when_answered.pop()()

    def _send(self, flight: Flight) -> None:
        publish, batch = flight.publish, flight.publish.batch
        try:
            if publish.exchange == BY_NAME and batch.keys[0].startswith(REPLIES):
                addresses = [key.removeprefix(REPLIES) for key in batch.keys]
                routed = list(map(int, map(self._channel.is_address, addresses)))
                self._channel.pass_on(Answers(replace(batch, keys=addresses)))
                self.confirmed(Confirm(routed, {}, publish.ref))
            else:
                self._channel.publish(publish)
        except Refused as error:
            self.confirmed(Confirm([0] * len(batch), dict.fromkeys(range(len(batch)), error), publish.ref))

    def _answer(self, flight: Flight, confirm: Confirm, acked: int) -> int:
        """`acked` is the number up to which the client has been answered, and so is the result."""
        first, publish = self._answered + 1, flight.publish
        for index in range(len(confirm.routed)) if confirm.refusals or 0 in confirm.routed else ():
            if (error := confirm.refusals.get(index)) is None:
                if flight.mandatory[index] and not confirm.routed[index]:
                    message = publish.batch.slice(index, index + 1)
                    self._link.write(return_frames(self._number, publish.exchange, message, self._link.frame_max))
            elif self.mode == "confirm" and error.code in _NO_ROOM:
                self._ack_up_to(first + index - 1, acked)
                self._link.write(m.NACK.frame(self._number, acked := first + index, False, False))
            elif self.mode or not isinstance(error, TurnedAway):
                self._ack_up_to(first + index - 1, acked)
                self._failed = True
                fault = (
                    unmet(f"partial tx completion: {error.reason}")
                    if self.mode == "tx" and error.code in _NO_ROOM
                    else fault_of(error)
                )
                self._fail(fault, m.PUBLISH.code)
        self._answered += len(confirm.routed) * (self.mode == "confirm")
        return acked

    def _ack_up_to(self, number: int, acked: int) -> None:
        if number > acked and self.mode == "confirm" and not self._failed:
            self._link.write(b"%b%b%c\xce" % (self._ack_start, number.to_bytes(8), number > acked + 1))

    def _hold_back(self, flight: Flight, confirm: Confirm) -> bool:
        """Keep what found no room, to be tried again. False if there is none, or some other fault."""
        refusals = {index: error for index, error in confirm.refusals.items() if not isinstance(error, TurnedAway)}
        if not refusals or any(
            error.code not in _NO_ROOM or isinstance(error, NeverFits) for error in refusals.values()
        ):
            return False
        if not (self._stalled or self._link.may_hold_back):
            return False
        indices = sorted(refusals)
        self._answer(flight, Confirm(confirm.routed, dict.fromkeys(confirm.refusals, _SET_ASIDE)), 0)
        flight.publish.batch = flight.publish.batch.pick(indices)
        flight.mandatory, flight.held_back = [flight.mandatory[index] for index in indices], True
        self._stalled = True
        self._ledger.set_stalled(self, refusals[indices[0]].reason)
        self._alarm.set(self._runtime.tick() + _RETRY_DELAY)
        return True

    def _try_again(self) -> None:
        """The first that is held back, once none is on its way. Its confirm calls for the next."""
        if self._channel.unconfirmed:
            return
        self._channel.set_bar(None)
        first = next((flight for flight in self._flights.values() if not flight.confirm), None)
        if first is None:
            self._stalled = False
            self._ledger.set_stalled(self, None)
        elif first.held_back:
            self._alone_since = min(self._alone_since, self._runtime.tick()) if self._link.ended else inf
            if self._runtime.tick() - self._alone_since >= ORPHANED_AFTER:
                first.publish.via = "orphaned"
            first.held_back = False
            self._send(first)


_SET_ASIDE = TurnedAway("queue_full", "")
