"""Programs written for release 0.1.0, run on its clients against this broker.

They stand for users' programs, so a change to the broker that breaks one is mended in the broker.
"""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import jwt
import pytest

from hanmq import __version__
from tests.support import released

pytestmark = pytest.mark.released

HERE = Path(__file__).parent
SECRET = "s" * 32
CONFIG = f"""
token = "admin"
token_secret = "{SECRET}"
keepalive = 1
max_frame = 1000000

[users.orders]
token = "orders"
publish = ["orders.#"]
subscribe = ["orders.#"]
"""


def programs(file, pattern):
    names = re.findall(pattern, (HERE / file).read_text())
    assert names
    return names


@pytest.fixture
def broker(serve):
    return serve(CONFIG)


@pytest.fixture
def env(broker):
    signed = jwt.encode({"exp": time.time() + 600, "publish": ["orders.#"]}, jwt.Key.from_secret(SECRET))
    return os.environ | {"HANMQ_URL": broker.url, "HANMQ_TOKEN": "admin", "JWT": signed}


@pytest.fixture
def start_program(env, stack):
    def start_program(*command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        program = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
        stack.callback(program.kill)
        return program

    return start_program


def see_through(program, broker):
    """A program asks for a restart or a crash by printing its name, and says when it is done."""
    actions = {"restart\n": broker.restart, "crash\n": broker.crash_and_restart}
    while (line := program.stdout.readline()) in actions:
        actions[line]()
        print(file=program.stdin)
    assert (line, program.wait(30)) == ("done\n", 0)


@pytest.mark.parametrize("name", programs("programs.py", r"@program\n(?:async )?def (\w+)"))
def test_python(start_program, broker, name):
    see_through(start_program(*released.PYTHON, HERE / "programs.py", name), broker)


@pytest.mark.parametrize("name", programs("programs.mjs", r"(?m)^  async (\w+)\("))
def test_javascript(start_program, broker, name):
    see_through(start_program("node", HERE / "programs.mjs", released.JS_CLIENT, name), broker)


@pytest.fixture
def run(env, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")

    def run(*arguments, code=0, input=""):
        command = [*released.HANMQ, *map(str, arguments)]
        result = subprocess.run(command, env=env, cwd=folder, input=input, capture_output=True, text=True, timeout=60)
        assert result.returncode == code, result.stderr
        return result.stderr if code else result.stdout

    return run


def test_the_clients_are_the_releases_and_the_broker_is_not(run, broker, connect):
    assert run("--version") == "hanmq 0.1.0\n"
    assert connect(broker, token="admin").command("overview")["version"] == __version__ != "0.1.0"


def test_the_command_line_publishes_and_consumes(run):
    run("declare", "logs", "--bind", "logs.#", "max_messages=100")
    assert json.loads(run("publish", "logs.web", "--json", input="a\né\n")) == {"published": 2, "unroutable": 0}
    run("publish", "logs.db", "third", "--header", "n=1", "--ttl", 60)
    assert run("consume", "logs", "--count", 2) == "a\né\n"
    last = json.loads(run("consume", "logs", "--count", 1, "--json"))
    assert (last["content"], last["headers"]) == ("third", {"n": 1})
    assert json.loads(run("bench", "--count", 2000, "--json"))["per_second"] > 0


def test_the_command_line_listens(run, start_program):
    listener = start_program(*released.HANMQ, "listen", "news.#", "--count", "1")
    while json.loads(run("publish", "news.a", "hello", "--json"))["unroutable"]:
        assert listener.poll() is None
    assert (listener.stdout.read(), listener.wait(30)) == ("news.a\thello\n", 0)


def test_the_command_line_administers(run, broker):
    run("publish", "q", "early")
    assert run("peek").splitlines()[1].split("\t")[1:5] == ["q", "early", "", "unroutable"]
    run("declare", "q")
    assert run("replay", "--reason", "unroutable") == "Replayed 1 message.\n"
    assert run("queues", "q").splitlines()[1].startswith("q\t")
    assert "hanmq-cli" in run("connections")
    assert run("purge", "q", "--dry-run") == "Would purge 1 message.\n"
    assert run("delete", "q", "--yes", "--json") == "1\n"
    assert "(forbidden)" in run("queues", "--token", "orders", code=1)
    assert json.loads(run("health", "--port", broker.port))["status"] == "ok"
