"""The command `publish`."""

import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hanmq.cli.connecting import Json, Token, Url, connected, parse_pairs
from hanmq.cli.output import plural, progress, report, say
from hanmq.protocol.errors import HanMQError, Refused

if TYPE_CHECKING:
    from hanmq_client import Producer

_LONGEST_LINE = 64 * 2**20


def publish(
    key: Annotated[str, typer.Argument(metavar="KEY", help="The routing key.")],
    content: Annotated[str | None, typer.Argument(metavar="CONTENT", help="Without it, each line of stdin.")] = None,
    exchange: Annotated[str | None, typer.Option(help="A named exchange.")] = None,
    header: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")] = None,
    ttl: Annotated[float | None, typer.Option(min=0, help="Seconds until it expires.")] = None,
    delay: Annotated[float | None, typer.Option(min=0, help="Seconds until it is ready.")] = None,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Publish text, and wait until it is stored.

    \b
    Examples:
      hanmq publish China.daily.com "hello"
      cat access.log | hanmq publish logs.web
    """
    from hanmq_client import Producer

    given = {"exchange": exchange, "headers": parse_pairs(header, "--header") or None, "ttl": ttl, "delay": delay}
    options: Any = {name: value for name, value in given.items() if value is not None}
    lines = _lines_of_stdin() if content is None else iter([content])
    if content is None and sys.stdin.isatty():
        say("Publishing each line that you type. Ctrl-D ends.")
    count = 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what was read is still flushed
    with connected(Producer(url, "hanmq-publish", token=token)) as producer:
        with progress("Publishing", shown=content is None and not sys.stdin.isatty()) as update:
            try:
                for count, line in enumerate(lines, 1):
                    if "\0" in line:
                        raise _not_text(f"Line {count}", count, "It holds a NUL, as UTF-16 and binary files do.")
                    producer.send(line, key, wait=False, **options)
                    if producer.failed:
                        break
                    if not count & 0x3FFF:
                        update(plural(count, "message"))
            except UnicodeEncodeError:
                raise _not_text(f"Line {count}" if content is None else "An argument", count) from None
            except ValueError as error:
                raise typer.BadParameter(str(error)) from None
            _flush(producer, count)
        unroutable = producer.unroutable
    if json:
        report({"published": count, "unroutable": unroutable}, "", json=True)
    if unroutable:
        say(f"hanmq: no queue is bound to {key!r}, so {plural(unroutable, 'message')} entered none. See `hanmq peek`.")


def _not_text(what: str, count: int, *why: str) -> HanMQError:
    return HanMQError(" ".join([f"{what} is not UTF-8 text.", *why, f"{plural(count - 1, 'message')} came before it."]))


def _flush(producer: "Producer", count: int) -> None:
    try:
        producer.flush()
    except Refused as error:
        if count == 1:
            raise
        # Lines are pipelined, so some after a refused one may have been stored.
        refused = f"The first line refused began {error.messages[0][0][:60]!r}"
        raise Refused(error.code, f"Of {plural(count, 'line')} read, {error.reason} {refused}.") from None


def _lines_of_stdin() -> Iterator[str]:
    with open(sys.stdin.fileno(), encoding="utf-8-sig", errors="surrogateescape", closefd=False) as stdin:
        while line := stdin.readline(_LONGEST_LINE):
            yield line.removesuffix("\n")
