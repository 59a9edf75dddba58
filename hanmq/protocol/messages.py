"""Requests and replies, as they are once decoded from either encoding."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal

from msgspec import Struct

from hanmq.protocol.batch import Batch, Span
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.reading import Keys, Start

SUBSCRIBE, PUBLISH, ACK, NACK, ERROR, OK, UNSUBSCRIBE, COMMAND, REPLY = range(9)

# The handshake's response tells clients the settings that they must work within.
KEEPALIVE_HEADER = "HanMQ-Keepalive"
MAX_FRAME_HEADER = "HanMQ-Max-Frame"
# A client sends this to say that it reads the binary columns `ids`; a broker, which of `COLUMNS` it reads.
COLUMNS_HEADER = "HanMQ-Columns"
COLUMNS = "ttls, delays, jobs"
PRODUCER_HEADER = "HanMQ-Producer"

LONGEST_WAIT = 100 * 365 * 86400
"""The most seconds that a TTL or a delay may be."""
LONGEST_LABEL = 255
REQUEST_TTL = 30
NOT_FOR_REQUESTS = "A request is not stored, so it takes no `delay`, `at` or `dedup_id`."

Ref = int | str | None


class Publish(Struct):
    batch: Batch
    exchange: str = ""
    ref: int | None = None
    """A binary publish has one ref, and gets one `Confirm` for the whole batch."""
    refs: list[Ref] | None = None
    """JSON publishes are gathered into a batch, and each is answered alone."""
    number: int = 0
    """Of the first message, if its producer numbers them. With JSON the refs are the numbers."""
    answered: int = 0
    """The producer will not send a number below this again."""
    request: bool = False
    via: Literal["", "http", "amqp", "orphaned"] = ""
    """Over HTTP and AMQP, what matches no queue is not kept, and over AMQP one queue may turn away what others take.

    An orphan has found no room, and nobody can be told so: it is kept as if it were unroutable."""
    copies: Sequence[str] = ()
    """Further keys to route its one message by."""
    in_order: bool = False
    """If it finds no room it is sent again, and until then its line is barred, so that nothing overtakes it."""


class Subscribe(Struct):
    """A field that is None keeps the value it had."""

    queues: list[str]
    ack: bool | None = None
    prefetch: int | None = None
    batch: bool | None = None
    bindings: list[Binding] | None = None
    create: bool = True
    watch: bool = False
    """A temporary queue made by this does not keep a message from being unroutable."""
    bare: bool = False
    """The Scala dialect: deliver the content alone."""
    ref: Ref = None
    runs: bool | None = None
    subscription: str = ""
    keys: Keys | None = None
    start: Start | None = None
    source: str | None = None
    resume: bool = False
    """`start` is where an earlier subscription stood, so if that is past the end, there is a gap and no mistake."""
    progress: bool = False
    answered: int = 0


class Unsubscribe(Struct):
    queues: list[str]
    ref: Ref = None
    subscription: str | None = None
    """None is every subscription to the queues, and the empty label the one that has none."""


class Ack(Struct):
    queue: str
    spans: list[Span]
    ref: Ref = None


class Nack(Struct):
    queue: str
    spans: list[Span]
    requeue: bool = True
    delay: float | None = None
    error: str = ""
    ref: Ref = None
    failed: bool = True


class Answers(Struct):
    """Replies to requests, from a consumer. Each key is the address of one."""

    batch: Batch
    error: str | None = None
    """In place of the contents."""
    ref: Ref = None


class Command(Struct):
    name: str
    arguments: dict[str, Any]
    ref: Ref = None


class Failure(Struct):
    """An error reply. A request that cannot be decoded becomes one, and so is answered in its turn."""

    error: Refused
    ref: Ref = None
    queue: str | None = None
    """Set when the error ends a subscription."""
    subscription: str = ""
    position: int | None = None
    """Of a gap: the id behind which the subscription goes on."""


class Ok(Struct):
    content: Any
    ref: Ref = None
    subscription: str = ""
    """Set when it answers nothing, and tells that subscription's position."""


class Confirm(Struct):
    """What became of each message of a publish: how many queues it entered, or why none."""

    routed: list[int]
    refusals: dict[int, Refused]
    ref: int | None = None
    refs: list[Ref] | None = None
    duplicates: list[int] | None = None
    """The positions of those whose `dedup_id` was taken already."""


class Replies(Struct):
    """Consumers' answers, to the caller."""

    batch: Batch
    refs: list[Any]
    binary: bool = True
    """As the requests came."""


class Delivery(Struct):
    """Messages of one queue, with ids counting up from `first` unless `ids` lists them."""

    queue: str
    first: int
    batch: Batch
    attempts: list[int] | None = None
    """None if this is the first attempt for all."""
    ids: list[int] | None = None
    subscription: str = ""
    sent_before: list[bool] | None = None
    """Which of them a consumer may have had already, if any."""
    size: int = 0
    """Of the frame that it came in."""

    def all_ids(self) -> Sequence[int]:
        return self.ids or range(self.first, self.first + len(self.batch.keys))

    def runs(self) -> Iterator[Delivery]:
        """The same messages, in deliveries whose ids count up."""
        ids = self.all_ids()
        edges = [at for at in range(1, len(self.ids or ())) if ids[at] != ids[at - 1] + 1]
        for start, end in pairwise([0, *edges, len(ids)]):
            attempts = self.attempts and self.attempts[start:end]
            yield Delivery(self.queue, ids[start], self.batch.slice(start, end), attempts, None, self.subscription)


Request = Publish | Subscribe | Unsubscribe | Ack | Nack | Answers | Command | Failure
Reply = Ok | Failure | Confirm | Replies
