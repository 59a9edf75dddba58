"""Each queue's bindings to the exchanges. Every binding is a row of its own in the store."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from hanmq.broker.persist.journal import Journal
from hanmq.broker.persist.records import BINDING, Bound, key_of
from hanmq.broker.queues.queue import Queue
from hanmq.broker.topology.exchanges import Exchanges
from hanmq.config import Config
from hanmq.core.routing.topics import alternatives
from hanmq.core.settings import DEAD_LETTER
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import check_name, too_large


class Link(Struct, gc=False):
    number: int
    by_admin: bool
    routed: bool = False


class Router:
    def __init__(self, config: Config, journal: Journal, exchanges: Exchanges) -> None:
        self._config, self._journal, self.exchanges = config, journal, exchanges
        self._links: dict[Queue, dict[Binding, Link]] = {}
        self.count = 0

    def bound_to(self, exchange: str) -> list[tuple[Queue, Binding]]:
        """For one that is to be deleted."""
        if self.exchanges[exchange] and not self.exchanges.is_declared(exchange):
            raise Refused(
                "conflict", f"The {f'exchange {exchange!r}' if exchange else 'default exchange'} always exists."
            )
        links = self._links.items() if self.exchanges.bindings[exchange] else ()
        return [(queue, one) for queue, own in links for one in own if one.exchange == exchange]

    def delete_exchange(self, name: str) -> None:
        """It may have gone already, with its last binding."""
        for queue, binding in self.bound_to(name) if name in self.exchanges else ():
            self.unbind(queue, [binding])
        self.exchanges.delete(name)

    # Checks, which change nothing.

    def check_sizes(self, name: str, written: Iterable[Binding]) -> None:
        """Before a grant is asked, as matching takes time."""
        check_name("a name", name, self._config)
        for binding in written:
            check_name("an exchange's name", binding.exchange, self._config)
            for pattern in alternatives(binding.key):
                check_name("a pattern", pattern, self._config)

    def resolve(self, name: str, written: Iterable[Binding]) -> list[Binding]:
        """The bindings that written ones stand for, if a queue may have them."""
        bindings = [one for binding in written for one in self.exchanges[binding.exchange].normalised(binding)]
        self.check_bindable(name, bindings)
        return bindings

    def check_bindable(self, name: str, bindings: list[Binding]) -> None:
        if bindings and name == DEAD_LETTER:
            raise Refused("conflict", f"The queue `{DEAD_LETTER}` takes no bindings.")
        for binding in bindings:
            check_name("a pattern", binding.key, self._config)
            if (size := sum(len(n) + len(v) for n, v in binding.headers)) > self._config.max_headers:
                raise too_large("The size of a binding's headers", size, "max_headers", self._config.max_headers)

    def own_bindings(self, name: str) -> list[Binding]:
        """The name as a pattern, and as a key too if `|` makes those differ."""
        return [*dict.fromkeys([*self.resolve(name, [Binding(key=name)]), Binding(key=name)])]

    def count_new(self, queue: Queue | None, bindings: Iterable[Binding]) -> int:
        links = self.links(queue) if queue else {}
        return sum(binding not in links for binding in bindings)

    def check_room(self, new: int) -> None:
        if new and self.count + new > (limit := self._config.max_bindings):
            raise Refused("limit_reached", f"The broker may have {limit} bindings (max_bindings). Unbind some.")

    # A queue's bindings.

    def links(self, queue: Queue) -> Mapping[Binding, Link]:
        return self._links.get(queue, {})

    def given_by_users(self, queue: Queue) -> Iterator[Binding]:
        yield from (binding for binding, link in self.links(queue).items() if not link.by_admin)
        yield from queue.feed.bindings if queue.feed else ()

    def restore(self, queue: Queue, stored: Mapping[Binding, tuple[int, bool]]) -> None:
        self._links[queue] = {binding: Link(*facts) for binding, facts in stored.items()}
        self.count += len(stored)
        self.exchanges.bindings.update(binding.exchange for binding in stored)
        self.set_routed(queue, stored, True)

    def bind(self, queue: Queue, bindings: Mapping[Binding, bool]) -> bool:
        """Each with whether an admin gives it. Returns whether any was new."""
        links = self._links.setdefault(queue, {})
        new = {binding: by_admin for binding, by_admin in bindings.items() if binding not in links}
        for binding, by_admin in new.items():
            self.exchanges[binding.exchange]  # raises if it has been deleted meanwhile
            self.exchanges.count_binding(binding.exchange, 1)
            links[binding] = Link(self._journal.next_number(), by_admin)
            self.count += 1
            self.set_routed(queue, [binding], True)
            self.save(queue, [binding])
        if not all(new.values()):
            for subscriber in queue.subscribers:
                subscriber.check_reading([binding for binding, by_admin in new.items() if not by_admin])
        return bool(new)

    def unbind(self, queue: Queue, bindings: Iterable[Binding]) -> None:
        links = self._links.get(queue, {})
        for binding in bindings:
            if binding in links:
                self.set_routed(queue, [binding], False)
                number, self.count = links.pop(binding).number, self.count - 1
                if not queue.temporary:
                    self._journal.define(key_of(BINDING, number), None, added=-1)
                self.exchanges.count_binding(binding.exchange, -1)
        if not links:
            self._links.pop(queue, None)

    def set_routed(self, queue: Queue, bindings: Iterable[Binding], routed: bool) -> None:
        """A binding that is not routed is kept, and lets nothing in."""
        links = self.links(queue)
        for binding in bindings:
            if (link := links.get(binding)) and link.routed != routed:
                exchange, link.routed = self.exchanges[binding.exchange], routed
                (exchange.bind if routed else exchange.unbind)(binding, queue)

    def save(self, queue: Queue, bindings: Iterable[Binding]) -> None:
        """Store bindings that are not yet stored."""
        for binding in () if queue.temporary else bindings:
            link = self._links[queue][binding]
            bound = Bound(queue.inlet.index.number, binding, link.by_admin)
            self._journal.define(key_of(BINDING, link.number), bound, added=1)
