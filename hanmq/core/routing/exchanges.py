"""The kinds of exchange. Each gives, for every message of a batch, the set of its queues."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

from hanmq.core.routing.topics import TopicTree, alternatives
from hanmq.protocol.batch import Batch
from hanmq.protocol.bindings import Binding, Kind, comparable
from hanmq.protocol.content import decode_json
from hanmq.protocol.errors import Refused

_CACHE_BYTES = 8 * 2**20


class Memo(dict[Any, Any]):
    """A function's results, looked up at the speed of a dict, and dropped when they grow too large.

    Equal results are one object, so comparing them costs nothing.
    """

    def __init__(self, compute: Callable[[Any], Any], cost: Callable[[Any, Any], int]) -> None:
        self._compute, self._cost, self._spent = compute, cost, 0
        self._results: dict[Any, Any] = {}

    def __missing__(self, key: Hashable) -> Any:
        value = self._compute(key)
        if self._spent > _CACHE_BYTES:
            self.clear()
        self._spent += self._cost(key, value)
        self[key] = value = self._results.setdefault(value, value)
        return value

    def clear(self) -> None:
        super().clear()
        self._results.clear()
        self._spent = 0


def cost_of_key(key: str | bytes, _: object) -> int:
    return 100 + len(key)


def _cost_of_route(key: Any, route: frozenset[object]) -> int:
    return 300 + len(key) + 50 * len(route)


class Exchange[Target]:
    kind: ClassVar[Kind]

    def __init__(self) -> None:
        self._routes = Memo(self._match, _cost_of_route)

    def normalised(self, binding: Binding) -> list[Binding]:
        """The bindings that a written one stands for here. Only these may be bound."""
        if binding.headers:
            raise Refused("bad_frame", f"A {self.kind} exchange binds by `key`, not by `headers`.")
        return [Binding(binding.exchange, binding.key)]

    def bind(self, binding: Binding, target: Target) -> None:
        self._routes.clear()
        self._add(binding, target)

    def unbind(self, binding: Binding, target: Target) -> None:
        self._routes.clear()
        self._remove(binding, target)

    def route(self, batch: Batch) -> list[frozenset[Target]]:
        return list(map(self._routes.__getitem__, batch.keys))

    def _add(self, binding: Binding, target: Target) -> None:
        raise NotImplementedError

    def _remove(self, binding: Binding, target: Target) -> None:
        raise NotImplementedError

    def _match(self, key: Any) -> frozenset[Target]:
        raise NotImplementedError


class TopicExchange[Target](Exchange[Target]):
    kind = "topic"

    def __init__(self) -> None:
        super().__init__()
        self._tree: TopicTree[Target] = TopicTree()

    def normalised(self, binding: Binding) -> list[Binding]:
        [whole] = super().normalised(binding)
        return [whole._replace(key=pattern) for pattern in alternatives(whole.key)]

    def _add(self, binding: Binding, target: Target) -> None:
        self._tree.add(binding.key, target)

    def _remove(self, binding: Binding, target: Target) -> None:
        self._tree.remove(binding.key, target)

    def _match(self, key: str) -> frozenset[Target]:
        return frozenset().union(*[node.targets for node in self._tree.match(key)])


class DirectExchange[Target](Exchange[Target]):
    kind: ClassVar[Kind] = "direct"

    def __init__(self) -> None:
        super().__init__()
        self._targets: dict[str, set[tuple[str, Target]]] = {}

    def _add(self, binding: Binding, target: Target) -> None:
        self._targets.setdefault(self._heeded(binding.key), set()).add((binding.key, target))

    def _remove(self, binding: Binding, target: Target) -> None:
        _discard(self._targets, self._heeded(binding.key), (binding.key, target))

    def _match(self, key: str) -> frozenset[Target]:
        return frozenset([target for _, target in self._targets.get(key, ())])

    def _heeded(self, key: str) -> str:
        return key


class FanoutExchange[Target](DirectExchange[Target]):
    """A direct exchange in which every key is the empty one."""

    kind = "fanout"

    def normalised(self, binding: Binding) -> list[Binding]:
        return super().normalised(binding._replace(key=""))

    def route(self, batch: Batch) -> list[frozenset[Target]]:
        return [self._routes[""]] * len(batch)

    def _heeded(self, key: str) -> str:
        return ""


class NameExchange[Target](Exchange[Target]):
    """Takes a key as the name of its one target."""

    kind = "direct"

    def __init__(self, look_up: Callable[[str], Target | None]) -> None:
        super().__init__()
        self._look_up = look_up

    def names_changed(self) -> None:
        self._routes.clear()

    def normalised(self, binding: Binding) -> list[Binding]:
        raise Refused("forbidden", "This exchange leads to every queue by its name, and takes no bindings.")

    def _match(self, key: str) -> frozenset[Target]:
        return frozenset(filter(None, [self._look_up(key)]))


class HeadersExchange[Target](Exchange[Target]):
    """As in RabbitMQ, a binding ignores names that start with `x-`, and null asks only for presence."""

    kind = "headers"
    _ALWAYS = ("x-", "")  # no binding can name it, and every message is taken to have it

    def __init__(self) -> None:
        super().__init__()
        self._by_header: dict[tuple[str, str], set[tuple[Binding, Target]]] = {}

    def normalised(self, binding: Binding) -> list[Binding]:
        if binding.key:
            raise Refused("bad_frame", "A headers exchange binds by `headers`, not by `key`.")
        return [binding._replace(headers=tuple(h for h in binding.headers if not h[0].startswith("x-")))]

    def route(self, batch: Batch) -> list[frozenset[Target]]:
        return list(map(self._routes.__getitem__, batch.all_headers()))

    def _wanted(self, binding: Binding) -> tuple[tuple[str, str], ...]:
        return binding.headers or ((self._ALWAYS,) if binding.match == "all" else ())

    def _add(self, binding: Binding, target: Target) -> None:
        for header in self._wanted(binding):
            self._by_header.setdefault(header, set()).add((binding, target))

    def _remove(self, binding: Binding, target: Target) -> None:
        for header in self._wanted(binding):
            _discard(self._by_header, header, (binding, target))

    def _match(self, key: bytes) -> frozenset[Target]:
        present = {self._ALWAYS}
        for name, value in decode_json(key or b"{}").items():
            present |= {(name, comparable(value)), (name, "null")}
        hits = Counter(entry for header in present for entry in self._by_header.get(header, ()))
        return frozenset(
            target
            for (binding, target), count in hits.items()
            if binding.match == "any" or count >= len(binding.headers)
        )


def _discard(index: dict[Any, set[Any]], key: Hashable, member: Hashable) -> None:
    index[key].remove(member)
    if not index[key]:
        del index[key]


EXCHANGES: dict[Kind, type[Exchange[Any]]] = {
    exchange.kind: exchange for exchange in (TopicExchange, DirectExchange, FanoutExchange, HeadersExchange)
}
