"""`POST /publish`, and plain HTTP as proxies and libraries really send it."""

import json
import re
import socket
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from websockets.exceptions import InvalidStatus

from hanmq.testing import Broker
from tests.support.served import get
from tests.support.wire import Error, bare_socket, read_until

CONFIG = {
    "token": "root",
    "users": {"shop": {"token": "shop", "publish": ["shop.#"]}},
    "max_content": 100_000,
    "queues": {"q": {"bindings": ["q.#", "shop.#"]}, "tiny": {"max_bytes": 1}},
}
JSON, HEAD = {"Content-Type": "application/json"}, b"Host: localhost\r\nAuthorization: Bearer root\r\n"


@pytest.fixture(scope="module")
def broker():
    with Broker(CONFIG) as broker:
        yield broker


@pytest.fixture
def wire(broker, connect):
    (wire := connect(broker, token="root")).command("purge", queue="q")
    return wire


@pytest.fixture
def post(broker, stack):
    """All go over one connection, while the broker keeps it."""
    stack.callback((link := HTTPConnection(urlsplit(broker.url).netloc, timeout=20)).close)

    def post(path, body=b"x", headers=None, token="root", method="POST"):
        login = {"Authorization": f"Bearer {token}"} if token else {}
        link.request(method, f"/publish/{path}", body, login | (headers or {}))
        post.response, post.socket = link.getresponse(), link.sock
        return post.response.status, json.loads(post.response.read() or "null")

    return post


def exchange(broker, sent):
    with bare_socket(broker, handshake=False) as sock:
        sock.sendall(sent)
        sock.shutdown(socket.SHUT_WR)
        return read_until(sock)


def test_the_content_type_gives_the_kind_and_the_connection_is_kept(post, wire):
    sent = [(b'\xef\xbb\xbf{"a": 1}\r\n', JSON), ("é".encode(), {"Content-Type": "Text/CSV"}), (b"a=b", {}), (b"", {})]
    sockets = {(post("q.caf%C3%A9/x", *one), post.socket)[1] for one in sent}
    peeked = wire.command("peek", queue="q")
    assert [one["content"] for one in peeked] == [{"a": 1}, "é", "YT1i", ""]
    assert (peeked[0]["extend"], len(sockets)) == ("q.café/x", 1)
    assert "http" in [row["protocol"] for row in wire.command("connections")]


def test_the_query_and_the_idempotency_key_give_the_other_fields(post, wire):
    query = 'q?group=g&headers={"h":1}&ttl=60&at=2999-01-01T10:00:00+02:00&date=today'
    assert post(query, headers={"Idempotency-Key": "once"}) == (200, {"routed": 1})
    assert post("q?dedup_id=once") == (200, {"routed": 1, "duplicate": True})
    [message] = wire.command("peek", queue="q")
    fields = [message[name] for name in ("group", "headers", "due", "date", "dedup_id")]
    assert fields == ["g", {"h": 1}, "2999-01-01T08:00:00.000Z", "today", "once"]


