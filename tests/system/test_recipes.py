"""The files in deploy/. Each is checked by its own tool, and what it would start is run as a plain process."""

import configparser
import re
import shlex
import signal
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest
import trustme
import yaml
from playwright.sync_api import expect

from hanmq_client import Admin, Producer
from tests.support.served import ROOT, free_port, hanmq
from tests.support.waiting import eventually
from tests.support.wire import Wire

pytestmark = pytest.mark.system

BIN = Path(sys.executable).parent


def recipe(name, places):
    text = (ROOT / "deploy" / name).read_text()
    return re.sub("|".join(map(re.escape, places)), lambda match: str(places[match[0]]), text)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_systemd_unit_is_valid_and_its_broker_reports_ready_and_reloads(spawn, stack, tmp_path):
    text = recipe("hanmq.service", {"/opt/hanmq/bin": BIN, "/etc/hanmq": tmp_path, "/var/lib/hanmq": tmp_path / "data"})
    (tmp_path / "hanmq.service").write_text(text)
    verified = subprocess.run(["systemd-analyze", "verify", tmp_path / "hanmq.service"], capture_output=True, text=True)
    assert (verified.returncode, "hanmq.service" in verified.stderr) == (0, False), verified.stderr

    (unit := configparser.ConfigParser(interpolation=None)).read_string(text)
    service, port = unit["Service"], free_port()
    systemd = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(str(tmp_path / "notify"))
    systemd.settimeout(20)
    (tmp_path / "config.toml").write_text(f"port = {port}\n")
    env = dict([service["Environment"].split("=")], NOTIFY_SOCKET=str(tmp_path / "notify"))
    broker = spawn(*shlex.split(service["ExecStart"]), env=env)
    assert systemd.recv(100) == b"READY=1" and listens(port)

    (tmp_path / "config.toml").write_text(f"port = {port}\n[queues.added]\n")
    subprocess.run(shlex.split(service["ExecReload"].replace("$MAINPID", str(broker.pid))), check=True)
    with Admin(f"127.0.0.1:{port}") as admin:
        eventually(lambda: admin.queues(search="added"))
    broker.send_signal(signal.SIGTERM)
    assert broker.wait(20) == 0 and any((tmp_path / "data").iterdir())


@pytest.mark.parametrize("own_login", [False, True])
def test_nginx_serves_the_dashboard_and_clients_under_a_prefix(browser, serve, spawn, stack, tmp_path, own_login):
    broker, port, authority = serve('token = "secret"\n[queues.q]'), free_port(), trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "site.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "logins").write_text("ada:{PLAIN}proxy\n")
    places = {"/etc/ssl/example.org.pem": pem, "/etc/ssl/private/example.org.key": pem}
    site = recipe("nginx.conf", places | {"443": f"127.0.0.1:{port}", "9993": broker.port})
    login = f"auth_basic site; auth_basic_user_file {tmp_path}/logins;" * own_login
    folders = "".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders}{login}\n{site} }}"
    (tmp_path / "nginx.conf").write_text(main)
    spawn("/usr/sbin/nginx", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr")
    eventually(lambda: listens(port))

    url = f"https://127.0.0.1:{port}/hanmq"
    credentials = {"username": "ada", "password": "proxy"} if own_login else None
    page = stack.enter_context(browser.new_context(ignore_https_errors=True, http_credentials=credentials)).new_page()
    page.goto(url)
    page.get_by_label("Admin token").fill("secret")
    page.get_by_role("button", name="Log in").click()
    page.get_by_role("link", name="q", exact=True).click()
    expect(page.locator("#messages")).to_have_text("No messages.")
    if not own_login:
        trust = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        wire = Wire(f"{url.replace('https', 'wss')}/", token="secret", ssl=trust)
        stack.callback(wire.drop)
        wire.subscribe("q", ack=True)
        curl = ["curl", "-fs", "--noproxy", "*", "--cacert", tmp_path / "ca.pem", "--oauth2-bearer", "secret"]
        subprocess.run([*curl, "--json", "[1]", f"{url}/publish/q"], check=True)
        assert wire.contents(1) == [[1]]


def test_the_kubernetes_manifest_is_valid_and_its_pod_keeps_messages_and_reloads(spawn, tmp_path):
    subprocess.run([BIN / "kubernetes-validate", "--strict", ROOT / "deploy/kubernetes.yaml"], check=True)
    port = free_port()
    places = {"/etc/hanmq": tmp_path, "/data": tmp_path, "9993": port}
    config, _, stateful_set = yaml.safe_load_all(recipe("kubernetes.yaml", places))
    [container] = stateful_set["spec"]["template"]["spec"]["containers"]
    (tmp_path / "config.toml").write_text(config["data"]["config.toml"])
    env = {container["env"][0]["name"]: "secret", "HANMQ_PORT": str(port)}

    def start_pod():
        pod = spawn(BIN / "hanmq", *container["args"], env=env)
        eventually(lambda: listens(container["readinessProbe"]["tcpSocket"]["port"]))
        return pod

    pod = start_pod()
    with Producer(f"127.0.0.1:{port}", token="secret") as producer:
        assert producer.send("kept", "email.welcome") == 1
    pod.kill()
    pod.wait()
    start_pod()
    env["HANMQ_URL"] = f"127.0.0.1:{port}"
    assert hanmq("consume", "emails", "--count", 1, env=env).stdout == "kept\n"
    (tmp_path / "config.toml").write_text(config["data"]["config.toml"] + "[queues.added]")
    assert hanmq("reload", env=env).returncode == 0
    assert "added" in hanmq("queues", env=env).stdout
