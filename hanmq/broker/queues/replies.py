"""The requests that wait for their replies. An address is random, and is good for one reply."""

from collections.abc import Callable
from heapq import heapify, heappop, heappush
from itertools import groupby, repeat
from os import urandom

from msgspec import Struct

from hanmq.broker.runtime import Alarm, Runtime
from hanmq.protocol import messages as m
from hanmq.protocol.batch import NO_EXTRAS, Batch
from hanmq.protocol.errors import Refused

Caller = Callable[[m.Replies | m.Failure], None]

_ADDRESS_BYTES = 16
_REQUEST_COST = 600
_TIMEOUTS_AT_ONCE = 1024


class _Asked(Struct, eq=False):
    """Requests that came together, and have one TTL."""

    caller: Caller
    refs: dict[str, m.Ref]
    """By address, of those that still wait."""
    binary: bool
    ttl: float
    each: int


class Replies:
    def __init__(self, runtime: Runtime, limit: int) -> None:
        """`limit` is how much the requests that wait may weigh together."""
        self._runtime, self._limit, self._weight = runtime, limit, 0
        self._waiting: dict[str, _Asked] = {}
        self._by_caller: dict[Caller, set[_Asked]] = {}
        self._deadlines: list[tuple[float, str, _Asked]] = []
        self._alarm = Alarm(runtime, self._time_out)
        self._standing: dict[str, Callable[[Batch], None]] = {}

    def open_address(self, receive: Callable[[Batch], None]) -> str:
        """One that is good for any number of replies, until it is closed."""
        self._standing[address := urandom(_ADDRESS_BYTES).hex()] = receive
        return address

    def close_address(self, address: str) -> None:
        del self._standing[address]

    def is_open(self, address: str) -> bool:
        return address in self._standing or address in self._waiting

    def expect(self, caller: Caller, publish: m.Publish, ttls: list[float]) -> list[str]:
        """An address for each of the first requests, as many as there is room for. The others are refused."""
        each = publish.batch.measure()[1] // len(ttls) + _REQUEST_COST
        count = max(0, min(len(ttls), (self._limit - self._weight) // each + 1))
        if count < len(ttls):
            what = f"Requests that wait for replies may take {self._limit} bytes (a quarter of max_memory)"
            error = Refused("limit_reached", f"{what}. Wait for some, or start more workers.")
            if not count:
                raise error
            for ref in (publish.refs or [])[count:]:
                caller(m.Failure(error, ref))
        if len(self._deadlines) > 2 * len(self._waiting) + 1024:
            self._deadlines = [entry for entry in self._deadlines if entry[2].refs]
            heapify(self._deadlines)
        start, tick = 0, self._runtime.tick()
        addresses = urandom(_ADDRESS_BYTES * count).hex(" ", _ADDRESS_BYTES).split()
        for ttl, run in groupby(ttls[:count]):
            end = start + len(list(run))
            refs = dict(zip(addresses[start:end], (publish.refs or [])[start:end]))
            asked = _Asked(caller, refs, publish.ref is not None, ttl, each)
            self._waiting.update(dict.fromkeys(refs, asked))
            self._by_caller.setdefault(caller, set()).add(asked)
            heappush(self._deadlines, (tick + ttl, addresses[start], asked))
            start = end
        self._weight += each * count
        self._alarm.set(self._deadlines[0][0])
        return addresses

    def reply(self, batch: Batch) -> None:
        """Each key is an address. A reply that nobody waits for is dropped."""
        end = 0
        for asked, run in groupby([*map(self._waiting.pop, batch.keys, repeat(None))]):
            start, end = end, end + len([*run])
            part = batch.slice(start, end)
            if asked:
                refs = [*map(asked.refs.pop, part.keys)]
                self._release(asked, len(refs))
                asked.caller(m.Replies(Batch([""] * len(refs), part.bodies, part.kinds), refs, asked.binary))
            for index, address in () if asked else enumerate(part.keys):
                if address in self._standing:
                    self._standing[address](part.slice(index, index + 1))

    def refuse(self, address: str, error: Refused) -> None:
        if asked := self._waiting.pop(address, None):
            ref = asked.refs.pop(address)
            self._release(asked, 1)
            asked.caller(m.Failure(error, ref))

    def refuse_all(self, requests: Batch, error: Refused) -> None:
        for address in (requests.extras or NO_EXTRAS).reply_tos or ():
            self.refuse(address, error)

    def forget(self, caller: Caller) -> None:
        for asked in self._by_caller.pop(caller, ()):
            self._weight -= asked.each * len(asked.refs)
            while asked.refs:
                del self._waiting[asked.refs.popitem()[0]]

    def _release(self, asked: _Asked, count: int) -> None:
        self._weight -= asked.each * count
        if not asked.refs:
            (own := self._by_caller[asked.caller]).remove(asked)
            if not own:
                del self._by_caller[asked.caller]

    def _time_out(self) -> None:
        for _ in range(_TIMEOUTS_AT_ONCE):
            if not self._deadlines or self._deadlines[0][0] > self._runtime.tick():
                break
            if (asked := self._deadlines[0][2]).refs:
                doubt = "Is a worker running, and does it reply, as `on_request` does? An ack is no reply."
                error = Refused("timeout", f"No reply came within {asked.ttl:g} s. {doubt}")
                self.refuse(next(reversed(asked.refs)), error)
            else:
                heappop(self._deadlines)
        if self._deadlines:
            self._alarm.set(self._deadlines[0][0])
