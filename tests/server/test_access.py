import base64
import re
import ssl
import stat
import time

import jwt
import pytest
import trustme
from websockets.exceptions import ConnectionClosed, InvalidStatus

from hanmq_client import HanMQError, Producer, Refused
from tests.support.served import get
from tests.support.wire import Error, Wire

SECRET = "s" * 64
USERS = {
    "root": {"token": "root-tökén", "admin": True},
    "alice": {"token": "alice-token", "publish": ["orders.#"], "subscribe": ["orders.*"], "exchanges": ["mine"]},
    "reader": {"token": "reader-token", "subscribe": ["#"]},
}
TOKENS = {"anonymous": None, "wrong": "guess", "limited": "alice-token", "admin": "root-tökén"}
COMMANDS = {
    "declare": {"queue": "orders.new"},
    "bind": {"queue": "orders.a", "bindings": ["orders.b"]},
    "unbind": {"queue": "orders.a", "bindings": ["orders.b"]},
    "queues": {},
    "exchanges": {},
    "connections": {},
    "overview": {},
    "peek": {"queue": "orders.a"},
    "purge": {"queue": "orders.a"},
    "replay": {},
    "delete": {"queue": "orders.a"},
}


@pytest.fixture
def guarded(start):
    exchanges = {"mine": {"kind": "fanout"}, "theirs": {"kind": "fanout"}}
    return start(users=USERS, token_secret=SECRET, exchanges=exchanges, queues={"secrets": {}, "orders.a": {}})


@pytest.fixture
def log_in(guarded, connect):
    def log_in(token, codec="json"):
        wire = connect(guarded, codec)
        wire.command("auth", token=token)
        return wire

    return log_in


