"""What stands between a client and its broker is named, and holds no call past its timeout."""

import signal
import socket
import ssl
import threading
import time
from contextlib import suppress

import pytest
import trustme

from hanmq_client import HanMQError, Producer, Refused, Unconfirmed
from tests.support.waiting import eventually


@pytest.fixture
def answering(stack):
    """Starts a server that gives every request the same bytes."""

    def answering(answer, *, hang_up):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

        def serve():
            with suppress(OSError):
                while peer := stack.enter_context(listener.accept()[0]):
                    peer.recv(65536)
                    peer.sendall(answer)
                    if hang_up:
                        peer.close()

        threading.Thread(target=serve, daemon=True).start()
        return f"127.0.0.1:{listener.getsockname()[1]}"

    return answering


@pytest.fixture
def secure(start, tmp_path):
    authority, pem = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    broker = start(tls_cert=str(pem), tls_key=str(pem))
    broker.trust = ssl.create_default_context()
    authority.configure_trust(broker.trust)
    return broker


@pytest.mark.parametrize("hang_up", [True, False])
def test_a_refusal_with_no_length_is_a_refusal(answering, clients, hang_up):
    url = answering(b"HTTP/1.1 403 Forbidden\r\n\r\nNot from there.", hang_up=hang_up)
    with pytest.raises(Refused, match="forbidden: Not from there"):
        clients.producer(url).connect(4)


@pytest.mark.parametrize(
    ("answer", "cause"), [(b"HTTP/1.0 502 Bad Gateway\r\n\r\n", "HTTP 502"), (b"-ERR what\r\n", "does not speak HTTP")]
)
def test_something_else_at_the_address_is_named(answering, clients, answer, cause):
    producer = clients.producer(answering(answer, hang_up=True), timeout=0.1)

    def named():
        with pytest.raises(HanMQError) as failure:
            producer.connect()
        return cause in str(failure.value)

    eventually(named)


def test_large_messages_pass_over_tls(secure, clients):
    producer, consumer = clients.producer(secure, ssl=secure.trust), clients.consumer(secure, "q", ssl=secure.trust)
    contents = [bytes([number]) * 2**21 for number in range(6)]
    producer.send_many(contents, "q")
    assert [consumer.receive(20).content for _ in contents] == contents


def test_an_untrusted_certificate_ends_the_client(secure, clients):
    producer = clients.producer(secure)
    for _ in range(2):
        with pytest.raises(HanMQError, match="not trusted.*SSL_CERT_FILE"):
            producer.connect()


def test_a_token_that_cannot_be_sent_fails_at_once():
    with pytest.raises(HanMQError, match="line break"):
        Producer(token="two\nlines")


def test_a_token_function_that_hangs_holds_up_no_call(broker, stack):
    stack.callback((released := threading.Event()).set)
    producer = Producer(broker.url, timeout=0.1, token=lambda: released.wait() and "")
    with pytest.raises(Unconfirmed):
        producer.send(1, "q")
    producer.send(2, "q", wait=False)
    with pytest.raises(Unconfirmed, match="not confirmed"):
        producer.close()


def test_a_frozen_broker_holds_up_no_call(serve, clients):
    served = serve("keepalive = 600")
    producer, consumer = clients.producer(served, timeout=0.3), clients.consumer(served, timeout=0.3)
    producer.connect(20), consumer.connect(20)
    served.process.send_signal(signal.SIGSTOP)
    for call in (lambda: producer.send(bytes(15 * 2**20), "q"), lambda: consumer.register("q")):
        with pytest.raises(Unconfirmed, match="within 0.3 s"):
            call()
    producer.close(), consumer.close()


def test_an_error_in_the_background_reaches_the_caller(broker, clients, wire):
    consumer = clients.consumer(broker, "q", parse_float=lambda _: 1 / 0)
    consumer.on_message(print)
    wire.publish(0.5, "q")
    with pytest.raises(HanMQError, match="ZeroDivisionError"):
        consumer.run()


def test_a_client_that_is_left_alone_answers_pings(start, clients, caplog):
    producer = clients.producer(start(keepalive=0.15, queues={"q": {}}))
    producer.send(1, "q")
    time.sleep(0.7)
    assert (producer.send(2, "q"), caplog.text) == (1, "")
