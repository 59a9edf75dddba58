"""The exchanges, the bindings between them, and the queues that a message reaches through them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from hanmq.broker.persist.journal import Journal
from hanmq.broker.persist.records import DEFINITION, ExchangeDefinition, Onward, key_of
from hanmq.broker.queues.queue import Queue
from hanmq.broker.topology.shares import NOWHERE, Route
from hanmq.config import Config
from hanmq.core.routing.exchanges import EXCHANGES, Exchange, NameExchange
from hanmq.protocol.batch import Batch
from hanmq.protocol.bindings import BY_NAME, DEFAULT_EXCHANGE, Kind
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import check_new_name
from hanmq.protocol.terms import ExchangeTerms

MOST_ONWARD = 1000
"""A message may be taken through all of them."""

_ALWAYS: dict[str, Kind] = {
    DEFAULT_EXCHANGE: "topic", "amq.direct": "direct", "amq.fanout": "fanout", "amq.headers": "headers",
    "amq.match": "headers",
}  # fmt: skip
_MOST_ALTERNATES = 16


class Exchanges:
    def __init__(
        self, config: Config, journal: Journal, stored: Mapping[int, ExchangeDefinition | Onward],
        queue_named: Callable[[str], Queue | None],
    ) -> None:  # fmt: skip
        self._config, self._journal = config, journal
        self.by_name = NameExchange(queue_named)
        self._all: dict[str, Exchange[Queue]] = {name: EXCHANGES[kind]() for name, kind in _ALWAYS.items()}
        self._all[BY_NAME] = self.by_name
        self.terms: dict[str, ExchangeTerms] = {}
        """Of those that were declared over AMQP."""
        self.bindings: Counter[str] = Counter()
        """How many lead away from each."""
        self._numbers: dict[str | Onward, int] = {}
        self._onward: dict[Onward, None] = {}
        self._routers: dict[str, Exchange[str]] = {}
        """For each that has bindings to other exchanges."""
        for number, definition in sorted(stored.items(), key=lambda item: isinstance(item[1], Onward)):
            if isinstance(definition, Onward):
                self._add_onward(definition, number)
            else:
                self._add(definition, number)

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def __getitem__(self, name: str) -> Exchange[Queue]:
        if name not in self._all:
            raise Refused("not_found", f"There is no exchange {name!r}. Declare it first.")
        return self._all[name]

    def __iter__(self) -> Iterator[str]:
        """Those that always exist for AMQP's sake are left out while nothing is bound to them."""
        return iter([name for name in self._all if not name or name in self._numbers or self.bindings[name]])

    def is_declared(self, name: str) -> bool:
        return name in self._numbers

    def declare(self, name: str, kind: Kind | None, terms: ExchangeTerms | None = None) -> None:
        if name in self._all:
            if kind and kind != (present := self._all[name].kind):
                raise Refused("conflict", f"The exchange {name!r} is a {present} exchange. Delete it first.")
            return
        check_new_name("an exchange's name", name, self._config)
        if len(self._numbers) - len(self._onward) >= (limit := self._config.max_queues):
            raise Refused("limit_reached", f"The broker may have {limit} exchanges (max_queues). Delete some.")
        self._add(definition := ExchangeDefinition(name, kind or "topic", terms), number := self._journal.next_number())
        self._journal.define(key_of(DEFINITION, number), definition, added=1)

    def keep(self, name: str) -> None:
        """An admin has declared it too, so it no longer goes by itself."""
        if (terms := self.terms.get(name)) and (terms.auto_delete or not terms.durable):
            self.terms[name] = terms = replace(terms, durable=True, auto_delete=False)
            definition = ExchangeDefinition(name, self._all[name].kind, terms)
            self._journal.define(key_of(DEFINITION, self._numbers[name]), definition, added=0)

    def delete(self, name: str) -> None:
        """No queue is bound to it any more."""
        going = [name]
        while going:
            if (name := going.pop()) not in self._numbers:
                continue
            for onward in [one for one in self._onward if name in (one.destination, one.binding.exchange)]:
                self._remove_onward(onward)
                going += filter(self._is_left_over, {onward.binding.exchange} - {name})
            del self._all[name], self.bindings[name]
            self.terms.pop(name, None)
            self._journal.define(key_of(DEFINITION, self._numbers.pop(name)), None, added=-1)

    def count_binding(self, name: str, change: int) -> None:
        self.bindings[name] += change
        if self._is_left_over(name):
            self.delete(name)

    # Bindings between exchanges.

    def onward_from(self, name: str) -> list[Onward]:
        return [one for one in self._onward if one.binding.exchange == name] if name in self._routers else []

    def bind(self, onward: Onward) -> None:
        if onward not in self._onward:
            if len(self._onward) >= MOST_ONWARD:
                raise Refused("limit_reached", f"The broker may have {MOST_ONWARD} bindings between exchanges.")
            self._add_onward(onward, number := self._journal.next_number())
            self._journal.define(key_of(DEFINITION, number), onward, added=1)

    def unbind(self, onward: Onward) -> None:
        if onward in self._onward:
            self._remove_onward(onward)
            self.count_binding(onward.binding.exchange, 0)

    # Routing.

    def check_entrance(self, name: str) -> None:
        """Refuse unless a client may publish there."""
        if self[name] and name in self.terms and self.terms[name].internal:
            raise Refused("forbidden", f"The exchange {name!r} is internal: only other exchanges may pass it messages.")

    def reach(self, name: str) -> int:
        """About how many more exchanges a message may pass through."""
        leads_on = name in self._routers or (name in self.terms and self.terms[name].alternate is not None)
        return 1 + len(self._onward) if leads_on else 0

    def route(self, name: str, batch: Batch, copies: Sequence[str] = ()) -> list[Route]:
        """`copies` are further keys for every message."""
        if not (copies or self.reach(name)):
            return self[name].route(batch)
        messages = list(zip(batch.keys, batch.all_headers()))
        routes = {(key, headers): self._walk(name, [key, *copies], headers) for key, headers in set(messages)}
        return list(map(routes.__getitem__, messages))

    def _walk(self, name: str, keys: list[str], headers: bytes) -> Route:
        message = Batch(keys, [], b"", None, [headers])
        queues, seen, ahead, alternates = set[Queue](), {name}, [name], _MOST_ALTERNATES
        while ahead:
            name = ahead.pop()
            queues |= (own := NOWHERE.union(*set(self[name].route(message))))
            onward = set[str]().union(*self._routers[name].route(message)) if name in self._routers else set()
            if not (own or onward) and name in self.terms and (other := self.terms[name].alternate) in self._all:
                onward, alternates = {other or ""} if alternates else set(), max(0, alternates - 1)
            ahead += onward - seen
            seen |= onward
        return frozenset(queues)

    def _add(self, definition: ExchangeDefinition, number: int) -> None:
        self._all[definition.name], self._numbers[definition.name] = EXCHANGES[definition.kind](), number
        if definition.terms:
            self.terms[definition.name] = definition.terms

    def _add_onward(self, onward: Onward, number: int) -> None:
        source = onward.binding.exchange
        self._routers.setdefault(source, EXCHANGES[self[source].kind]()).bind(onward.binding, onward.destination)
        self._onward[onward], self._numbers[onward] = None, number
        self.bindings[source] += 1

    def _remove_onward(self, onward: Onward) -> None:
        source = onward.binding.exchange
        self._routers[source].unbind(onward.binding, onward.destination)
        del self._onward[onward]
        self.bindings[source] -= 1
        if not self.onward_from(source):
            del self._routers[source]
        self._journal.define(key_of(DEFINITION, self._numbers.pop(onward)), None, added=-1)

    def _is_left_over(self, name: str) -> bool:
        return not self.bindings[name] and name in self.terms and self.terms[name].auto_delete