def outcome(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Error as error:
        return str(error).split(":")[0]
    return "ok"


def signed(seconds=60, secret=SECRET, algorithm="HS256", **claims):
    key = secret and jwt.Key.from_secret(secret, algorithm)
    return jwt.encode({"exp": int(time.time()) + seconds, **claims}, key, algorithm)


@pytest.mark.parametrize("caller", TOKENS)
def test_every_request_against_every_caller(guarded, connect, codec, caller):
    wire = connect(guarded, codec)
    known = caller in ("limited", "admin")
    inside = "ok" if known else "unauthorized"
    outside = "forbidden" if caller == "limited" else inside
    if TOKENS[caller]:
        assert outcome(wire.command, "auth", token=TOKENS[caller]) == inside
    assert outcome(wire.publish, 1, "orders.a") == outcome(wire.publish, 1, "any", exchange="mine") == inside
    assert outcome(wire.publish, 1, "secrets") == outcome(wire.publish, 1, "orders.a", exchange="theirs") == outside
    assert outcome(wire.subscribe, "orders.a", ack=True) == inside
    assert outcome(wire.subscribe, "secrets") == outside
    message = {"queue": "orders.a", "id": 1}
    assert outcome(wire.nack, message) == outcome(wire.ack, message) == inside
    assert outcome(wire.request, {"type": 6, "extend": "orders.a"}) == inside
    for name, arguments in COMMANDS.items():
        assert outcome(wire.command, name, **arguments) == outside, name
    assert known or not wire.deliveries


@pytest.mark.parametrize("scheme", ["Bearer", "Basic"])
@pytest.mark.parametrize(("caller", "status"), [("anonymous", 401), ("wrong", 401), ("limited", 403), ("admin", 200)])
def test_every_page_against_every_caller(guarded, scheme, caller, status):
    token = (TOKENS[caller] or "").encode()
    credentials = token if scheme == "Bearer" else base64.b64encode(b"anyone:" + token)
    headers = {"Authorization": scheme.encode() + b" " + credentials} if token else {}
    for path in ("/", "/metrics"):
        response = get(guarded, path, headers)
        # That may be the login of a proxy in front, so the page must come, to ask for the token.
        assert response.status == (200 if (path, scheme, caller) == ("/", "Basic", "wrong") else status)
        assert status == 200 or "secrets" not in response.text
    assert get(guarded, "/healthz", headers).status == 200


def test_a_wrong_token_or_one_in_the_url_opens_nothing(guarded, connect):
    with pytest.raises(InvalidStatus, match="401"):
        connect(guarded, token="guess")
    assert get(guarded, "/metrics?token=alice-token").status == 401
    for token in ("guess", ""):
        with pytest.raises(Refused, match="unauthorized"):
            Producer(guarded.url, token=token).send(1, "orders.a")
    with Producer(guarded.url, token="root-tökén") as producer:
        assert producer.send(1, "secrets") == 1


@pytest.mark.parametrize(
    ("queue", "bindings"),
    [
        ("#", None),
        ("orders.#", None),
        ("*.a", None),
        ("orders.a|secrets", None),
        ("dead-letter", None),
        ("orders.x", ["#"]),
        ("orders.x", ["orders.x|secrets"]),
        ("orders.a", ["secrets"]),
        ("orders.x", [{"key": "secrets"}]),
        ("orders.x", [{"exchange": "theirs"}]),
        ("orders.x", [{"exchange": "missing"}]),
        (["orders.x", "secrets"], None),
    ],
)
def test_no_way_of_subscribing_reads_outside_a_grant(log_in, queue, bindings):
    admin = log_in("root-tökén")
    before = admin.command("queues")
    assert outcome(log_in("alice-token").subscribe, queue, bindings=bindings, ack=True) == "forbidden"
    assert admin.command("queues") == before


def test_a_forbidden_message_is_not_even_dead_lettered_and_its_neighbours_pass(log_in):
    alice = log_in("alice-token")
    keys = ["orders.a", "nowhere", "secrets", "orders.a|secrets", "orders.a"]
    alice.send([{"type": 1, "extend": key, "content": 1, "ref": f"r{n}"} for n, key in enumerate(keys)])
    assert [outcome(alice.answer, f"r{n}") for n in range(5)] == ["ok", "forbidden", "forbidden", "ok", "ok"]
    admin = log_in("root-tökén")
    assert (admin.depth("orders.a"), admin.depth("secrets"), admin.depth("dead-letter")) == (2, 0, 1)


def test_forged_headers_do_not_steer_a_replay(log_in):
    log_in("alice-token").publish(1, "orders.none", headers={"x-queue": "secrets", "x-reason": "rejected"})
    admin = log_in("root-tökén")
    assert (admin.command("replay")["replayed"], admin.depth("secrets")) == (0, 0)


def test_a_wildcard_does_not_grant_dead_letters(log_in):
    assert outcome(log_in("reader-token").subscribe, "dead-letter") == "forbidden"
    assert outcome(log_in(signed(subscribe=["dead-letter"])).subscribe, "dead-letter") == "ok"


def test_another_subscribers_wider_binding_unsubscribes_but_an_admins_does_not(log_in):
    alice = log_in("alice-token")
    alice.subscribe("orders.b")
    log_in("root-tökén").command("bind", queue="orders.b", bindings=["announcements"])
    assert (alice.settle(), list(alice.errors)) == ([], [])
    log_in("reader-token").subscribe("orders.b", bindings=["secrets"])
    log_in("root-tökén").publish("hidden", "secrets")
    assert (alice.error()["extend"], alice.settle()) == ("forbidden", [])
    assert outcome(alice.subscribe, "orders.b") == "forbidden"


def test_a_narrower_token_unsubscribes(log_in):
    wire = log_in("reader-token")
    wire.subscribe(["secrets", "orders.a"])
    wire.command("auth", token="alice-token")
    assert [(error["extend"], error["queue"]) for error in wire.errors] == [("forbidden", "secrets")]


def test_a_jwt_grants_its_claims_and_is_never_an_admin(log_in):
    wire = log_in(signed(subscribe=["user.7"], publish=["user.7"], admin=True))
    wire.subscribe("user.7")
    assert wire.publish(1, "user.7") == 1
    assert outcome(wire.subscribe, "user.8") == outcome(wire.command, "queues") == "forbidden"


@pytest.mark.parametrize(
    "make",
    [
        lambda: signed(-5, subscribe=["#"]),
        lambda: signed(secret="t" * 64, subscribe=["#"]),
        lambda: signed(algorithm="HS512", subscribe=["#"]),
        lambda: signed(secret=None, algorithm="none", subscribe=["#"]),
        lambda: signed(subscribe="user.#"),
        lambda: signed(sub="a login token of the same app"),
        lambda: base64.urlsafe_b64encode(rb'{"alg":"HS256","crit":["\ud800"]}').decode().rstrip("=") + ".e30.AA",
        lambda: jwt.encode({"subscribe": ["#"]}, jwt.Key.from_secret(SECRET)),
    ],
)
def test_a_faulty_jwt_is_refused(log_in, make):
    assert outcome(log_in, make()) == "unauthorized"


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: signed(subscribe=["q"], nbf=time.time() + 2), "ok"),
        (lambda: signed(subscribe=["q"], sub=42, jti=7), "ok"),
        (lambda: f" {signed(subscribe=['q'])}\r\n", "ok"),
        (lambda: "alice-token\n", "ok"),
        (lambda: signed(900, subscribe=["q"], nbf=time.time() + 600), "unauthorized"),
        (lambda: signed(subscribe=["q"], aud="another app"), "unauthorized"),
    ],
)
def test_tokens_as_apps_really_make_them(log_in, make, expected):
    assert outcome(log_in, make()) == expected


