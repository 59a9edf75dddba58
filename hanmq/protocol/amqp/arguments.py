"""The arguments of declarations, bindings and consumers. One whose effect HanMQ lacks is refused by name."""

from typing import Any, Literal, get_args

from hanmq.protocol.amqp.errors import unmet
from hanmq.protocol.amqp.properties import as_json
from hanmq.protocol.bindings import Binding, Kind, comparable
from hanmq.protocol.content import decode_json
from hanmq.protocol.terms import ExchangeTerms, Terms, own_name

# A whole number from this on, one of some words, or a value of a type.
_QUEUE_ARGUMENTS: dict[str, int | tuple[str, ...] | type] = {
    "x-message-ttl": 0,
    "x-expires": 1,
    "x-max-length": 1,
    "x-max-length-bytes": 1,
    "x-delivery-limit": -(2**63),
    "x-consumer-timeout": 1,
    "x-overflow": ("drop-head", "reject-publish", "reject-publish-dlx"),
    "x-dead-letter-strategy": ("at-most-once", "at-least-once"),
    "x-queue-type": ("classic", "quorum"),
    "x-dead-letter-exchange": str,
    "x-dead-letter-routing-key": str,
    "x-single-active-consumer": bool,
}
_LACKING = {
    "x-max-priority": "Use a queue for each priority, and give the urgent ones a larger `transfer_size`.",
    "x-priority": "Consumers take turns.",
    "x-max-age": "Streams are read over the WebSocket.",
    "x-stream-offset": "Streams are read over the WebSocket.",
    "x-message-deduplication": "Publish with a `dedup_id`, over the WebSocket or HTTP.",
}
_MATCHES: dict[object, Literal["all", "any"]] = {"all": "all", "any": "any", "all-with-x": "all", "any-with-x": "any"}


def refuse_lacking(arguments: dict[str, Any]) -> None:
    for name, advice in _LACKING.items():
        if arguments.get(name):
            raise unmet(f"invalid arg '{name}': HanMQ does not have it. {advice}")


def queue_terms(durable: bool, exclusive: bool, auto_delete: bool, arguments: dict[str, Any]) -> Terms:
    refuse_lacking(arguments)
    known = {name: value for name, value in arguments.items() if name in _QUEUE_ARGUMENTS}
    for name, value in known.items():
        _check(name, value, _QUEUE_ARGUMENTS[name])
    if "x-dead-letter-routing-key" in known and "x-dead-letter-exchange" not in known:
        raise unmet("invalid arg 'x-dead-letter-routing-key': it needs 'x-dead-letter-exchange'.")
    if known.get("x-queue-type") == "classic":
        del known["x-queue-type"]
    return Terms(durable, exclusive, auto_delete, known)


def _check(name: str, value: object, form: int | tuple[str, ...] | type) -> None:
    if isinstance(form, int):
        fits, wanted = type(value) is int and value >= form, "a whole number" + f" from {form} on" * (form >= 0)
    elif isinstance(form, tuple):
        fits, wanted = value in form, " or ".join(form)
    else:
        fits, wanted = type(value) is form, "a string" if form is str else "true or false"
    if not fits or (isinstance(value, str) and len(value.encode()) > 255):
        raise unmet(f"invalid arg '{name}': give {wanted}, not {value!r:.60}.")


def exchange_terms(
    kind: Any, durable: bool, auto_delete: bool, internal: bool, arguments: dict[str, Any]
) -> tuple[Kind, ExchangeTerms]:
    if delays := kind == "x-delayed-message":
        _check("x-delayed-type", kind := arguments.get("x-delayed-type"), get_args(Kind))
    if kind not in get_args(Kind):
        raise unmet(f"unknown exchange type '{kind}'. There are {', '.join(get_args(Kind))} and x-delayed-message.")
    if (alternate := arguments.get("alternate-exchange")) is not None:
        _check("alternate-exchange", alternate, str)
        alternate = own_name(alternate)
    return kind, ExchangeTerms(durable, auto_delete, internal, delays, alternate)


def binding_of(exchange: str, kind: Kind, key: str, arguments: dict[str, Any]) -> Binding:
    """It is used as it is: `|` is an ordinary character."""
    if kind != "headers":
        return Binding(exchange, key)
    _check("x-match", match := arguments.get("x-match", "all"), tuple(map(str, _MATCHES)))
    wanted = [
        (name, comparable(value))
        for name, value in decode_json(as_json(arguments) or b"{}").items()
        if name != "x-match" and (match.endswith("-with-x") or not name.startswith("x-"))
    ]
    return Binding(exchange, key, tuple(sorted(wanted)), _MATCHES[match])
