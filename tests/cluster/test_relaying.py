"""A standby is healthy only while it can relay, and otherwise says why."""

import re
import socket
import ssl
import subprocess
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from websockets.exceptions import InvalidStatus

from tests.cluster.brokers import health, settled
from tests.support.amqp import Amqp, Closed
from tests.support.proxy import Proxy
from tests.support.served import HANMQ, ROOT, Served, free_port, get
from tests.support.waiting import eventually
from tests.support.wire import Wire

pytestmark = pytest.mark.cluster


def assert_cannot_relay(standby, cause):
    eventually(lambda: cause in health(standby).get("reason", ""))
    assert (get(standby, "/healthz").status, health(standby)["role"]) == (503, "unavailable")
    assert cause in standby.events("role_changed")[-1]["reason"]
    with pytest.raises(InvalidStatus) as refusal:
        Wire(standby.url)
    assert cause in refusal.value.response.body.decode()


@pytest.fixture
def recipe():
    [block] = re.findall(r"(?ms)^```sh\n(openssl.*?)^```", (ROOT / "docs/cluster.md").read_text())
    return block.splitlines()


@pytest.fixture
def tls_node(database, node, tmp_path):
    def tls_node(commands, advertise="localhost"):
        subprocess.run(["sh", "-ec", "\n".join(commands)], cwd=tmp_path, check=True, capture_output=True)
        files = f'tls_cert = "{tmp_path}/broker.pem"\ntls_key = "{tmp_path}/broker.key"'
        broker = node(database, f'{files}\nadvertise = "{advertise}"\n[queues.q]')
        broker.url = f"wss://localhost:{broker.port}/"
        return broker

    return tls_node


def ask_health(broker):
    result = subprocess.run(
        [*HANMQ, "health", "--port", str(broker.port)], cwd=broker.folder, capture_output=True, text=True
    )
    return result.returncode, result.stdout


@pytest.mark.parametrize("certificates", ["shared", "one each"])
def test_the_recipe_for_certificates_works(tls_node, recipe, connect, tmp_path, certificates):
    tls_node(recipe)
    standby = tls_node([] if certificates == "shared" else recipe[1:])
    assert ask_health(standby) == (0, '{"status":"ok","role":"standby","epoch":1}\n')
    trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    assert connect(standby, ssl=trust).publish("x", "q") == 1


@pytest.mark.parametrize(
    ("left_out", "advertise", "cause"),
    [
        ("-addext keyUsage=critical,keyCertSign", "localhost", "CA cert does not include key usage extension"),
        ("cat ca.pem >> broker.pem", "localhost", "unable to get local issuer certificate"),
        ("", "127.0.0.1", "IP address mismatch"),
    ],
)
def test_a_refused_certificate_is_named(tls_node, recipe, left_out, advertise, cause):
    recipe = [line.replace(left_out, "") for line in recipe]
    tls_node(recipe, advertise)
    code, printed = ask_health(tls_node(recipe[1:]))
    assert (code, cause in printed) == (1, True)


def test_an_address_where_nothing_listens(database, node):
    node(database, f'advertise = "127.0.0.1:{free_port()}"')
    assert_cannot_relay(node(database), "its `advertise`, cannot be reached")


def test_an_address_where_another_server_listens(database, node, stack):
    other = stack.enter_context(HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler))
    Thread(target=other.serve_forever, daemon=True).start()
    stack.callback(other.shutdown)
    node(database, f'advertise = "127.0.0.1:{other.server_port}"')
    assert_cannot_relay(node(database), "is not the active broker")


@pytest.mark.parametrize(
    ("host", "cause"), [("127.0.0.1", "shares its `advertise`"), ("localhost", "is not the active broker")]
)
def test_an_address_that_leads_back_to_the_standby(database, node, stack, tmp_path, host, cause):
    standby = Served(tmp_path, f'storage = "{database}"')
    stack.callback(standby.kill)
    node(database, f'advertise = "{host}:{standby.port}"')
    assert_cannot_relay(standby.start(), cause)


def test_an_active_broker_that_asks_for_no_token(database, node):
    node(database)
    assert_cannot_relay(node(database, 'token = "t"'), "asks for no token")


@pytest.fixture
def behind_a_proxy(database, node, stack, tmp_path):
    active = Served(tmp_path)
    stack.callback(active.kill)
    link = stack.enter_context(Proxy(active.port))
    active.configure(f'storage = "{database}"\nadvertise = "127.0.0.1:{link.port}"')
    return active.start(), link, node(database)


def test_a_network_that_fails_between_the_brokers_and_heals(behind_a_proxy, connect):
    active, link, standby = behind_a_proxy
    link.silence()
    assert_cannot_relay(standby, "no answer")
    link.heal()
    settled([active, standby])
    assert connect(standby).command("overview")["epoch"] == 1


def test_a_failed_probe_drops_no_relayed_client(behind_a_proxy, connect):
    _, link, standby = behind_a_proxy
    wire = connect(standby)
    link._listener.shutdown(socket.SHUT_RDWR)
    assert_cannot_relay(standby, "cannot be reached")
    assert wire.command("overview")["epoch"] == 1


def test_amqp_and_http_publishes_are_relayed_and_checked_by_the_active_broker(database, node):
    _, standby = settled([node(database, 'token = "t"\n[queues.q]') for _ in range(2)])
    link = HTTPConnection("127.0.0.1", standby.port, timeout=20)
    for token, status in (("t", 200), ("wrong", 401), ("t", 200)):
        link.request("POST", "/publish/q", token, {"Authorization": f"Bearer {token}"})
        response = link.getresponse()
        assert response.read() and response.status == status
    with pytest.raises(Closed, match="403"):
        Amqp(standby.url, "wrong")
    channel = Amqp(standby.url, "t").channel()
    assert channel.publish("by AMQP", "q")
    assert channel.drain("q") == ["t", "t", "by AMQP"]
