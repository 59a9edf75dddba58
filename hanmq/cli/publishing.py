"""Commands that send: `publish`, `request` and `cancel`."""

import signal
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hanmq.cli.connecting import Json, Token, Url, as_written, connected, parse_pairs
from hanmq.cli.output import as_json, as_line, plural, progress, report, say
from hanmq.protocol.errors import HanMQError, Refused

if TYPE_CHECKING:
    from hanmq_client import Producer

_LONGEST_LINE = 64 * 2**20
_NOT_TEXT = "is not UTF-8 text."

Key = Annotated[str, typer.Argument(metavar="KEY", help="The routing key.")]
Exchange = Annotated[str | None, typer.Option(help="A named exchange.")]
Headers = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")]
Group = Annotated[str | None, typer.Option(help="A group's messages are handled one at a time, in order.")]


class _NotJson(Exception):
    pass


def publish(
    key: Key,
    content: Annotated[str | None, typer.Argument(metavar="CONTENT", help="Without it, each line of stdin.")] = None,
    exchange: Exchange = None,
    header: Headers = None,
    ttl: Annotated[float | None, typer.Option(min=0, help="Seconds until it expires.")] = None,
    delay: Annotated[float | None, typer.Option(min=0, help="Seconds until it is ready.")] = None,
    at: Annotated[str | None, typer.Option(metavar="TIME", help="When it is ready: 2027-01-02T10:00+01:00.")] = None,
    dedup_id: Annotated[str | None, typer.Option(help="A queue takes an id once.")] = None,
    group: Group = None,
    json_content: Annotated[bool, typer.Option("--json-content", help="CONTENT, or each line, is JSON.")] = False,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Publish text or JSON, and wait until it is stored.

    \b
    Examples:
      hanmq publish China.daily.com "hello"
      hanmq publish orders '{"order": 42}' --json-content
      cat access.log | hanmq publish logs.web
    """
    from hanmq_client import Producer

    given = {"exchange": exchange, "headers": parse_pairs(header, "--header") or None, "ttl": ttl, "delay": delay}
    given |= {"at": at, "dedup_id": dedup_id, "group": group}
    if dedup_id is not None and content is None:
        raise typer.BadParameter("An id is for one message, so give its CONTENT.", param_hint="--dedup-id")
    options: Any = {name: value for name, value in given.items() if value is not None}
    lines = _lines_of_stdin() if content is None else iter([content])
    if content is None and sys.stdin.isatty():
        say("Publishing each line that you type. Ctrl-D ends.")
    count = number = 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what was read is still flushed
    with connected(Producer(url, "hanmq-publish", token=token)) as producer:
        with progress("Publishing", shown=content is None and not sys.stdin.isatty()) as update:
            try:
                for number, line in enumerate(lines, 1):
                    if "\0" in line:
                        raise _bad_line(number, count, f"{_NOT_TEXT} It holds a NUL, as UTF-16 and binary files do.")
                    if json_content and content is None and not line.strip():
                        continue
                    producer.send(_as_json(line) if json_content else line, key, wait=False, **options)
                    count += 1
                    if producer.failed:
                        break
                    if not count & 0x3FFF:
                        update(plural(count, "message"))
            except UnicodeEncodeError:
                raise _bad_line(number if content is None else None, count, _NOT_TEXT) from None
            except _NotJson as error:
                raise _bad_line(number if content is None else None, count, f"is not JSON: {error}.") from None
            except ValueError as error:
                raise typer.BadParameter(str(error)) from None
            _flush(producer, count)
        unroutable, duplicate = producer.unroutable, bool(producer.duplicates)
    if json:
        report(
            {"published": count, "unroutable": unroutable} | ({"duplicate": True} if duplicate else {}), "", json=True
        )
    if duplicate:
        say(f"The id {dedup_id!r} was taken already, so the message was not added again.")
    if unroutable:
        say(f"hanmq: no queue is bound to {key!r}, so {plural(unroutable, 'message')} entered none. See `hanmq peek`.")


def request(
    key: Key,
    content: Annotated[str, typer.Argument(metavar="CONTENT")],
    timeout: Annotated[float, typer.Option(min=0, max=10**9, help="Seconds to wait for the reply.")] = 30,
    exchange: Exchange = None,
    header: Headers = None,
    url: Url = None,
    token: Token = None,
    json: Annotated[bool, typer.Option("--json", help="CONTENT is JSON, and so is what is printed.")] = False,
) -> None:
    """Send a request, and print the reply.

    \b
    Example:
      hanmq request math.add '[1, 2]' --json
    """
    from hanmq_client import Producer

    try:
        sent = _as_json(content) if json else content
    except _NotJson as error:
        raise typer.BadParameter(f"With --json it must be JSON: {error}.", param_hint="CONTENT") from None
    with connected(Producer(url, "hanmq-request", token=token, parse_float=as_written)) as producer:
        reply = producer.request(sent, key, timeout=timeout, exchange=exchange, headers=parse_pairs(header, "--header"))
    print(as_json(reply) if json else as_line(reply))


def cancel(
    dedup_id: Annotated[str, typer.Argument(metavar="DEDUP_ID")],
    key: Key,
    exchange: Exchange = None,
    header: Headers = None,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Remove a message by its id. Exits with 1 if none was waiting.

    \b
    Example:
      hanmq cancel reminder-42 email.reminder
    """
    from hanmq_client import Producer

    with connected(Producer(url, "hanmq-cancel", token=token)) as producer:
        try:
            count = producer.cancel(dedup_id, key, exchange=exchange, headers=parse_pairs(header, "--header"))
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
    report(count, f"Cancelled {plural(count, 'message')}.", json=json)
    if not count:
        say(f"None with the id {dedup_id!r} waits in a queue that the routing key {key!r} leads to.")
        raise typer.Exit(1)


def _as_json(text: str) -> object:
    """Checked, and sent as it is written."""
    import msgspec

    try:
        return msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _NotJson(error) from None


def _bad_line(number: int | None, sent: int, fault: str) -> HanMQError:
    what = "An argument" if number is None else f"Line {number}"
    return HanMQError(f"{what} {fault} {plural(sent, 'message')} came before it.")


def _flush(producer: Producer, count: int) -> None:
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
