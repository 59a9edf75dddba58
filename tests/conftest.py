import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, suppress

import pytest
from hypothesis import HealthCheck, settings

from hanmq.testing import Broker
from hanmq_client import Admin
from tests.support.amqp import Amqp
from tests.support.served import Served
from tests.support.wire import Wire

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("HANMQ_")]:
    del os.environ[variable]

# A shell's background job ignores SIGINT, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(stack, tmp_path):
    """Starts a broker in this process, on SQLite unless told otherwise."""

    def start(**config):
        config = {"storage": str(tmp_path / "data"), "min_free_disk": 0, **config}
        return stack.enter_context(Broker(config))

    return start


@pytest.fixture
def broker(start):
    return start()


@pytest.fixture
def connect(stack):
    def connect(broker, codec="json", **options):
        wire = Wire(broker.url, codec, **options)
        stack.callback(wire.drop)
        return wire

    return connect


@pytest.fixture
def amqp(stack):
    def amqp(broker, *arguments, **options):
        client = Amqp(broker.url, *arguments, **options)
        stack.callback(client.drop)
        return client

    return amqp


@pytest.fixture
def channel(broker, amqp):
    return amqp(broker).channel()


@pytest.fixture
def wire(broker, connect):
    return connect(broker)


@pytest.fixture
def admin(broker, stack):
    return stack.enter_context(Admin(broker.url))


@pytest.fixture(params=["json", "protobuf"])
def codec(request):
    return request.param


@pytest.fixture
def serve(stack, tmp_path):
    """Starts `hanmq serve` as a process."""

    def serve(config="", *, folder=None, **options):
        served = Served(folder or tmp_path, config, **options)
        stack.callback(served.kill)
        return served.start()

    return serve


@pytest.fixture
def spawn(stack):
    """Starts a program, and ends it and its children with the test."""

    def spawn(*command, env=None, **options):
        options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True, **options}
        process = stack.enter_context(
            subprocess.Popen(list(map(str, command)), env=os.environ | (env or {}), **options)
        )

        @stack.callback
        def end():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, 9)

        return process

    return spawn


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # slow to import, and few tests need it

    # Names under .example resolve to loopback, so that other origins can be tested.
    flags = ["--disable-background-networking", "--host-resolver-rules=MAP *.example 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    context = browser.new_context(viewport={"width": 1240, "height": 800})
    page, problems = context.new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
    yield page
    context.close()
    assert problems == []
