"""The terms on which a queue or an exchange was declared over AMQP. They are stored with its definition."""

from typing import Any

from msgspec import Struct

from hanmq.protocol.bindings import BY_NAME, DEFAULT_EXCHANGE
from hanmq.protocol.messages import LONGEST_WAIT

SHORTEST_TTL = 0.05
"""A message is synced before it is delivered, and with less than this even a waiting consumer might miss it."""

_AMQP_NAMES = {DEFAULT_EXCHANGE: "amq.topic", BY_NAME: ""}
_OWN_NAMES = {amqp: own for own, amqp in _AMQP_NAMES.items()}
_NO_LIMIT = 2**53


def own_name(exchange: str) -> str:
    """HanMQ's name for an exchange that is named over AMQP."""
    return _OWN_NAMES.get(exchange, exchange)


def amqp_name(exchange: str) -> str:
    return _AMQP_NAMES.get(exchange, exchange)


def seconds_to_live(milliseconds: float) -> float:
    return max(SHORTEST_TTL, min(milliseconds, LONGEST_WAIT * 1000) / 1000)


class Terms(Struct, frozen=True, omit_defaults=True):
    durable: bool = False
    exclusive: bool = False
    auto_delete: bool = False
    arguments: dict[str, Any] = {}
    """Those that have an effect, by their AMQP names."""

    @property
    def outlives_restart(self) -> bool:
        return self.durable and not self.exclusive

    @property
    def dead_letter_exchange(self) -> str | None:
        name = self.arguments.get("x-dead-letter-exchange")
        return None if name is None else own_name(name)

    @property
    def dead_letter_key(self) -> str | None:
        return self.arguments.get("x-dead-letter-routing-key")

    @property
    def dead_letters_overflow(self) -> bool:
        return bool(self.arguments.get("x-overflow") == "reject-publish-dlx")

    @property
    def counts_returns(self) -> bool:
        """Whether a message that comes back unacked has had an attempt."""
        return bool(self.arguments.get("x-delivery-limit", -1) >= 0)

    @property
    def single_active(self) -> bool:
        return bool(self.arguments.get("x-single-active-consumer"))

    def settings(self) -> dict[str, Any]:
        """What it asks for, as a queue's settings."""
        given, settings = self.arguments, {"durable": self.outlives_restart, "require_ack": True}
        times = {"x-message-ttl": "ttl", "x-expires": "expires", "x-consumer-timeout": "ack_timeout"}
        sizes = {"x-max-length": "max_messages", "x-max-length-bytes": "max_bytes"}
        limits: dict[str, Any] = {own: min(given[name], _NO_LIMIT) for name, own in sizes.items() if name in given}
        if limits and given.get("x-overflow", "drop-head") == "drop-head":
            limits["overflow"] = "drop_oldest"
        if self.counts_returns:
            limits["max_attempts"] = min(given["x-delivery-limit"] + 1, _NO_LIMIT)
        return settings | limits | {own: seconds_to_live(given[name]) for name, own in times.items() if name in given}


AS_IN_RABBITMQ = {"retry_delay": 0, "max_attempts": _NO_LIMIT, "ack_timeout": LONGEST_WAIT, "dead_letter": False}
"""In place of the defaults, for a queue that no template covers."""


class ExchangeTerms(Struct, frozen=True, omit_defaults=True):
    durable: bool = False
    auto_delete: bool = False
    internal: bool = False
    delays: bool = False
    alternate: str | None = None
    """Where what matches none of its bindings goes."""
