"""Runs the examples in the README and docs, page by page and in order, against a broker of their own."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hanmq_client import Admin
from tests.support.served import ROOT, Served
from tests.support.waiting import eventually
from tests.support.wire import Wire

pytestmark = pytest.mark.system

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NODE_MODULES = ROOT / ".tools/node/node_modules"
DATE = re.compile(r'"date":"[^"]*"|\d{16}')  # and a stream's ids, which come from the clock


class Reader:
    """Follows one page, as a person would."""

    def __init__(self, folder, spawn):
        self.folder, self.spawn = folder, spawn
        self.broker = Served(folder).start()
        path = os.pathsep.join([str(Path(sys.executable).parent), str(NODE_MODULES / ".bin"), os.environ["PATH"]])
        self.env = {"HANMQ_URL": self.broker.url, "PATH": path, "C_FORCE_ROOT": "1", "no_proxy": "127.0.0.1"}

    def addressed(self, text):
        return text.replace("localhost:9993", f"127.0.0.1:{self.broker.port}")

    def launch(self, *command):
        return self.spawn(*map(self.addressed, command), cwd=self.folder, env=self.env, stdin=subprocess.PIPE)

    def run(self, *command):
        process = self.launch(*command)
        printed = process.stdout.read()
        assert process.wait() == 0, command
        return printed

    def wait_for_subscriber(self, queue):
        with Admin(self.broker.url) as admin:
            eventually(lambda: any(found["subscribers"] for found in admin.queues(search=queue)))

    def toml(self, text):
        self.broker.restart(text)

    def python(self, text):
        if named := re.match(r"# (\w+\.py)\n", text):
            (self.folder / named[1]).write_text(self.addressed(text))
        process = self.launch("python", "-c", text)
        if "consumer.run()" in text and "consumer.close()" not in text:
            self.wait_for_subscriber(re.search(r'register\("(\w+)"', text)[1])
            self.run("hanmq", "publish", "emails", "a job")
            with Admin(self.broker.url) as admin:
                eventually(lambda: admin.overview()["totals"]["acked"])
            process.send_signal(signal.SIGTERM)
        assert process.wait() == 0, text

    def js(self, text):
        (modules := self.folder / "node_modules").mkdir()
        (modules / "hanmq-client").symlink_to(ROOT / "client/js")
        assert self.run("node", "--input-type=module", "-e", text)

    def sh(self, text):
        lines = text.splitlines()
        if lines[0].startswith("wscat"):
            subscriber = self.launch("bash", "-c", lines[0])
            self.wait_for_subscriber("chat")
            assert '"routed":1' in self.run("bash", "-c", lines[1])
            assert '"content":"hello"' in subscriber.stdout.readline()
            return
        for line in lines:
            # The first is what test_packaging.py does, and the second has been done for this page.
            if line.startswith("celery"):
                self.launch("bash", "-c", line)
            elif line not in ("pip install .", "hanmq serve"):
                self.run("bash", "-o", "pipefail", "-c", line)

    def wire(self, text):
        wire = Wire(self.broker.url)
        for line in text.splitlines():
            if line.startswith(">"):
                wire.send(line[2:])
            elif line == "< …":
                assert '"type":5' in wire.raw()
            else:
                assert DATE.sub("", wire.raw()) == DATE.sub("", line[2:])
        wire.close()


def examples(page):
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page.read_text())
    return [(language, text) for language, text in blocks if language not in ("text", "mermaid")]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_every_example_runs(page, tmp_path, spawn, stack):
    reader = Reader(tmp_path, spawn)
    stack.callback(reader.broker.kill)
    for language, text in examples(page):
        getattr(reader, language)(text)
