"""A changed config is taken up while the broker runs, whole or not at all."""

import signal
import socket
import ssl
import threading

import pytest
import trustme
from cryptography.hazmat.primitives.serialization import (
    BestAvailableEncryption,
    Encoding,
    PrivateFormat,
    load_pem_private_key,
)

from hanmq.testing import Broker
from hanmq_client import Admin, Consumer, Producer
from tests.support.amqp import Amqp, Closed
from tests.support.served import hanmq
from tests.support.waiting import eventually
from tests.support.wire import Error, Wire

GOOD = 'token = "root"\n[exchanges.x]\n[queues.q]\n[queues.events]\nretain = 60\n'


def user(name, grant='["q"]'):
    return f'[users.{name}]\ntoken = "{name}"\npublish = {grant}\nsubscribe = {grant}\n'


@pytest.fixture
def file(tmp_path):
    (file := tmp_path / "config.toml").write_text(GOOD + user("ada"))
    return file


@pytest.fixture
def broker(file, stack):
    return stack.enter_context(Broker(file))


@pytest.fixture
def wire(broker, connect):
    return connect(broker, token="root")


def test_under_load_only_the_removed_user_is_dropped_and_nothing_is_lost(serve, tmp_path, stack, monkeypatch):
    authorities = [trustme.CA(), trustme.CA()]
    trusting = [ssl.create_default_context(cadata=one.cert_pem.bytes().decode()) for one in authorities]
    authorities[0].cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))

    def config(authority, *users):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
        return 'tls_cert = "both.pem"\ntls_key = "both.pem"\n' + GOOD + "".join(map(user, users))

    served = serve(config(authorities[0], "stays", "leaves"))
    url, sent, received, stop = served.url.replace("ws:", "wss:"), [], [], threading.Event()
    leaving = Wire(url, token="leaves", ssl=trusting[0])
    leaving_too = Amqp(url, "leaves", wrap=lambda sock: trusting[0].wrap_socket(sock, server_hostname="127.0.0.1"))
    # These trust only the old certificate, so they could not connect again.
    producer, consumer = (stack.enter_context(client(url, token="stays")) for client in (Producer, Consumer))
    consumer.register("q")
    consumer.on_message(lambda message: received.append(message.content))

    def load():
        while not stop.is_set():
            producer.send_many(batch := list(range(len(sent), len(sent) + 100)), "q")
            sent.extend(batch)

    (loader := threading.Thread(target=load)).start()
    stack.callback(stop.set)
    eventually(lambda: len(received) > 500)
    served.configure(config(authorities[1], "stays", "joins"))
    served.process.send_signal(signal.SIGHUP)
    assert leaving.error()["extend"] == "unauthorized"
    with pytest.raises(Closed, match="403.*reloaded"):
        leaving_too.wait(0)
    assert Wire(url, token="joins", ssl=trusting[1]).command("auth", token="joins")["user"] == "joins"
    with pytest.raises(ssl.SSLCertVerificationError):
        Wire(url, token="stays", ssl=trusting[0])
    so_far = len(sent)
    eventually(lambda: len(sent) > so_far + 500)
    stop.set()
    loader.join()
    assert eventually(lambda: len(received) >= len(sent) and received) == sent
    assert len(served.events("client_dismissed")) == 2


