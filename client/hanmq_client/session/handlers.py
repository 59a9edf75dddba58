"""Which message each of a consumer's handlers is at work on. Each handler writes only its own hand."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from hanmq.protocol.content import encode_json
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


def reply_with(message: Message, result: object) -> None:
    try:
        message.reply(result)
    except (TypeError, ValueError) as error:
        handler_failed(message, error)


def validating(handler: Handler, model: Any) -> Handler:
    """A handler that is given each content as the model, and none that does not fit it."""
    if model is None:
        return handler
    from pydantic import TypeAdapter, ValidationError  # slow to import

    validate = TypeAdapter(model).validate_json

    def handle(message: Message) -> object:
        content = message.content
        try:
            # As JSON, in which a strict model takes a date or a `Decimal` from text.
            message.content = validate(
                content if isinstance(content, bytes) or is_text(content) else encode_json(content)
            )
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, one['loc'])) or 'content'}: {one['msg']}" for one in error.errors()]
            reason = f"It is not a valid {error.title}. {'; '.join(faults)}"
            logger.warning("Message %d of the queue %r is rejected. %r", message.id, message.queue, reason)
            message.nack(requeue=False, error=reason)
            return None
        return handler(message)

    def is_text(content: object) -> bool:
        """JSON that was published as text, as by the command line."""
        return isinstance(content, str) and content.lstrip()[:1] in ("{", "[") and model is not str

    return handle
