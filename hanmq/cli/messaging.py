"""Commands that move messages: `publish`, `listen` and `consume`."""

import base64
import os
import secrets
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hanmq.cli.connecting import Json, Token, Url, admin_at, as_written, connected, parse_pairs
from hanmq.cli.output import as_json, plural, printable, progress, report, say
from hanmq.protocol.errors import HanMQError, Refused

if TYPE_CHECKING:
    from hanmq_client import Consumer, Message, Producer

EXIT_BROKEN_PIPE = 141
_LINES_PER_WRITE = 2000
_LONGEST_LINE = 64 * 2**20

Count = Annotated[int | None, typer.Option(min=1, help="Stop after this many messages.")]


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


def listen(
    patterns: Annotated[list[str], typer.Argument(metavar="PATTERN", help="Such as 'orders.#'.")],
    count: Count = None,
    exchange: Annotated[str, typer.Option(help="A named exchange.", show_default=False)] = "",
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Watch routing keys, taking nothing from anyone.

    \b
    Examples:
      hanmq listen '#'
      hanmq listen 'China.#' --count 1 --json
    """
    from hanmq_client import Consumer

    bindings = [{"exchange": exchange, "key": key} for key in patterns]
    with connected(Consumer(url, "hanmq-listen", token=token, parse_float=as_written)) as consumer:
        for name in (names := _own_queue_names(patterns[0])):
            try:
                consumer.register(name, ack=False, bindings=bindings, watch=True)
                break
            except Refused as error:
                if error.code != "forbidden" or name == names[-1]:
                    raise
        say(f"Listening to {', '.join(patterns)}")
        try:
            _print_messages(consumer, count, _envelope if json else lambda m: f"{printable(m.routing_key)}\t{_line(m)}")
        finally:
            # Only an admin may delete it. Anyone else's expires in a minute.
            with suppress(HanMQError), admin_at(url, token) as admin:
                admin.delete(name)


def _own_queue_names(pattern: str) -> list[str]:
    """Unique names like a pattern, since a grant that covers the pattern must cover the queue's name too."""
    own = f"listen-{secrets.token_hex(6)}"
    words = [own if word in ("*", "#") else word for word in pattern.split("|")[0][:60].split(".")]
    return [".".join(choice) for choice in ([words] if own in words else [[*words, own], [*words[:-1], own]])]


def consume(
    queues: Annotated[list[str], typer.Argument(metavar="QUEUE")],
    count: Count = None,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Print messages, one to a line, and ack them.

    A line counts as printed once it is written, even to a pipe that nobody reads yet. To look
    without taking, use `hanmq peek`.

    \b
    Examples:
      hanmq consume emails
      hanmq consume China UK --count 10 --json
    """
    from hanmq_client import Consumer

    with connected(Consumer(url, "hanmq-consume", token=token, parse_float=as_written)) as consumer:
        for queue in queues:
            try:
                consumer.register(queue, create=False)
            except Refused as error:
                if error.code != "not_found":
                    raise
                consumer.register(queue)
                say(f"Made the queue {queue}, as there was none.")
        _print_messages(consumer, count, _envelope if json else _line)


def _line(message: "Message") -> str:
    content = message.content
    if type(content) is str:
        return content if content.isprintable() else printable(content)
    return printable(content.decode(errors="backslashreplace")) if type(content) is bytes else as_json(content)


def _envelope(m: "Message") -> str:
    fields = {"content": m.content, "extend": m.routing_key, "date": m.date, "queue": m.queue, "id": m.id}
    fields["attempt"] = m.attempt
    if type(m.content) is bytes:
        fields |= {"content": base64.b64encode(m.content).decode(), "encoding": "base64"}
    if m.headers:
        fields["headers"] = m.headers
    return as_json(fields)


def _print_messages(consumer: "Consumer", count: int | None, render: Callable[["Message"], str]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    left = count or sys.maxsize
    with suppress(KeyboardInterrupt):
        while left and (first := consumer.receive()):
            messages = [first]
            for _ in range(min(left - 1, _LINES_PER_WRITE, consumer.buffered)):
                if message := consumer.receive(0):
                    messages.append(message)
            _write("\n".join(map(render, messages)) + "\n")
            for message in messages:
                message.ack()
            left -= len(messages)


def _write(text: str) -> None:
    data = memoryview(text.encode())
    try:
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]
    except BrokenPipeError:
        say("hanmq: the output was closed. All that was written to it before is acked.")
        raise typer.Exit(EXIT_BROKEN_PIPE) from None
    except OSError as error:
        raise HanMQError(f"Cannot write the output: {error.strerror}. All that was written before is acked.") from None