def test_queues_templates_schedules_and_grants_are_applied_and_the_rest_is_named(broker, file, wire, connect):
    (ada := connect(broker, token="ada")).subscribe("q")
    changes = """
        [queues.new]
        bindings = [{exchange = "y", key = "k"}]
        [exchanges.y]
        [templates."t.*"]
        transfer_size = 9
        [schedules.often]
        cron = "* * * * * *"
        key = "k"
        exchange = "y"
    """
    hooked = GOOD.replace("[queues.q]", '[queues.q]\nprepare = "tests.support.hooks:shout"')
    file.write_text("max_batch = 5\n" + hooked + user("ada", '["new"]') + changes)
    assert wire.command("reload") == {
        "applied": ["queues", "exchanges", "templates", "schedules", "users"],
        "restart": ["max_batch", "queues.q.prepare"],
    }
    assert (ada.error()["extend"], wire.declare("t.a")["settings"]["transfer_size"]) == ("forbidden", 9)
    ada.subscribe("new")
    assert ada.receive()["extend"] == "k" and wire.command("schedules")[0]["name"] == "often"
    file.write_text(GOOD)
    wire.command("reload")
    assert (wire.command("schedules"), wire.queue("new")["settings"]["bindings"]) == ([], [])


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("[oops", "not valid TOML"),
        ("[queues.z]\nttll = 1", r"did you mean `ttl`\?(?= )"),
        ('[queues.z]\nbindings = [{exchange = "missing"}]', "queues.z.*no exchange 'missing'"),
        ('[queues.z]\nsource = "q"', "queues.z.*needs a stream"),
        ("[queues.declared]\nretain = 5", "is no stream"),
        ('[queues.z]\nprepare = "missing:hook"', "cannot load"),
        ('[schedules.z]\ncron = "@daily"\nkey = "k"\nexchange = "missing"', "schedules.z"),
        (None, "no users and no token"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_changes_nothing_and_says_why(broker, file, wire, connect, ending, words):
    wire.declare("declared")
    before = [wire.command(name) for name in ("queues", "exchanges")]
    start = 'token = "root"\n[exchanges.x]\nkind = "fanout"\n[queues.first]\n' + user("bob")
    file.write_text("" if ending is None else start + ending)
    with pytest.raises(Error, match=f"{words}.*Nothing has changed"):
        wire.command("reload")
    assert [wire.command(name) for name in ("queues", "exchanges")] == before
    assert connect(broker, token="ada").publish(1, "q") == 1
    with pytest.raises(Error, match="unauthorized"):
        wire.command("auth", token="bob")


def test_only_an_admin_reloads_and_only_from_a_file(broker, connect, start):
    with pytest.raises(Error, match="forbidden"):
        connect(broker, token="ada").command("reload")
    with Admin(start().url) as admin, pytest.raises(Exception, match="not started from a config file"):
        admin.reload()


def test_systemd_is_told_when_it_is_ready_and_the_command_line_reloads(serve, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{tmp_path.name}-{id(systemd)}")
        systemd.settimeout(20)
        served = serve("[queues.q]", env={"NOTIFY_SOCKET": "@" + systemd.getsockname()[1:].decode()})
        assert systemd.recv(99) == b"READY=1"
    served.configure("keepalive = 5\n[queues.other]")
    assert (
        "Changed: queues.\nThese take effect only after a restart: keepalive"
        in hanmq("reload", "--url", served.url).stderr
    )
    (tmp_path / "config.toml").unlink()
    served.process.send_signal(signal.SIGHUP)
    assert "Cannot read" in eventually(lambda: served.events("reload_failed"))[0]["reason"]


def test_an_admin_that_changes_its_own_token_is_answered_and_then_dropped(file, broker, wire):
    file.write_text(GOOD.replace("root", "new") + user("ada"))
    assert wire.command("reload") == {"applied": ["token"], "restart": []}
    assert wire.error()["extend"] == "unauthorized"
    file.write_text(GOOD + user("ada"))
    assert hanmq("reload", "--url", broker.url, "--token", "new").returncode == 0


def test_an_edited_hook_is_named_as_needing_a_restart(serve, tmp_path, connect):
    (hooks := tmp_path / "edited.py").write_text("def first(message): ...")
    served = serve('[queues.q]\nprepare = "edited:first"')
    wire = connect(served)
    assert wire.command("reload")["restart"] == []
    hooks.write_text("def second(message): ...")
    assert wire.command("reload")["restart"] == [str(hooks)]
    served.configure('[queues.other]\nprepare = "edited:second"')
    with pytest.raises(Error, match="only at a restart"):
        wire.command("reload")


def test_a_user_that_is_removed_during_its_amqp_handshake_is_refused(file, broker, wire):
    class Slow(Amqp):
        def send(self, channel, method):
            if method.NAME == "Connection.Open":
                file.write_text(GOOD)
                wire.command("reload")
            super().send(channel, method)

    with pytest.raises(Closed, match="403"):
        Slow(broker.url, "ada")


def test_a_renewed_certificate_is_reported_and_a_bad_key_is_named(file, tmp_path, stack, connect):
    authority, key = trustme.CA(), tmp_path / "key.pem"

    def issue():
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
        issued.private_key_pem.write_to_path(key)

    issue()
    file.write_text('tls_cert = "cert.pem"\ntls_key = "key.pem"\n' + GOOD)
    trusting = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    wire = connect(stack.enter_context(Broker(file)), token="root", ssl=trusting)
    assert wire.command("reload")["applied"] == []
    issue()
    assert wire.command("reload")["applied"] == ["tls_cert"]
    locked = Encoding.PEM, PrivateFormat.PKCS8, BestAvailableEncryption(b"secret")
    key.write_bytes(load_pem_private_key(key.read_bytes(), None).private_bytes(*locked))
    with pytest.raises(Error, match="`tls_key` has a passphrase"):
        wire.command("reload")
    key.unlink()
    with pytest.raises(Error, match=r"No such file.*key\.pem"):
        wire.command("reload")


def test_a_queue_that_is_made_again_and_the_loss_of_the_last_admin_are_reported(file, broker, wire):
    wire.command("delete", queue="q")
    assert wire.command("reload") == {"applied": ["queues.q"], "restart": []}
    file.write_text(GOOD.removeprefix('token = "root"') + user("ada"))
    assert "No admin is left" in hanmq("reload", "--url", broker.url, "--token", "root").stderr
