"""Commands that work on a broker's own files: `serve`, `init`, `backup`, `migrate` and `health`."""

import signal
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hanmq.cli.connecting import Unreachable
from hanmq.cli.output import plural, printable, progress, say
from hanmq.protocol.errors import HanMQError

if TYPE_CHECKING:
    from hanmq.config import Config

ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="[default: ./config.toml]")]
Storage = Annotated[
    str | None, typer.Option(help='A folder, "memory", a postgresql:// URL or "module:Class" [default: hanmq-data].')
]


def _load(file: Path | None, **flags: object) -> Config:
    from hanmq.config import load_config

    return load_config(file, **flags)


def serve(
    config: ConfigFile = None,
    host: Annotated[str | None, typer.Option(help="The address to listen on [default: 127.0.0.1].")] = None,
    port: Annotated[int | None, typer.Option(help="0 picks a free one [default: 9993].")] = None,
    storage: Storage = None,
) -> None:
    """Run the broker.

    \b
    Examples:
      hanmq serve
      hanmq serve --storage memory --port 0
      HANMQ_TOKEN=... hanmq serve --host 0.0.0.0
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the broker has its own handler
    from hanmq.config import DEFAULT_FILE
    from hanmq.server.process import run_process

    if config is None and DEFAULT_FILE.exists():  # so that a reload does not take a missing file for an empty one
        config = DEFAULT_FILE
    run_process(partial(_load, config, host=host, port=port, storage=storage))


def init(file: Annotated[Path, typer.Argument(help="Where to write it.")] = Path("config.toml")) -> None:
    """Write a commented config file.

    \b
    Example:
      hanmq init && hanmq serve
    """
    from importlib.resources import files

    try:
        with file.open("xb") as out:
            out.write((files("hanmq.cli") / "starter.toml").read_bytes())
    except OSError as error:
        raise HanMQError(f"Cannot write {file}: {error.strerror}.") from None
    say(f"Wrote {file}.")


def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR")], config: ConfigFile = None, storage: Storage = None
) -> None:
    """Copy a broker's folder, even while it runs.

    \b
    Example:
      hanmq backup monday
      hanmq serve --storage monday    # to restore
    """
    from hanmq.storage.base import kind_of
    from hanmq.storage.database import back_up
    from hanmq.storage.folder import Folder

    location = _load(config, storage=storage).storage
    if kind_of(location) != "folder":
        raise HanMQError("Only storage in a folder can be copied. For PostgreSQL, use pg_dump.")
    with progress("Copying"):
        back_up(Folder(location), Folder(folder))
    say(f"Copied {location} to {folder}.")


def migrate(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A stopped broker's folder.")],
    config: ConfigFile = None,
    storage: Storage = None,
    cluster: Annotated[str | None, typer.Option(help="The cluster's name [default: hanmq].")] = None,
) -> None:
    """Move a stopped broker's folder into a cluster.

    \b
    Example:
      hanmq migrate hanmq-data --storage postgresql://hanmq@db/hanmq
    """
    from hanmq.cluster.migration import migrate_folder

    with progress("Copying") as update:
        settings = _load(config, storage=storage, cluster=cluster)
        queues, messages = migrate_folder(folder, settings, lambda done: update(plural(done, "record")))
    say(f"Copied {plural(queues, 'queue')} and {plural(messages, 'message')}. {folder} is unchanged.")


def health(config: ConfigFile = None, port: Annotated[int | None, typer.Option(help="[default: 9993]")] = None) -> None:
    """Exit with 0 if this machine's broker is healthy.

    \b
    Example:
      hanmq health
    """
    import ssl
    from http.client import HTTPConnection, HTTPException, HTTPSConnection

    settings = _load(config, port=port)
    address = (settings.local_host, settings.port)
    # Nothing secret is sent, and the certificate names the host as others know it.
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    link = HTTPSConnection(*address, timeout=3, context=unchecked) if settings.tls_cert else HTTPConnection(*address, 3)
    try:
        link.request("GET", "/healthz")
        response = link.getresponse()
        print(printable(response.read(2000).decode(errors="replace")))
    except (OSError, HTTPException) as error:
        raise Unreachable(f"Cannot reach a broker at {address[0]}:{address[1]}: {error}.") from None
    raise typer.Exit(int(response.status != 200))
