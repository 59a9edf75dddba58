"""HanMQ's Python client, blocking and async.

`session/` holds every rule, and does no I/O. `blocking/` and `aio/` each give it a socket and a clock.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hanmq.protocol.errors import HanMQError, Refused, Unconfirmed
    from hanmq_client.aio.clients import AsyncAdmin, AsyncConsumer, AsyncProducer
    from hanmq_client.blocking.clients import Admin, Consumer, Producer
    from hanmq_client.session.message import Message
    from hanmq_client.session.reading import Gap
else:
    # A program pays for importing only the kind of client that it uses.
    _HOMES = {
        **dict.fromkeys(["HanMQError", "Refused", "Unconfirmed"], "hanmq.protocol.errors"),
        **dict.fromkeys(["AsyncAdmin", "AsyncConsumer", "AsyncProducer"], "hanmq_client.aio.clients"),
        **dict.fromkeys(["Admin", "Consumer", "Producer"], "hanmq_client.blocking.clients"),
        "Gap": "hanmq_client.session.reading",
        "Message": "hanmq_client.session.message",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(_HOMES[name]), name)
        return value

    def __dir__():
        return sorted({*globals(), *_HOMES})


__all__ = [
    "Admin",
    "AsyncAdmin",
    "AsyncConsumer",
    "AsyncProducer",
    "Consumer",
    "Gap",
    "HanMQError",
    "Message",
    "Producer",
    "Refused",
    "Unconfirmed",
]
