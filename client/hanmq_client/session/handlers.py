"""Which message each of a consumer's handlers is at work on. Each handler writes only its own hand."""

from collections.abc import Callable
from contextvars import ContextVar

from hanmq.protocol.errors import HanMQError
from hanmq_client.session.base import logger
from hanmq_client.session.message import Message

Handler = Callable[[Message], object]


class Hand:
    """The message that a caller took last, until it asks for another."""

    __slots__ = ("message",)

    def __init__(self) -> None:
        self.message: Message | None = None


own_hand: ContextVar[Hand | None] = ContextVar("own_hand", default=None)
"""Set by each handler's thread or task."""


class Handlers:
    def __init__(self) -> None:
        self.begun = False
        self.hands: set[Hand] = set()

    def begin(self, concurrency: int) -> list[Hand]:
        if self.begun:
            raise HanMQError("This consumer has a handler already.")
        if concurrency < 1:
            raise ValueError("`concurrency` must be at least 1.")
        self.hands, self.begun = {Hand() for _ in range(concurrency)}, True
        return list(self.hands)

    @property
    def calling(self) -> bool:
        """Whether the present call comes from one of these handlers, which cannot wait for itself."""
        return (hand := own_hand.get()) in self.hands and hand is not None and hand.message is not None

    def busy_queues(self) -> set[str]:
        return {message.subscription for hand in self.hands.copy() if (message := hand.message)}


def handler_failed(message: Message, error: BaseException) -> None:
    logger.error("The handler failed for message %d of the queue %r.", message.id, message.queue, exc_info=error)
    message.nack(error=error)
