import json
import os
import pty
import re
import subprocess
from itertools import islice

import pytest
import trustme

from hanmq import __version__
from hanmq.cli import app
from hanmq_client import Consumer
from tests.support.served import HANMQ, free_port, hanmq
from tests.support.waiting import eventually

HOSTILE = "\x1b]0;owned\x07\x9b2J\r\n[bold]\u202e"


@pytest.fixture
def run(broker):
    return lambda *arguments, **options: hanmq(*arguments, env={"HANMQ_URL": broker.url}, **options)


def on_terminal(broker, *arguments, typed=""):
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode())
    env = os.environ | {"HANMQ_URL": broker.url, "COLUMNS": "200", "TERM": "xterm"}
    with subprocess.Popen([*HANMQ, *arguments], stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", 0) as screen, pytest.raises(OSError):
            while True:
                shown += screen.read(9999)
    return process.returncode, shown.decode()


def test_version_and_help():
    assert hanmq("--version").stdout == f"hanmq {__version__}\n"
    listed = hanmq("--help").stdout
    for command in app.registered_commands:
        assert f"\n  {command.callback.__name__} " in listed
        assert f"hanmq {command.callback.__name__}" in command.callback.__doc__
    assert hanmq("publish").returncode == 2


def test_no_broker_is_one_line():
    result = hanmq("queues", "--url", f"localhost:{free_port()}")
    assert (result.returncode, len(result.stderr.splitlines()), "Cannot reach" in result.stderr) == (3, 1, True)


def test_a_refusal_is_one_line(start):
    url = start(token="secret").url
    result = hanmq("publish", "k", "x", "--url", url)
    assert (result.returncode, result.stderr.count("\n"), "needs a token" in result.stderr) == (1, 1, True)
    assert hanmq("queues", "--url", url, "--token", "secret").returncode == 0


@pytest.mark.parametrize("data", [b"a\n\n\xc3\xa9 b\n", b"\xef\xbb\xbfa\r\n\r\n\xc3\xa9 b", b"a\r\r\xc3\xa9 b\r"])
def test_lines_go_in_and_come_out(run, wire, data):
    wire.declare("q")
    assert json.loads(run("publish", "q", "--json", input=data, text=False).stdout) == {"published": 3, "unroutable": 0}
    run("publish", "q", "fourth", "--header", "n=1", "--header", "s=x", "--ttl", 60)
    assert run("consume", "q", "--count", 3).stdout == "a\n\né b\n"
    last = json.loads(run("consume", "q", "--count", 1, "--json").stdout)
    assert (last["content"], last["headers"], last["attempt"], wire.depth("q")) == ("fourth", {"n": 1, "s": "x"}, 1, 0)


def test_python_words_are_values_in_a_setting_and_text_in_a_header(run, wire):
    run("declare", "q", "dead_letter=False", "ttl=None")
    run("publish", "q", "x", "--header", "discount=none", "--header", "answer=False")
    assert wire.queue("q")["settings"]["dead_letter"] is False
    assert wire.command("peek", queue="q")[0]["headers"] == {"discount": "none", "answer": "False"}


def test_a_line_that_is_not_utf8_is_named(run, wire):
    wire.declare("q")
    result = run("publish", "q", input=b"fine\ncaf\xe9\n", text=False)
    assert (result.returncode, b"Line 2 is not UTF-8" in result.stderr, wire.depth("q")) == (1, True, 1)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32-le"])
def test_text_in_a_wide_encoding_is_refused(run, wire, encoding):
    wire.declare("q")
    result = run("publish", "q", input="one\ntwo\n".encode(encoding), text=False)
    assert (result.returncode, b"Line 1 is not UTF-8" in result.stderr, wire.depth("q")) == (1, True, 0)


def test_numbers_keep_their_digits(run, wire):
    wire.declare("q")
    numbers = "[12345678901234567.89,19.90,1724442618569203714,1e999]"
    wire.send(f'[{{"type":1,"extend":"q","content":{numbers},"headers":{{"n":{numbers}}}}}]')
    wire.send(f'{{"type":1,"extend":"q","content":{numbers}}}')
    run("publish", "q", "x", "--header", "price=19.90")
    peeked = run("peek", "q", "--json").stdout
    assert (peeked.count(numbers), '"price":19.90' in peeked) == (3, True)
    assert run("consume", "q", "--count", 1, "--json").stdout.count(numbers) == 2
    assert run("consume", "q", "--count", 1).stdout == f"{numbers}\n"


def test_an_untrusted_certificate_is_named_as_the_cause(start, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    said = hanmq("queues", "--url", start(tls_cert=str(pem), tls_key=str(pem)).url).stderr
    assert ("not trusted" in said, "SSL_CERT_FILE" in said, "hanmq serve" in said) == (True, True, False)


def test_a_closed_pipe_acks_nothing(run, wire):
    wire.declare("q")
    wire.fill("q", range(5))
    reading, writing = os.pipe()
    os.close(reading)
    result = run("consume", "q", capture_output=False, stdout=writing, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr.count("\n"), wire.depth("q")) == (141, 1, 5)
    assert "Traceback" not in run("queues", capture_output=False, stdout=writing, stderr=subprocess.PIPE).stderr


def test_listen_takes_nothing_from_anyone(broker, wire):
    wire.declare("news.#")
    command = [*HANMQ, "listen", "#", "--count", "2", "--url", broker.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as listener:
        listener.stderr.readline()
        wire.publish({"n": 1}, "news.a")
        assert wire.publish("unwanted", "other") == 1
        assert listener.stdout.read() == 'news.a\t{"n":1}\nother\tunwanted\n'
    assert (wire.depth("news.#"), wire.depth("dead-letter"), len(wire.command("queues"))) == (1, 1, 2)


def test_an_endless_publish_stops_at_the_first_refusal(broker):
    command = [*HANMQ, "publish", "k", "--exchange", "missing", "--url", broker.url]
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        result = subprocess.run(command, stdin=endless.stdout, capture_output=True, text=True, timeout=60)
        endless.kill()
    assert (result.returncode, result.stderr.count("\n"), "not_found" in result.stderr) == (1, 1, True)


def test_control_characters_never_reach_a_terminal(broker, wire):
    wire.declare(HOSTILE)
    wire.fill(HOSTILE, [HOSTILE] * 2)
    commands = [["queues"], ["queues", "--json"], ["peek", HOSTILE], ["consume", HOSTILE, "--count", "1"]]
    for command in [*commands, ["delete", HOSTILE, "--yes"], ["peek", HOSTILE]]:
        _, shown = on_terminal(broker, *command)
        assert "owned" in shown
        assert "[bold]" in shown
        assert not any(control in shown for control in ("\x1b]", "\x07", "\x9b", "\u202e"))


def test_declare_and_list(run, wire):
    run("declare", "events", "--kind", "fanout")
    run("declare", "audit", "--exchange", "events", "transfer_size=9", "durable=false", "overflow=drop_oldest")
    run("publish", "any", "x", "--exchange", "events")
    [audit] = json.loads(run("queues", "aud", "--json").stdout)
    assert (audit["ready"], audit["settings"]["durable"], audit["settings"]["overflow"]) == (1, False, "drop_oldest")
    assert run("queues").stdout.splitlines()[1].split("\t")[:3] == ["audit", "9", "1"]
    assert "hanmq-cli" in run("connections").stdout
    assert "did you mean `ttl`" in run("declare", "q", "tll=1").stderr


def test_deleting_messages_needs_a_yes(broker, run, wire):
    wire.declare("q")
    wire.fill("q", range(3))
    assert [run(command, "q").returncode for command in ("purge", "delete")] == [1, 1]
    assert on_terminal(broker, "purge", "q", typed="n\n")[0] == 1
    assert run("purge", "q", "--dry-run").stdout == "Would purge 3 messages.\n"
    assert on_terminal(broker, "purge", "q", "--limit", "1", typed="y\n")[0] == 0
    assert run("delete", "q", "--yes", "--json").stdout == "2\n"


def test_an_unroutable_message_is_reported_peeked_and_replayed(run, wire):
    assert "no queue is bound" in run("publish", "q", "early").stderr
    assert run("peek").stdout.splitlines()[1].split("\t")[1:5] == ["q", "early", "", "unroutable"]
    assert run("replay").returncode == 1
    wire.declare("q")
    assert run("replay", "--reason", "unroutable").stdout == "Replayed 1 message.\n"


def test_one_cause_is_listed_and_replayed_wherever_its_letters_are(run, wire, broker):
    wire.declare("own.dead")
    wire.declare("q", max_attempts=1, dead_letter="own.dead")
    wire.fill("q", ["smtp down", "bad address", "smtp down"])
    with Consumer(broker.url) as consumer:
        consumer.register("q")
        for message in islice(consumer, 3):
            message.nack(error=message.content)
    eventually(lambda: wire.queue("own.dead")["ready"] == 3)
    rows = [line.split("\t") for line in run("causes").stdout.splitlines()[1:]]
    assert [row[1:] for row in rows] == [
        ["1", "own.dead", "q", "max_attempts", "bad address"],
        ["2", "own.dead", "q", "max_attempts", "smtp down"],
    ]
    assert run("replay", "--cause", rows[1][0]).stdout == "Replayed 2 messages.\n"
    assert [message["content"] for message in wire.command("peek", queue="q")] == ["smtp down"] * 2
    assert "No dead letter in dead-letter matches" in run("replay", "--from", "typo").stderr
    assert run("purge", "own.dead", "--cause", rows[0][0], "--yes").stdout == "Purged 1 message.\n"


def test_json_is_published_as_json_up_to_a_line_that_is_not(run, wire):
    wire.declare("q")
    assert run("publish", "q", '{"order": 42}', "--json-content").returncode == 0
    result = run("publish", "q", "--json-content", input='\ufeff[1]\r\n\r\n"two"\nthree\n4\n')
    assert result.returncode == 1 and re.search("Line 4 is not JSON: .* 2 messages came before it", result.stderr)
    assert "An argument is not JSON" in run("publish", "q", "", "--json-content").stderr
    assert [message["content"] for message in wire.command("peek", queue="q")] == [{"order": 42}, [1], "two"]
    assert "q (no_consumer): Messages wait" in run("queues").stderr
    assert "that the routing key 'q' leads to" in run("cancel", "nothing", "q").stderr


def test_bench_cleans_up(run, wire):
    assert json.loads(run("bench", "--count", 2000, "--json").stdout)["per_second"] > 0
    eventually(lambda: len(wire.command("queues")) == 1)
    assert wire.command("overview")["totals"]["acked"] >= 2000


def test_health(serve, tmp_path):
    served = serve()
    assert hanmq("health", "--port", served.port, cwd=tmp_path).returncode == 0
    served.kill()
    assert hanmq("health", "--port", served.port, cwd=tmp_path).returncode == 3


def test_simulate():
    result = hanmq("simulate", "--seconds", 0.3, "--prepare", 0.01, "--channels", 10)
    assert (result.returncode, "lost        0\nreordered   0" in result.stdout) == (0, True)
