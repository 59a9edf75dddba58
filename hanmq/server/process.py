"""A broker as a whole process: its logs, signals and interpreter settings."""

import asyncio
import gc
import resource
import signal
import sys

import uvloop

from hanmq import __version__
from hanmq.config import Config
from hanmq.log import log, log_to_stderr
from hanmq.server.server import Server

_SPARE_FILES = 64
# A closed terminal, and tools that rotate logs, send these. By default each would kill the process.
_HARMLESS_SIGNALS = (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run_process(config: Config) -> None:
    log_to_stderr(config.log_level)
    _raise_open_file_limit(config)
    # The store's thread needs the GIL for moments, and would otherwise wait 5 ms for each.
    sys.setswitchinterval(0.001)
    # Messages make no cycles, and everyone waits for a collection, so the young ones are small and full ones rare.
    gc.set_threshold(20_000, 4, 200)
    # glibc hands freed memory back to the system above a threshold, so that each large frame would be
    # paged in afresh. Freeing one larger block raises the threshold. The block itself is never touched.
    bytes(30 * 2**20)
    uvloop.run(_serve(config))


async def _serve(config: Config) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    for number in _HARMLESS_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, _ignore, number)
    server = Server(config)

    def announce() -> None:
        log.info("started", version=__version__, dashboard=server.url.replace("ws", "http", 1), role=server.node.role)
        if server.new_admin_token:
            print(f"The admin token, shown only this once: {server.new_admin_token}")
        print(f"HanMQ is ready at {server.url}", flush=True)

    await server.serve(stop, announce)
    log.info("stopped")


def _ignore(number: signal.Signals) -> None:
    log.warning("signal_ignored", signal=number.name, hint="SIGTERM stops the broker, and a start reads the config.")


def _raise_open_file_limit(config: Config) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A standby has two sockets for each client. macOS reports no hard limit, yet refuses a high one.
    for wanted in (hard, 2 * config.max_connections + _SPARE_FILES, 10240):
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            break
        except (OSError, ValueError):
            continue
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= files < config.max_connections:
        log.warning("open_file_limit_low", open_files=files, max_connections=config.max_connections)
