"""A broker as a whole process: its logs, signals and interpreter settings."""

import asyncio
import gc
import os
import re
import resource
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

import uvloop

from hanmq import __version__
from hanmq.config import Config
from hanmq.log import log, log_to_stderr
from hanmq.protocol.errors import Refused
from hanmq.server.server import Server

_SPARE_FILES = 64
# Tools that rotate logs send these. By default each would kill the process.
_HARMLESS_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


def run_process(read_config: Callable[[], Config]) -> None:
    config = read_config()
    log_to_stderr(config.log_level)
    _raise_open_file_limit(config)
    # The store's thread needs the GIL for moments, and would otherwise wait 5 ms for each.
    sys.setswitchinterval(0.001)
    # Messages make no cycles, and everyone waits for a collection, so the young ones are small and full ones rare.
    gc.set_threshold(20_000, 4, 200)
    # glibc hands freed memory back to the system above a threshold, so that each large frame would be
    # paged in afresh. Freeing one larger block raises the threshold. The block itself is never touched.
    bytes(30 * 2**20)
    uvloop.run(_serve(config, read_config))


async def _serve(config: Config, read_config: Callable[[], Config]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    for number in _HARMLESS_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, _ignore, number)
    server, reloads = Server(config, read_config), set[asyncio.Task[None]]()

    async def reload() -> None:
        with suppress(Refused):  # which has been logged
            await server.reload()

    def hung_up() -> None:
        reloads.add(task := asyncio.create_task(reload()))
        task.add_done_callback(reloads.discard)

    def announce() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up)
        log.info("started", version=__version__, dashboard=server.url.replace("ws", "http", 1), role=server.node.role)
        if server.new_admin_token:
            print(f"The admin token, shown only this once: {server.new_admin_token}")
        print(f"HanMQ is ready at {server.url}", flush=True)
        _tell_systemd("READY=1")

    await server.serve(stop, announce)
    log.info("stopped")


def _tell_systemd(state: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(state.encode(), re.sub("^@", "\0", address))


def _ignore(number: signal.Signals) -> None:
    log.warning("signal_ignored", signal=number.name, hint="SIGTERM stops the broker, and SIGHUP reloads its config.")


def _raise_open_file_limit(config: Config) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A standby has two sockets for each client. macOS reports no hard limit, yet refuses a high one.
    for wanted in (hard, 2 * config.max_connections + _SPARE_FILES, 10240):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
        except OSError, ValueError:
            continue
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= files < config.max_connections:
        log.warning("open_file_limit_low", open_files=files, max_connections=config.max_connections)
