"""The clients under the monkey-patchers and web servers that programs really run in."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from tests.support.served import free_port, get
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "gevent, threads left alone": "from gevent import monkey; monkey.patch_all(thread=False)",
    "gevent, after the import": "from hanmq_client import Producer\nfrom gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}

GREEN_PROGRAM = """
import os, threading, time
from hanmq_client import Consumer, Producer

producer, consumer, seen = Producer(timeout=10), Consumer(timeout=10), set()
consumer.register("q")

def handle(message):
    time.sleep(0)
    seen.add(message.content)
    if len(seen) == 5202:
        consumer.close()

def send(first):
    for number in range(first, first + 10):
        producer.send(number, "q")

consumer.on_message(handle, concurrency=4)
senders = [threading.Thread(target=send, args=[first]) for first in range(0, 200, 10)]
[sender.start() for sender in senders], [sender.join() for sender in senders]
producer.send_many(range(200, 5200), "q")
producer.send(bytes(2**23), "q")
producer.send("last", "q", wait=False)
consumer.run()
producer.send("at the exit", "kept", wait=False)
print(len(seen))
"""

WSGI_APP = """
import os
from hanmq_client import Producer

producer = Producer(timeout=10)
if os.environ["EARLY"]:
    producer.send("starting", "early")

def application(environ, start_response):
    producer.send(environ["PATH_INFO"], "q", wait=False)
    routed = producer.send(environ["PATH_INFO"], "q")
    start_response("200 OK", [])
    return [f"{routed} from {os.getpid()}".encode()]
"""

WSGI_SERVERS = {
    "gunicorn": "gunicorn -w 2 --preload -b {address} app",
    "gunicorn threads": "gunicorn -w 2 --threads 8 --preload -b {address} app",
    "gunicorn gevent": "gunicorn -w 2 -k gevent -b {address} app",
    "gunicorn gevent preload": "gunicorn -w 2 -k gevent --preload -b {address} app",
    "uwsgi": "uwsgi --master --processes 2 --die-on-term --http-socket {address} -H {prefix} -w app",
    "uwsgi threads": "uwsgi --master -p 2 --threads 4 --die-on-term --http-socket {address} -H {prefix} -w app",
}

ASGI_APP = """
import asyncio
from contextlib import asynccontextmanager
from fastapi import FastAPI
from hanmq_client import AsyncConsumer

async def handle(message):
    open("begun", "w").close()
    await asyncio.sleep(1)

@asynccontextmanager
async def lifespan(_):
    consumer = AsyncConsumer()
    await consumer.register("q")
    consumer.on_message(handle)
    running = asyncio.create_task(consumer.run())
    yield
    {ending}
    await asyncio.wait([running])

app = FastAPI(lifespan=lifespan)
"""


@pytest.fixture
def run_server(broker, stack, tmp_path):
    def run_server(command, app, **env):
        (tmp_path / "app.py").write_text(app)
        address = f"127.0.0.1:{(port := free_port())}"
        program, *arguments = command.format(address=address, port=port, prefix=sys.prefix).split()
        process = subprocess.Popen(
            [Path(sys.executable).with_name(program), *arguments],
            cwd=tmp_path,
            env=os.environ | {"HANMQ_URL": broker.url, "HOME": str(tmp_path), **env},
            start_new_session=True,
        )

        def kill():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        stack.callback(kill)
        return SimpleNamespace(url=f"http://{address}", process=process)

    return run_server


def answer_to(server, path):
    with suppress(ConnectionRefusedError):
        return get(server, path).text


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("patch", PATCHES)
def test_blocking_clients_work_when_the_standard_library_is_patched(start, tmp_path, patch, tls):
    authority, pem = trustme.CA(), str(tmp_path / "server.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    broker = start(queues={"kept": {}}, **({"tls_cert": pem, "tls_key": pem} if tls else {}))
    env = os.environ | {"HANMQ_URL": broker.url, "SSL_CERT_FILE": str(tmp_path / "ca.pem")}
    command = [sys.executable, "-W", "ignore", "-c", PATCHES[patch] + GREEN_PROGRAM]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=40)
    assert (result.stdout, result.stderr) == ("5202\n", "")
    broker.wait_idle("q", 0)
    with pytest.raises(TimeoutError, match="holds 1 "):
        broker.wait_idle("kept", 0)


def test_greenlets_that_outlive_a_fork_leave_the_parents_messages_alone(broker, wire):
    wire.declare("q")
    program = """
import os, time
from hanmq_client import Producer
producer = Producer(timeout=10)
producer.send("first", "q")
producer.send("pending", "q", wait=False)
if child := os.fork():
    os.waitpid(child, 0), producer.send("parent", "q")
else:
    time.sleep(0.2), producer.send("child", "q")
"""
    command = [sys.executable, "-W", "ignore", "-c", PATCHES["gevent"] + program]
    result = subprocess.run(command, env=os.environ | {"HANMQ_URL": broker.url}, capture_output=True, timeout=40)
    contents = [message["content"] for message in wire.command("peek", queue="q")]
    assert (result.stderr, sorted(contents)) == (b"", ["child", "first", "parent", "pending"])


@pytest.mark.parametrize("early", ["", "used before the fork"])
@pytest.mark.parametrize("name", WSGI_SERVERS)
def test_one_producer_serves_every_worker_of_a_web_server(run_server, wire, name, early):
    wire.declare("q"), wire.declare("early")
    server = run_server(WSGI_SERVERS[name], WSGI_APP, EARLY=early)
    answers = [eventually(lambda: answer_to(server, "/0"))]

    def both_workers_have_answered():
        answers.extend(pool.map(lambda n: answer_to(server, f"/{n}"), range(len(answers), len(answers) + 50)))
        return len(set(answers)) == 2

    with ThreadPoolExecutor(8) as pool:
        eventually(both_workers_have_answered)
    assert {answer[0] for answer in answers} == {"1"}
    contents = [message["content"] for message in wire.command("peek", queue="q", limit=99_999)]
    assert sorted(contents) == sorted([f"/{number}" for number in range(len(answers))] * 2)
    server.process.terminate()
    assert server.process.wait(20) == 0


@pytest.mark.parametrize("ending", ["pass", "running.cancel()", "await consumer.close()"])
def test_sigterm_stops_uvicorn_and_the_consumer_in_its_lifespan(run_server, wire, tmp_path, ending):
    wire.declare("q")
    server = run_server("uvicorn --port {port} app:app", ASGI_APP.format(ending=ending))
    eventually(lambda: answer_to(server, "/"))
    wire.publish("job", "q")
    eventually((tmp_path / "begun").exists)
    server.process.terminate()
    assert server.process.wait(20) in (0, -signal.SIGTERM)
    assert wire.queue("q")["totals"]["acked"] == 1
