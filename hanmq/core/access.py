"""What a caller may do. A grant's patterns cover keys, queue names and bindings word by word."""

from collections.abc import Container, Iterable
from copy import copy

from hanmq.core.routing.exchanges import Memo, cost_of_key
from hanmq.core.routing.topics import TopicTree, alternatives
from hanmq.core.settings import DEAD_LETTER
from hanmq.protocol.bindings import BY_NAME, DEFAULT_EXCHANGE, Binding
from hanmq.protocol.errors import Refused

_BY_KEY = (DEFAULT_EXCHANGE, BY_NAME)
"""The exchanges at which a grant goes by the key."""


def tree_of(patterns: Iterable[str]) -> TopicTree[None]:
    tree: TopicTree[None] = TopicTree()
    for pattern in patterns:
        for part in {pattern, *alternatives(pattern)}:
            tree.add(part, None)
    return tree


class Grant:
    def __init__(
        self,
        user: str,
        *,
        publish: Iterable[str] = (),
        subscribe: Iterable[str] = (),
        manage: Iterable[str] = (),
        exchanges: Iterable[str] = (),
        admin: bool = False,
        expires: float | None = None,
        subject: str = "",
        token: str = "",
    ) -> None:
        self.user, self.admin, self.expires = user, admin, expires
        self.token = token
        """To look it up again when the users change."""
        self.subject = subject
        """The `sub` of its JWT, which its messages carry."""
        self._publish = publishable = tree_of(publish)
        self._may_publish = Memo(lambda key: bool(publishable.match(key)), cost_of_key)
        self._subscribe, self._manage = _Names(subscribe), _Names(manage)
        self.exchanges = frozenset(exchanges)
        self._own: Container[str] = ()

    def owning(self, queues: Container[str]) -> Grant:
        """The same, and it may read and manage these whatever their names."""
        grant = copy(self)
        grant._own = queues
        return grant

    def check_admin(self, what: str) -> None:
        if not self.admin:
            raise self.forbidden(f"use {what}, which is for admins")

    def find_forbidden(self, exchange: str, keys: list[str], refused: Container[int]) -> dict[int, Refused]:
        """Why each message that may not be published, and is not refused already, is. By its position."""
        if self.admin:
            return {}
        if exchange not in _BY_KEY:
            if exchange in self.exchanges:
                return {}
            return dict.fromkeys(
                range(len(keys)), self.forbidden(f"use the exchange {exchange!r}", "`exchanges` must name it exactly.")
            )
        allowed = self._may_publish
        if not refused and all(map(allowed.__getitem__, set(keys))):
            return {}
        return {
            index: self.forbidden(f"publish to the key {key!r}")
            for index, key in enumerate(keys)
            if index not in refused and not allowed[key]
        }

    def may_publish(self, key: str) -> bool:
        return self.admin or bool(self._may_publish[key])

    def may_use(self, exchange: str) -> bool:
        return self.admin or exchange in _BY_KEY or exchange in self.exchanges

    def check_sending(self, exchange: str, key: str | None) -> None:
        """For messages that the broker is to pass on there. With None they keep their keys, which may be any."""
        if key is None and exchange in _BY_KEY and not (self.admin or self._publish.match("#", is_pattern=True)):
            raise self.forbidden("pass on messages with any key", "That needs `publish` to cover `#`.")
        if (key is not None or exchange not in _BY_KEY) and (errors := self.find_forbidden(exchange, [key or ""], ())):
            raise errors[0]

    def check_keys(self, stream: str, keys: Iterable[str]) -> None:
        """A stream is read by key, whatever its name."""
        for pattern in () if self.admin else keys:
            if not self._subscribe.cover_pattern(pattern):
                raise self.forbidden(
                    f"read {pattern!r} in the stream {stream!r}", "Give `keys` that `subscribe` covers."
                )

    def may_bind(self, binding: Binding) -> bool:
        """Whether it may read through a binding whose alternatives have been split."""
        if binding.exchange != DEFAULT_EXCHANGE:
            return self.may_use(binding.exchange)
        return self.admin or self._subscribe.cover_pattern(binding.key)

    def check_bindings(self, queue: str, written: Iterable[Binding]) -> None:
        for binding in () if self.admin else written:
            if not all(self.may_bind(binding._replace(key=part)) for part in alternatives(binding.key)):
                raise self.forbidden(f"bind the queue {queue!r} to {binding}", "That needs `subscribe` or `exchanges`.")

    def reads(self, queue: str) -> bool:
        return self.admin or self._subscribe.cover(queue) or queue in self._own

    def check_subscribe(self, queue: str, written: Iterable[Binding]) -> None:
        if not self.reads(queue):
            raise self.forbidden(f"subscribe to the queue {queue!r}")
        self.check_bindings(queue, written)

    def check_reading(self, queue: str, bindings: Iterable[Binding]) -> None:
        """`bindings` are those of the queue's that no admin gave it."""
        self.check_subscribe(queue, ())
        mend = "Remove that with `unbind`; or if the queue has a `source`, have `subscribe` cover its `keys`."
        for binding in () if self.admin else bindings:
            if not self.may_bind(binding):
                raise self.forbidden(f"read the queue {queue!r} through {binding}", mend)

    @property
    def manages_any(self) -> bool:
        return self.admin or not self._manage.empty

    def manages(self, name: str) -> bool:
        return self.admin or self._manage.cover(name) or name in self._own

    def check_manage(self, name: str) -> None:
        if not self.manages(name):
            raise self.forbidden(f"manage {name!r}", "That needs the grant `manage`.")

    def forbidden(self, action: str, mend: str = "") -> Refused:
        return Refused("forbidden", f"The user {self.user!r} may not {action}. {mend}".strip())


class _Names:
    def __init__(self, patterns: Iterable[str]) -> None:
        patterns = list(patterns)
        self.empty, self._tree, self._dead_letter = not patterns, tree_of(patterns), DEAD_LETTER in patterns

    def cover(self, name: str) -> bool:
        return self._dead_letter if name == DEAD_LETTER else all(map(self.cover_pattern, alternatives(name)))

    def cover_pattern(self, pattern: str) -> bool:
        return bool(self._tree.match(pattern, is_pattern=True))
