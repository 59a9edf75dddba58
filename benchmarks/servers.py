"""Starts each server as a process of its own on loopback, and yields its address."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import trustme

ROOT = Path(__file__).parent.parent
TLS = 'tls_cert = "server.pem"\ntls_key = "server.pem"'


class Running(NamedTuple):
    url: str
    pid: int
    folder: Path

    @property
    def resident(self) -> int:
        return psutil.Process(self.pid).memory_info().rss


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def program(name: str) -> str:
    """A peer's program, from `make bench-tools` or the system."""
    path = os.pathsep.join([str(ROOT / ".tools/rabbitmq/bin"), os.environ["PATH"], "/usr/sbin"])
    return shutil.which(name, path=path) or sys.exit(f"{name} is missing. Run `make bench-tools`.")


@contextmanager
def scratch() -> Iterator[Path]:
    # Beside the checkout, because /tmp is often in memory, where a sync costs nothing.
    (ROOT / ".tools").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / ".tools") as folder:
        yield Path(folder)


@contextmanager
def trusted_certificate() -> Iterator[Path]:
    """A folder for a broker with the config `TLS`."""
    with scratch() as folder:
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        authority.cert_pem.write_to_path(folder / "ca.pem")
        os.environ["SSL_CERT_FILE"] = str(folder / "ca.pem")
        yield folder


@contextmanager
def process(command: list[str], port: int, folder: Path, env: dict[str, str] | None = None) -> Iterator[int]:
    with (folder / "log").open("ab") as log:
        child = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env=os.environ | (env or {}))
    try:
        wait_for_port(port, child, folder / "log")
        yield child.pid
    finally:
        with suppress(psutil.Error):
            family = [*psutil.Process(child.pid).children(recursive=True), psutil.Process(child.pid)]
            for member in family:
                member.kill()
            psutil.wait_procs(family, timeout=10)
        child.wait()


def wait_for_port(port: int, child: subprocess.Popen[bytes], log: Path) -> None:
    deadline = time.monotonic() + 90
    while child.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.01)
    sys.exit(f"{child.args} did not start:\n{log.read_text()[-2000:]}")


@contextmanager
def hanmq(
    config: str = "",
    folder: Path | None = None,
    *,
    skip: float = 0,
    python: str | Path = sys.executable,
    source: Path = ROOT,
    port: int = 0,
) -> Iterator[Running]:
    """`skip` sets its wall clock ahead."""
    skipping = f"import time; now = time.time; time.time = lambda: now() + {skip}; import hanmq.__main__"
    with scratch() as made:
        folder, port = folder or made, port or free_port()
        (folder / "config.toml").write_text(config)
        command = [str(python), *(["-c", skipping] if skip else ["-m", "hanmq"]), "serve", "--port", str(port)]
        with process(command, port, folder, {"PYTHONPATH": str(source)}) as pid:
            yield Running(f"{'wss' if 'tls_cert' in config else 'ws'}://127.0.0.1:{port}/", pid, folder)


@contextmanager
def nats(*, websocket: bool = False, extra: str = "") -> Iterator[Running]:
    with scratch() as folder:
        port, web = free_port(), free_port()
        # Large buffers, so that it never drops a subscriber that is behind.
        (folder / "nats.conf").write_text(
            f'listen: 127.0.0.1:{port}\nmax_pending: 2GB\nwrite_deadline: "60s"\njetstream {{store_dir: "{folder}"}}\n'
            f'websocket {{listen: "127.0.0.1:{web}", no_tls: true}}\n{extra}'
        )
        with process([program("nats-server"), "-c", "nats.conf"], port, folder) as pid:
            yield Running(f"ws://127.0.0.1:{web}" if websocket else f"nats://127.0.0.1:{port}", pid, folder)


@contextmanager
def redis() -> Iterator[Running]:
    with scratch() as folder:
        port = free_port()
        settings = ["--bind", "127.0.0.1", "--appendonly", "yes", "--appendfsync", "always", "--save", ""]
        with process([program("redis-server"), "--port", str(port), *settings], port, folder) as pid:
            yield Running(f"redis://127.0.0.1:{port}", pid, folder)


@contextmanager
def rabbitmq(*, streams: bool = False) -> Iterator[Running]:
    with scratch() as folder:
        amqp, stream, epmd = free_port(), free_port(), free_port()
        (folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{amqp}\nstream.listeners.tcp.1 = 127.0.0.1:{stream}\n"
            f"stream.advertised_host = 127.0.0.1\nstream.advertised_port = {stream}\n"
            "distribution.listener.interface = 127.0.0.1\n"
        )
        (folder / "plugins").write_text("[rabbitmq_stream].")
        server, port = program("rabbitmq-server"), stream if streams else amqp
        env = {
            "PATH": f"{Path(server).parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(folder),
            "ERL_EPMD_PORT": str(epmd),
            "ERL_EPMD_ADDRESS": "127.0.0.1",
            "RABBITMQ_NODENAME": "bench@localhost",
            "RABBITMQ_DIST_PORT": str(free_port()),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder),
            "RABBITMQ_LOG_BASE": str(folder),
        }
        # Started here, as Erlang would leave a daemon of its own behind.
        with process([program("epmd")], epmd, folder, env), process([server], port, folder, env) as pid:
            time.sleep(1)  # its ports open before it has finished starting
            yield Running(f"amqp://127.0.0.1:{port}", pid, folder)


@contextmanager
def bare_relay() -> Iterator[Running]:
    with scratch() as folder:
        port = free_port()
        with process([sys.executable, str(ROOT / "benchmarks/bare_relay.py"), str(port)], port, folder) as pid:
            yield Running(f"ws://127.0.0.1:{port}/", pid, folder)