def test_with_an_audience_a_jwt_must_name_it(start, connect):
    wire = connect(start(token_secret=SECRET, token_audience="hanmq"))
    tokens = [signed(subscribe=["q"], **claims) for claims in ({}, {"aud": "app"}, {"aud": ["app", "hanmq"]})]
    assert [outcome(wire.command, "auth", token=token) for token in tokens] == ["unauthorized", "unauthorized", "ok"]


def test_sizes_are_checked_before_grants(log_in, codec):
    wire, huge = log_in("reader-token", codec), "a." * 500_000
    assert outcome(wire.publish, 1, huge * 30) == outcome(wire.publish, 1, "k", exchange=huge) == "too_large"
    assert outcome(wire.subscribe, huge) == outcome(wire.subscribe, "q", bindings=[huge]) == "too_large"
    assert outcome(wire.command, "purge", queue=huge) == "too_large"


def test_a_jwt_closes_its_connection_when_it_expires_unless_renewed(log_in):
    token = signed(2, subscribe=["q"])
    renewed, lapsed = log_in(token), log_in(token)
    renewed.command("auth", token=signed(subscribe=["q"]))
    assert lapsed.error()["extend"] == "unauthorized"
    with pytest.raises(ConnectionClosed):
        lapsed.raw()
    assert outcome(renewed.subscribe, "q") == "ok"


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({}, True),
        ({"Origin": "http://localhost:3000"}, True),
        ({"Origin": "http://[::1]:3000"}, True),
        ({"Origin": "https://App.example"}, True),
        ({"Origin": "https://other.example"}, False),
        ({"Origin": "http://localhost.other.example"}, False),
        ({"Origin": "null"}, False),
        ({"Host": "rebound.example"}, False),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, False),
    ],
)
def test_without_tokens_only_local_programs_and_pages_are_trusted(start, headers, allowed):
    broker = start(storage="memory", origins=["https://app.example/"])
    upgrade = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
    upgrade["Sec-WebSocket-Key"] = "A" * 22 + "=="
    assert get(broker, "/ws", headers | upgrade).status == (101 if allowed else 403)
    assert [get(broker, path, headers).status for path in ("/", "/metrics")] == [200 if allowed else 403] * 2


def test_basic_needs_an_allowed_origin_and_a_token_that_a_page_knows_does_not(guarded, connect):
    foreign = {"Origin": "https://other.example"}
    with pytest.raises(InvalidStatus, match="403"):
        connect(guarded, headers=foreign | {"Authorization": "Basic " + base64.b64encode(b":alice-token").decode()})
    assert connect(guarded, headers=foreign).command("auth", token="alice-token") == {"user": "alice", "admin": False}


def test_on_another_address_an_admin_token_is_made_once_and_never_logged(serve, connect):
    served = serve('host = "0.0.0.0"\nlog_level = "debug"')
    [token] = re.findall(r"only this once: (\S+)", served.printed)
    file = served.folder / "hanmq-data/admin-token"
    assert (file.read_text().strip(), stat.S_IMODE(file.stat().st_mode)) == (token, 0o600)
    assert token not in served.restart().printed
    assert outcome(connect(served).command, "queues") == "unauthorized"
    assert outcome(connect(served, token=token).command, "auth", token=token) == "ok"
    assert served.events("client_connected")
    assert token not in served.log
    assert outcome(connect(served.restart('host = "0.0.0.0"\nallow_anonymous = true')).command, "queues") == "ok"


def test_tls(start, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    broker = start(tls_cert=str(pem), tls_key=str(pem), queues={"q": {}})
    authority.configure_trust(context := ssl.create_default_context())
    with Producer(broker.url, ssl=context) as producer:
        producer.send_many(["x" * 100_000] * 50, "q")
    wire = Wire(broker.url, ssl=context)
    wire.subscribe("q")
    assert (broker.url[:4], len(wire.take(50))) == ("wss:", 50)
    wire.close()
    with pytest.raises(HanMQError, match="not trusted"):
        Producer(broker.url).send(1, "q")