@pytest.mark.parametrize(
    ("path", "options", "status", "words"),
    [
        ("nowhere", {}, 404, "unroutable.*nothing was stored"),
        ("q?exchange=missing", {}, 404, "not_found"),
        ("q", {"token": None}, 401, "unauthorized.*Bearer"),
        ("q", {"token": "wrong"}, 401, "unauthorized"),
        ("q", {"token": "shop"}, 403, "forbidden.*'q'"),
        ("shop.a?exchange=amq.fanout", {"token": "shop"}, 403, "forbidden"),
        ("q?exchange=amq.default", {"token": "shop"}, 403, "forbidden"),
        ("q", {"headers": JSON}, 400, "bad_frame.*JSON"),
        ("q", {"headers": {"Content-Encoding": "gzip"}}, 400, "Content-Encoding"),
        ("q?dealy=1", {}, 400, "did you mean `delay`"),
        ("q?delay=5s", {}, 400, "number of seconds"),
        ("q?delay=-1", {}, 400, "delay"),
        ("q?ttl=1&ttl=2", {}, 400, "twice"),
        ("q?dedup_id=a", {"headers": {"Idempotency-Key": "b"}}, 400, "differ"),
        ("q.%FF", {}, 400, "UTF-8"),
        ("q." + "k" * 300, {}, 413, "max_name"),
        ("q", {"body": bytes(100_001)}, 413, "max_content"),
        ("q", {"body": iter([bytes(60_000)] * 2)}, 413, "max_content"),
        ("tiny", {"body": b"xx"}, 429, "queue_full"),
        ("q", {"method": "GET"}, 405, "POST"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_refusal_has_its_status_code_and_sentence(post, wire, path, options, status, words):
    assert post("shop.first") == (200, {"routed": 1})
    answer = post(path, **options)
    assert answer[0] == status and re.search(words, f"{answer[1]['code']}: {answer[1]['reason']}")
    assert post("shop.last", token="shop") == (200, {"routed": 1})
    assert (wire.depth("q"), wire.depth("dead-letter")) == (2, 0)


def test_a_page_of_another_site_needs_to_know_a_token(post, start):
    evil = {"Origin": "https://evil.example", "Content-Type": "text/plain"}
    assert post("q", headers=evil)[0] == 200
    assert post.response.headers["Access-Control-Allow-Origin"] == evil["Origin"]
    assert post("q", headers=evil | {"Authorization": "Basic OnJvb3Q="})[0] == 403
    trusting = start(queues={"q": {}})
    for headers in (evil, {"Host": "evil.example"}):
        assert [get(trusting, "/publish/q", headers, method).status for method in ("OPTIONS", "POST")] == [403, 403]
    assert "POST" in get(trusting, "/publish/q", {"Origin": "http://localhost:3000"}, "OPTIONS").headers["Allow"]


def test_a_request_is_answered_by_its_reply(broker, wire):
    wire.subscribe("q", ack=True)
    with bare_socket(broker, handshake=False) as sock:
        sock.sendall(b"POST /publish/q?request=true HTTP/1.1\r\n%b\r\n" % HEAD)
        wire.send({"type": 8, "extend": (request := wire.receive())["reply_to"], "content": {"sum": 3}})
        assert b"application/json" in read_until(sock, b'{"sum": 3}')
    wire.ack(request)


def test_requests_may_be_pipelined_chunked_or_offer_an_upgrade(broker, wire):
    start = b"POST /publish/q HTTP/1.1\r\nContent-Type: text/plain\r\n" + HEAD
    requests = [
        b"Transfer-Encoding: chunked\r\n\r\n5\r\na\r\n\r\n\r\n1\r\nb\r\n0\r\nAuthorization: no\r\n\r\n",
        b"Connection: Upgrade\r\nUpgrade: h2c\r\nContent-Length: 1\r\n\r\nc",
        b"Expect: 100-continue\r\nContent-Length: 1\r\n\r\nd",
    ]
    answers = exchange(broker, b"".join(start + request for request in requests))
    assert (answers.count(b'{"routed":1}'), answers.count(b"100 Continue")) == (3, 1)
    assert [one["content"] for one in wire.command("peek", queue="q")] == ["a\r\n\r\nb", "c", "d"]


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\n%b\r\nx", 405),
        (b"OPTIONS /healthz HTTP/1.0\r\n%b\r\n", 200),
        (b"GET /metrics HTTP/1.1\r\nUpgrade: TLS/1.2\r\nConnection: Upgrade\r\n%b\r\n", 200),
        (b"GET http://localhost/metrics?a HTTP/1.1\r\n%b\r\n", 200),
        (b"GET / HTTP/1.1\r\nLong: " + b"x" * 70_000 + b"\r\n%b\r\n", 431),
        (b"POST /publish/q HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n%b\r\n0\r\n\r\n", 400),
        (b"POST /publish/q HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n%b\r\n0\r\n\r\n", 501),
        (b"GET / HTTP/1.1\r\nContent-Length: " + b"0" * 5000 + b"\r\n%b\r\n", 200),
        (b"CONNECT localhost:1 HTTP/1.1\r\n%b\r\n", 400),
        (b"*1\r\n$4\r\nPING\r\n%b", 400),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_half_closed_request_of_any_form_gets_its_answer_with_a_date(broker, sent, status):
    answer = exchange(broker, sent % HEAD)
    assert answer.startswith(b"HTTP/1.1 %d " % status) and b"\r\nDate: " in answer


def test_a_browser_that_sends_the_login_of_a_proxy_can_still_give_its_token(broker, connect):
    login = {"Authorization": "Basic bmdpbng6c2VjcmV0"}
    assert get(broker, "/", login).status == 200 and get(broker, "/metrics", login).status == 401
    page = connect(broker, headers=login, origin="http://localhost")
    with pytest.raises(Error, match="unauthorized"):
        page.command("queues")
    assert page.command("auth", token="root")["admin"]
    with pytest.raises(InvalidStatus, match="401"):
        connect(broker, headers=login)
