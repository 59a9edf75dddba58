"""The requests that wait for their replies. An address is random, and is good for one reply."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from os import urandom

from hanmq.broker.runtime import Alarm, Runtime
from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused

Caller = Callable[[m.Ok | m.Failure], None]

_ADDRESS_DIGITS = 32
_REQUEST_COST = 600


class Replies:
    def __init__(self, runtime: Runtime, limit: int) -> None:
        """`limit` is how much the requests that wait may weigh together."""
        self._runtime, self._limit, self._weight = runtime, limit, 0
        self._waiting: dict[str, tuple[Caller, m.Ref, float, int]] = {}
        self._by_caller: dict[Caller, set[str]] = {}
        self._deadlines: list[tuple[float, str]] = []
        self._alarm = Alarm(runtime, self._time_out)

    def expect(self, caller: Caller, refs: list[m.Ref], ttls: list[float], weight: int) -> list[str]:
        """An address for each."""
        if self._weight > self._limit:
            what = f"Requests that wait for replies may take {self._limit} bytes (a quarter of max_memory)"
            raise Refused("limit_reached", f"{what}. Wait for some, or start more workers.")
        digits, tick = urandom(_ADDRESS_DIGITS // 2 * len(refs)).hex(), self._runtime.tick()
        addresses = [digits[at : at + _ADDRESS_DIGITS] for at in range(0, len(digits), _ADDRESS_DIGITS)]
        if len(self._deadlines) > 2 * len(self._waiting) + 1024:
            self._deadlines = [entry for entry in self._deadlines if entry[1] in self._waiting]
            heapify(self._deadlines)
        each = weight // len(refs) + _REQUEST_COST
        for address, ref, ttl in zip(addresses, refs, ttls):
            self._waiting[address] = caller, ref, ttl, each
            heappush(self._deadlines, (tick + ttl, address))
        self._weight += each * len(refs)
        self._by_caller.setdefault(caller, set()).update(addresses)
        self._alarm.set(self._deadlines[0][0])
        return addresses

    def reply(self, answer: m.Answer) -> None:
        """One that nobody waits for is dropped."""
        if answer.error is not None:
            self.refuse(answer.address, Refused("failed", answer.error))
        elif answer.address in self._waiting:
            caller, ref = self._take(answer.address)
            caller(m.Ok(answer.content, ref, "", answer.encoding))

    def refuse(self, address: str, error: Refused) -> None:
        if address in self._waiting:
            caller, ref = self._take(address)
            caller(m.Failure(error, ref))

    def forget(self, caller: Caller) -> None:
        for address in list(self._by_caller.get(caller, ())):
            self._take(address)

    def _take(self, address: str) -> tuple[Caller, m.Ref]:
        caller, ref, _, weight = self._waiting.pop(address)
        self._weight -= weight
        (own := self._by_caller[caller]).remove(address)
        if not own:
            del self._by_caller[caller]
        return caller, ref

    def _time_out(self) -> None:
        for _ in range(1024):
            if not self._deadlines or self._deadlines[0][0] > self._runtime.tick():
                break
            if (address := heappop(self._deadlines)[1]) in self._waiting:
                doubt = "Is a worker running, and does it reply, as `on_request` does? An ack is no reply."
                reason = f"No reply came within {self._waiting[address][2]:g} s. {doubt}"
                self.refuse(address, Refused("timeout", reason))
        if self._deadlines:
            self._alarm.set(self._deadlines[0][0])
