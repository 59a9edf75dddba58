"""The wall clock jumps, as when the machine sleeps or the clock is set."""

import time

import pytest

from tests.server.test_access import SECRET, signed
from tests.support.waiting import eventually


@pytest.fixture
def jump(monkeypatch):
    real = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: real() + seconds)


def test_what_fell_due_during_a_sleep_is_delivered_expired_and_retried(wire, jump):
    wire.subscribe("q", ack=True)
    wire.declare("idle")
    wire.publish("retried", "q")
    wire.nack(wire.receive(), delay=600)
    wire.publish("delayed", "q", delay=600)
    wire.publish("expired", "idle", ttl=600)
    jump(3600)
    assert wire.contents(2) == ["retried", "delayed"]
    assert wire.dead_letters(1)[0]["content"] == "expired"


def test_a_jump_times_out_no_consumer_and_expires_no_queue(wire, jump):
    wire.declare("unused", expires=600)
    wire.subscribe("q", ack=True)
    wire.publish("held", "q")
    wire.publish("clock", "q", delay=600)
    wire.receive()
    jump(3600)
    assert wire.contents(1) == ["clock"]
    assert (wire.queue("q")["totals"]["failed"], bool(wire.queue("unused"))) == (0, True)


def test_a_clock_that_is_set_back_stalls_no_timeout(wire, jump):
    wire.declare("q", ack_timeout=0.3)
    wire.declare("unused", expires=0.3)
    wire.subscribe("q", ack=True)
    wire.publish("held", "q")
    wire.receive()
    jump(-3600)
    eventually(lambda: wire.queue("q")["totals"]["failed"] and not wire.queue("unused"))


def test_a_token_that_expired_during_a_sleep_closes_its_connection(start, connect, jump):
    wire = connect(start(token_secret=SECRET), token=signed(600, subscribe=["q"]))
    wire.subscribe("q")
    jump(3600)
    assert wire.error()["extend"] == "unauthorized"
