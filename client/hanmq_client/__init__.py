"""HanMQ's Python client, blocking and async."""

from hanmq.protocol.errors import HanMQError, Refused, Unconfirmed
from hanmq_client.admin import Admin, AsyncAdmin
from hanmq_client.blocking_consumer import Consumer
from hanmq_client.consumer import AsyncConsumer
from hanmq_client.message import Message
from hanmq_client.producer import AsyncProducer, Producer

__all__ = [
    "Admin",
    "AsyncAdmin",
    "AsyncConsumer",
    "AsyncProducer",
    "Consumer",
    "HanMQError",
    "Message",
    "Producer",
    "Refused",
    "Unconfirmed",
]
