import json
import os
import pty
import re
import signal
import subprocess

import pytest

from hanmq.config import ConfigError, load_config
from tests.support.served import HANMQ, ROOT, get, hanmq, metric
from tests.support.waiting import eventually

CLEAN = 'port = 1234\n[queues."队列"]\nbindings = ["é.#"]\n'


def test_flags_beat_variables_which_beat_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "c.toml").write_text('port = 1\nkeepalive = 1\nhost = "localhost"\nstorage = "data"')
    for name, value in {"PORT": "2", "KEEPALIVE": "2.5", "ORIGINS": "https://a, https://b", "URL": "x"}.items():
        monkeypatch.setenv(f"HANMQ_{name}", value)
    config = load_config(file, port=0, host=None)
    assert (config.port, config.keepalive, config.host) == (0, 2.5, "localhost")
    assert (config.origins, config.storage) == (["https://a", "https://b"], str(tmp_path / "data"))


@pytest.mark.parametrize("saved", [CLEAN.encode("utf-8-sig"), CLEAN.replace("\n", "\r\n").encode()])
def test_a_file_saved_on_windows_means_the_same(tmp_path, saved):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "saved").write_bytes(saved)
    assert load_config(tmp_path / "saved") == load_config(tmp_path / "clean")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ('host = "é"'.encode("cp1252"), "not UTF-8"),
        ("host = “a”".encode(), "line 1"),
        (b"prot = 1", "unknown key `prot`; did you mean `port`"),
        (b'port = "80"', "`port`"),
        (b"[queues.q]\ntransfer_size = 0", "`queues.q.transfer_size`"),
        (b"[queues.q]\nbinding = []", "`queues.q`: unknown key `binding`"),
        (b"[queues.q]\ndead_letter = true", "`queues.q.dead_letter`"),
        (b"[queues.a.b]", "needs quotes"),
        (b"[queues.q]\npriority = 1", "did you mean `transfer_size`"),
        (b'max_memory = "1GB"', "sizes are bytes"),
        (b'[queues.q]\nprepare = "hooks.shout"', "module:function"),
        (b'storage = "Memory"', '`storage`: give "memory"'),
        (b'storage = ":memory:"', '`storage`: give "memory"'),
        (b'storage = "host=db dbname=mq password=hunter2"', "postgresql:// URL"),
        (b'token = " "', "blank"),
        (b'tls_cert = "a"', "`tls_key`"),
        (b'token_secret = "hunter2"', "`token_secret`"),
        (b'storage = "mysql://me:hunter2@db"', "`storage`"),
        (b'[users.a]\ntoken = "hunter2"\n[users.b]\ntoken = "hunter2"', "user 'a' and the user 'b' have the same"),
        (b'token = "hunter2"\n[users.b]\ntoken = "hunter2"', "user 'b' and the admin .*HANMQ_TOKEN"),
        (b'token = ""', "of the admin .* is blank"),
        (b'[queues.q]\nrate_limit = "10/s"', "deliveries a second"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause_and_shows_no_secret(tmp_path, text, cause):
    (file := tmp_path / "c.toml").write_bytes(text)
    with pytest.raises(ConfigError, match=cause) as refusal:
        load_config(file)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "env", "cause"),
    [
        ("", {"HANMQ_KEEPALIVE": "soon"}, "HANMQ_KEEPALIVE"),
        ('[queues.q]\nbindings = [{exchange = "x"}]', {}, "`queues.q`: There is no exchange 'x'"),
        ('tls_cert = "a"\ntls_key = "a"', {}, "`tls_cert`"),
        ('storage = "no_such:Store"', {}, "no_such:Store"),
        ('storage = "config.toml"', {}, "config.toml"),
        ('storage = "postgresql://me:hunter2@127.0.0.1/db?nonsense=1"', {}, "PostgreSQL URL"),
    ],
)
def test_a_start_that_fails_says_why_in_one_line(tmp_path, text, env, cause):
    (tmp_path / "config.toml").write_text(text)
    result = hanmq("serve", "--port", 0, cwd=tmp_path, env=env | {"HANMQ_MAX_CONNECTIONS": "100"})
    [line] = result.stderr.splitlines()
    assert (result.returncode, cause in line, "hunter2" in line) == (1, True, False)


def test_a_folder_that_was_made_with_such_a_name_still_opens(serve, connect):
    served = serve('storage = "./Memory"')
    connect(served).declare("q")
    assert connect(served.restart('storage = "Memory"')).queue("q")


def test_it_starts_beside_a_kubernetes_service_of_its_name(serve, monkeypatch):
    monkeypatch.setenv("HANMQ_PORT", "tcp://192.0.2.1:9993")
    assert load_config(ROOT / "config.toml").port == 9993
    served = serve()
    assert hanmq("health", "--port", served.port, cwd=served.folder).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_stray_signal_is_logged_and_stops_nothing(serve, connect, number):
    served = serve()
    served.process.send_signal(number)
    assert eventually(lambda: served.events("signal_ignored"))[0]["signal"] == number.name
    assert connect(served).declare("q")


def test_a_port_in_use_is_named(serve, tmp_path):
    result = hanmq("serve", "--port", serve().port, "--storage", "memory", cwd=tmp_path)
    assert (result.returncode, "already in use" in result.stderr.lower()) == (1, True)


def test_the_shipped_file_and_every_line_of_the_starter_load(tmp_path):
    assert list(load_config(ROOT / "config.toml").queues) == ["American", "China", "UK"]
    assert [hanmq("init", cwd=tmp_path).returncode for _ in range(2)] == [0, 1]
    file = tmp_path / "config.toml"
    file.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", file.read_text()))
    assert list(load_config(file).users) == ["alice"]


def test_logs_are_json_in_a_pipe_and_readable_on_a_terminal(serve, tmp_path):
    assert all(json.loads(line)["timestamp"] for line in serve().log.splitlines())
    ours, theirs = pty.openpty()
    command = [*HANMQ, "serve", "--port", "0", "--storage", "memory"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=theirs) as process:
        assert re.fullmatch(rb"HanMQ is ready at ws://127.0.0.1:\d+/\n", process.stdout.readline())
        process.terminate()
    shown = os.read(ours, 9999).decode()
    assert "started" in shown
    assert "{" not in shown


def test_metrics_count_and_escape(broker, wire):
    name = 'a"\\\nb'
    wire.subscribe(name, ack=True)
    wire.subscribe(["t1", "t2"], prefetch=0)
    for key in (name, name, "t1", "t2", "nowhere"):
        wire.publish("four", key)
    assert metric(broker, r'hanmq_queue_size_bytes{queue="a\"\\\nb",temporary="false"}') == 8
    assert metric(broker, 'hanmq_queue_ready_messages{queue="",temporary="true"}') == 2
    assert metric(broker, "hanmq_unroutable_messages_total") == 1
    assert metric(broker, "hanmq_commit_duration_seconds_count") >= 3
    wire.command("delete", queue="t1")
    assert metric(broker, 'hanmq_queue_published_messages_total{queue="",temporary="true"}') == 2


def test_other_http_requests_get_plain_answers(broker):
    assert json.loads(get(broker, "/healthz").text) == {"status": "ok", "role": "active", "epoch": 0}
    assert [get(broker, "/", method=method).status for method in ("HEAD", "POST")] == [200, 405]
    assert get(broker, "/../config.toml").status == 404
    assert "default-src 'none'" in get(broker, "/").headers["Content-Security-Policy"]
