"""What a caller may do. A grant's patterns cover keys, queue names and bindings word by word."""

from collections.abc import Iterable

from hanmq.core.exchanges import Memo, cost_of_key
from hanmq.core.settings import DEAD_LETTER
from hanmq.core.topics import TopicTree, alternatives
from hanmq.protocol.bindings import DEFAULT_EXCHANGE, Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.messages import Publish


def tree_of(patterns: Iterable[str]) -> TopicTree[None]:
    tree: TopicTree[None] = TopicTree()
    for pattern in patterns:
        for part in alternatives(pattern):
            tree.add(part, None)
    return tree


class Grant:
    def __init__(
        self,
        user: str,
        *,
        publish: Iterable[str] = (),
        subscribe: Iterable[str] = (),
        exchanges: Iterable[str] = (),
        admin: bool = False,
        expires: float | None = None,
    ) -> None:
        self.user, self.admin, self.expires = user, admin, expires
        publishable = tree_of(publish)
        self._may_publish = Memo(lambda key: bool(publishable.match(key)), cost_of_key)
        self._subscribe = tree_of(subscribe)
        self._reads_dead_letters = DEAD_LETTER in subscribe
        self._exchanges = frozenset(exchanges)

    def check_admin(self, what: str) -> None:
        if not self.admin:
            raise self._forbidden(f"use {what}, which is for admins")

    def find_forbidden(self, publish: Publish) -> dict[int, Refused]:
        """Why each message that may not be published is refused, by its position."""
        if self.admin:
            return {}
        if publish.exchange != DEFAULT_EXCHANGE:
            self._check_exchange(publish.exchange)
            return {}
        keys, allowed = publish.batch.keys, self._may_publish
        if all(map(allowed.__getitem__, set(keys))):
            return {}
        return {i: self._forbidden(f"publish to the key {key!r}") for i, key in enumerate(keys) if not allowed[key]}

    def check_subscribe(self, queue: str, bindings: Iterable[Binding]) -> None:
        """`bindings` are those of the queue's that no admin gave it."""
        if self.admin:
            return
        if not (self._reads_dead_letters if queue == DEAD_LETTER else self._covers(queue)):
            raise self._forbidden(f"subscribe to the queue {queue!r}")
        for binding in bindings:
            if binding.exchange != DEFAULT_EXCHANGE:
                self._check_exchange(binding.exchange)
            elif not self._covers(binding.key):
                raise self._forbidden(f"read the queue {queue!r} with the binding {binding.key!r}")

    def _covers(self, pattern: str) -> bool:
        return all(self._subscribe.match(part, is_pattern=True) for part in alternatives(pattern))

    def _check_exchange(self, exchange: str) -> None:
        if exchange not in self._exchanges:
            raise self._forbidden(f"use the exchange {exchange!r}")

    def _forbidden(self, action: str) -> Refused:
        return Refused("forbidden", f"The user {self.user!r} may not {action}.")
