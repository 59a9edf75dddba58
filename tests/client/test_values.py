"""Content and numbers as callers give them: each is sent whole, or refused in the caller's own call."""

import enum
from collections import OrderedDict
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from math import inf, nan

import msgspec
import numpy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hanmq_client import Consumer, Producer, Refused
from hanmq_client.session.message import Ids
from tests.support.waiting import eventually


@dataclass
class Reading:
    value: object


class Record(msgspec.Struct):
    value: object


class Model(pydantic.BaseModel):
    value: float


class Level(enum.Enum):
    UNKNOWN = nan


def test_a_decimal_keeps_every_digit(broker, clients):
    producer, consumer = clients.producer(broker), clients.consumer(broker, "q")
    prices = [Decimal("19.90"), Decimal("12345678901234567.89")]
    producer.send({"prices": prices}, "q", headers={"price": prices[0]})
    message = consumer.receive(20)
    assert (message.content, message.headers) == ({"prices": ["19.90", "12345678901234567.89"]}, {"price": "19.90"})


def test_parse_float_reads_every_digit_that_another_client_wrote(broker, clients, wire):
    consumer = clients.consumer(broker, "q", parse_float=Decimal)
    wire.send('{"type":1,"extend":"q","content":[12345678901234567.89,1],"headers":{"price":19.90}}')
    message = consumer.receive(20)
    assert (message.content, str(message.headers["price"])) == ([Decimal("12345678901234567.89"), 1], "19.90")


def test_the_numbers_of_numpy_are_sent_as_numbers(broker, clients):
    producer, consumer = clients.producer(broker), clients.consumer(broker, "q", prefetch=numpy.int64(5))
    producer.send([numpy.float64(0.1), numpy.float32(0.5), numpy.uint64(2**63 + 1), numpy.str_("a"), None], "q")
    assert consumer.receive(20).content == [0.1, 0.5, 2**63 + 1, "a", None]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (Reading(nan), "nan"),
        ({"deep": [Reading((Record(-inf),))]}, "-inf"),
        ({nan}, "nan"),
        (OrderedDict(a=inf), "inf"),
        (Level.UNKNOWN, "nan"),
        (Reading(numpy.float32("nan")), "nan"),
        (Model(value=nan), "nan"),
        ([Fraction(1, 3)], "Fraction"),
        ([numpy.timedelta64(1, "ns")], "timedelta64"),
    ],
    ids=repr,
)
def test_what_json_cannot_hold_is_refused_wherever_it_is(value, cause):
    producer = Producer("localhost:1", timeout=0)
    for fields in ({"content": value}, {"content": 1, "headers": {"h": value}}, {"content": 1, "date": value}):
        with pytest.raises((TypeError, ValueError), match=cause):
            producer.send(routing_key="q", wait=False, **fields)


def result_with_nan(message):
    return Reading(nan)


def test_so_is_what_a_prepare_hook_returns(start, connect):
    wire = connect(start(queues={"q": {"prepare": f"{__name__}:result_with_nan", "max_attempts": 1}}))
    wire.subscribe("q", ack=True)
    wire.publish(1, "q")
    assert "JSON cannot hold the number nan" in wire.dead_letters(1)[0]["headers"]["x-error"]


@pytest.mark.parametrize(
    "long",
    [
        timedelta(days=3),
        numpy.float64(600),
        numpy.int32(600),
        numpy.timedelta64(10, "m"),
        Fraction(1201, 2),
        Decimal(600),
    ],
    ids=repr,
)
def test_a_duration_is_any_number_or_a_timedelta(broker, admin, wire, long):
    with Producer(broker.url, timeout=long) as producer, Consumer(broker.url, timeout=long) as consumer:
        assert admin.declare("q", ttl=long)["settings"]["ttl"] in (600, 600.5, 3 * 86400)
        consumer.connect(long)
        consumer.register("q")
        producer.send("later", "q", delay=long)
        producer.send("now", "q", ttl=long)
        consumer.receive(long).nack(delay=long / 2)
        eventually(lambda: wire.queue("q")["delayed"] == 2)


@pytest.mark.parametrize("wrong", ["5", 1j, nan, -1, timedelta(days=-1), numpy.timedelta64("NaT", "s")], ids=repr)
def test_what_is_no_duration_is_refused_and_settles_nothing(broker, stack, wire, wrong):
    consumer = stack.enter_context(Consumer(broker.url))
    consumer.register("q")
    wire.publish(1, "q")
    message = consumer.receive(20)
    with pytest.raises((TypeError, ValueError), match="`delay` is"):
        message.nack(delay=wrong)
    message.ack()
    broker.wait_idle("q")


def test_an_unknown_filter_is_named(admin):
    with pytest.raises(Refused, match=r"unknown key `headers`\.?$"):
        admin.purge("dead-letter", headers={"tenant": "acme"})


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 9), st.booleans())))
def test_ids_are_kept_as_a_set_would_keep_them(changes):
    ids, model = Ids(), set()
    for start, count, present in changes:
        ids.mark(start, start + count, present=present)
        (model.update if present else model.difference_update)(range(start, start + count))
    assert list(ids) == sorted(model)
