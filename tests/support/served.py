"""`hanmq` as a process."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import psutil

ROOT = Path(__file__).parents[2]
HANMQ = [sys.executable, "-m", "hanmq"]
_ports = iter(range(10_000 + os.getpid() % 40 * 500, 32_000))


def free_port():
    """One below the range that outgoing connections use, so that it stays free between restarts."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no free port")


def hanmq(*arguments, env=None, **options):
    options = {"capture_output": True, "text": True, "timeout": 60, **options}
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run([*HANMQ, *map(str, arguments)], env=os.environ | (env or {}), **options)


def get(broker, path, headers=None, method="GET"):
    """The response to a plain HTTP request, with its `text`."""
    link = HTTPConnection(urlsplit(broker.url).netloc, timeout=20)
    link.request(method, path, headers=headers or {})
    response = link.getresponse()
    response.text = response.read().decode()
    return response


def metric(broker, series):
    return next(
        float(line.split()[-1]) for line in get(broker, "/metrics").text.splitlines() if line.startswith(series)
    )


class Served:
    def __init__(self, folder, config="", *, env=None, wrapper=(), command=HANMQ):
        self.folder, self.env, self.wrapper, self.command = Path(folder), env or {}, wrapper, command
        self.folder.mkdir(exist_ok=True)
        self.port = free_port()
        self.url = f"ws://127.0.0.1:{self.port}/"
        self.process = None
        self.configure(config)

    def configure(self, config):
        (self.folder / "config.toml").write_text(config)

    def launch(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [*self.wrapper, *self.command, "serve", "--port", str(self.port)],
                cwd=self.folder,
                env=os.environ | {"HANMQ_MIN_FREE_DISK": "0", "PYTHONPATH": str(ROOT)} | self.env,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def start(self):
        self.launch()
        self.printed = ""
        for line in self.process.stdout:
            self.printed += line
            if "is ready" in line:
                return self
        raise AssertionError(f"the broker did not start:\n{self.log}")

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(20)

    def kill(self):
        if self.process:
            if self.process.poll() is None:
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process.stdout.close()

    def restart(self, config=None):
        assert self.stop() == 0, self.log
        if config is not None:
            self.configure(config)
        return self.start()

    def crash_and_restart(self):
        self.kill()
        return self.start()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def events(self, name):
        return [
            event for line in self.log.splitlines() if line[:1] == "{" and (event := json.loads(line))["event"] == name
        ]

    @property
    def resident(self):
        return psutil.Process(self.process.pid).memory_info().rss
