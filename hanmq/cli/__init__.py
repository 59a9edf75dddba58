"""The `hanmq` command. Commands import what they need when they run, so that `--help` is quick."""

import logging
import sys
from io import TextIOWrapper
from typing import Annotated, cast

import typer

from hanmq import __version__
from hanmq.cli import administer, bench, clearing, publishing, receiving, serving, simulate
from hanmq.cli.connecting import Unreachable
from hanmq.cli.output import say
from hanmq.protocol.errors import HanMQError, Refused

EXIT_FAILED, EXIT_UNREACHABLE = 1, 3

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

for command in (
    serving.serve,
    serving.init,
    publishing.publish,
    publishing.request,
    publishing.cancel,
    receiving.listen,
    receiving.consume,
    receiving.read,
    administer.queues,
    administer.connections,
    administer.schedules,
    administer.reload,
    administer.declare,
    administer.bind,
    administer.unbind,
    administer.delete,
    administer.pause,
    administer.resume,
    clearing.causes,
    clearing.peek,
    clearing.purge,
    clearing.replay,
    clearing.move,
    serving.health,
    serving.backup,
    serving.migrate,
    bench.bench,
    simulate.simulate,
):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hanmq {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """HanMQ, a message broker that speaks WebSocket.

    \b
    Examples:
      hanmq serve
      hanmq consume emails
      hanmq publish emails "hello"

    \b
    Exit codes: 0 done, 1 refused or failed, 2 bad usage, 3 no broker reached.
    """


def main() -> None:
    cast(TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    # A command reports a failure once, itself.
    logging.getLogger("hanmq_client").setLevel(logging.CRITICAL)
    try:
        app(prog_name="hanmq")
    except UnicodeEncodeError:
        say("hanmq: an argument is not UTF-8 text.")
        sys.exit(EXIT_FAILED)
    except HanMQError as error:
        say(f"hanmq: {error.reason} ({error.code})" if isinstance(error, Refused) else f"hanmq: {error}")
        sys.exit(EXIT_UNREACHABLE if isinstance(error, Unreachable) else EXIT_FAILED)
