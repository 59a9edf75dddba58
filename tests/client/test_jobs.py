import asyncio
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from urllib.parse import urlsplit

import pydantic
import pytest

from hanmq_client import AsyncConsumer, AsyncProducer, Refused, Unconfirmed
from tests.support.proxy import Proxy
from tests.support.served import hanmq
from tests.support.waiting import eventually


class Order(pydantic.BaseModel, strict=True, extra="forbid"):
    @pydantic.computed_field
    def label(self) -> str:
        return "worked out anew by the worker"

    order_id: int = pydantic.Field(alias="orderId")
    total: Decimal
    placed: datetime
    weight: float | None = None


ORDER = Order(orderId=7, total=Decimal("19.90"), placed=datetime(2027, 1, 2, tzinfo=UTC))


def test_what_is_sent_again_after_a_lost_confirm_is_stored_once(clients, broker, wire, stack):
    wire.declare("q")
    proxy = stack.enter_context(Proxy(urlsplit(broker.url).port))
    (producer := clients.producer(proxy)).send("first", "q")
    proxy.silence(only_answers=True)
    producer.send_many(range(500), "q", wait=False)
    eventually(lambda: wire.depth("q") == 501)
    proxy.heal()
    proxy.cut()
    producer.flush()
    assert (producer.send("last", "q"), wire.depth("q")) == (1, 502)


def test_ids_groups_times_cancel_and_defer(clients, broker, admin):
    consumer, producer = clients.consumer(broker, "q"), clients.producer(broker)
    tomorrow = datetime.now(UTC) + timedelta(1)
    sent = [producer.send("remind", "q", dedup_id="x", at=tomorrow) for _ in range(2)]
    assert (sent, [one.duplicate for one in sent], producer.duplicates) == ([1, 1], [False, True], 1)
    producer.send("pipelined", "q", dedup_id="y", delay=60, wait=False)
    assert [producer.cancel(id_, "q") for id_ in "yxx"] == [1, 1, 0]
    for number in range(2):
        producer.send(number, "q", group="g", dedup_id=f"n{number}", wait=False)
    producer.flush()
    consumer.receive(20).defer(timedelta(milliseconds=10))
    again = consumer.receive(20)
    assert (again.content, again.attempt, again.group, again.dedup_id, again.reply_to) == (0, 1, "g", "n0", None)
    admin.pause("q")
    admin.declare("to")
    assert admin.move("q", "to", after=again.id) == 1


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dedup_id": 7}, TypeError, "`dedup_id` is a str"),
        ({"group": "g" * 256}, ValueError, "255 bytes"),
        ({"at": datetime(2027, 1, 2)}, ValueError, "time zone"),
        ({"at": "2027-01-02"}, ValueError, "offset"),
        ({"at": 1800000000}, TypeError, "`delay`"),
        ({"at": datetime(2027, 1, 2, tzinfo=UTC), "delay": 1}, ValueError, "either"),
    ],
)
def test_a_bad_option_fails_in_its_own_call(clients, broker, options, error, words):
    with pytest.raises(error, match=words):
        clients.producer(broker).send(1, "q", wait=False, **options)


def test_a_failed_message_can_be_sent_again_as_it_was(clients, broker):
    options = {"exchange": "missing", "dedup_id": "x", "group": "g", "at": datetime(2999, 1, 1, tzinfo=UTC)}
    (producer := clients.producer(broker)).send(1, "q", wait=False, **options)
    with pytest.raises(Refused) as caught:
        producer.flush()
    assert caught.value.messages[0].options == options


def test_many_messages_cannot_share_an_id(clients, broker):
    with pytest.raises(TypeError, match="only the first"):
        clients.producer(broker).send_many([1, 2], "q", dedup_id="x")


def test_request_and_reply(clients, broker, wire):
    def handle(message):
        return {"raise": lambda: 1 / 0, "nan": lambda: float("nan")}.get(
            str(message.content), lambda: message.content
        )()

    clients.consumer(broker, "echo").on_request(handle, concurrency=2)
    producer = clients.producer(broker)
    for content in ("text", b"\xff", {"n": [1]}, None):
        assert producer.request(content, "echo") == content
    for content, key, words in (
        ("raise", "echo", "failed.*ZeroDiv"),
        ("nan", "echo", "failed.*nan"),
        (1, "x", "unroutable"),
    ):
        with pytest.raises(Refused, match=words):
            producer.request(content, key)
    assert producer.send("no request", "echo") == 1
    broker.wait_idle("echo")
    assert hanmq("request", "echo", "[1.50]", "--json", "--url", broker.url).stdout == "[1.5]\n"
    wire.declare("nobody")
    with pytest.raises(Refused, match="timeout"):
        producer.request(1, "nobody", timeout=timedelta(milliseconds=50))
    assert wire.depth("dead-letter") == 0


def test_a_request_is_not_sent_again(clients, broker, wire, stack):
    proxy = stack.enter_context(Proxy(urlsplit(broker.url).port))
    consumer, producer = clients.consumer(broker, "q"), clients.producer(proxy)
    threads = stack.enter_context(ThreadPoolExecutor())
    asked = threads.submit(producer.request, 1, "q")
    consumer.receive(20).reply("answer")
    assert asked.result() == "answer"
    asked, request = threads.submit(producer.request, 2, "q"), consumer.receive(20)
    proxy.cut()
    with pytest.raises(Unconfirmed):
        asked.result()
    request.reply("too late")
    producer.send(3, "q")
    assert consumer.receive(20).content == 3


def test_typed_messages(clients, broker, wire):
    seen, producer = [], clients.producer(broker)
    clients.consumer(broker, "orders").on_message(lambda message: seen.append(message.content), model=Order)
    producer.send(ORDER, "orders")
    producer.send(ORDER.model_dump_json(by_alias=True, round_trip=True), "orders")
    producer.send({"orderId": "seven"}, "orders")
    [letter] = wire.dead_letters(1)
    assert (seen, letter["headers"]["x-attempts"]) == ([ORDER, ORDER], 1)
    assert letter["headers"]["x-error"].startswith("It is not a valid Order. orderId: Input should be a valid integer")
    with pytest.raises(ValueError, match="nan"):
        producer.send({"orders": [ORDER.model_copy(update={"weight": float("nan")})]}, "orders")


def test_many_requests_at_once_each_get_their_own_reply(broker):
    contents = [*range(600), b"bytes", "long" * 1000, None]

    async def ask_all():
        async with AsyncConsumer(broker.url, prefetch=1000) as worker, AsyncProducer(broker.url) as caller:
            await worker.register("echo")
            worker.on_request(lambda message: message.content)
            return await asyncio.gather(*(caller.request(content, "echo") for content in contents))

    assert asyncio.run(ask_all()) == contents
