"""Commands that print messages: `listen`, `consume` and `read`."""

import base64
import os
import secrets
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from hanmq.cli.connecting import Json, Token, Url, admin_at, as_written, connected, parse_time
from hanmq.cli.output import as_json, as_line, printable, say
from hanmq.protocol.errors import HanMQError, Refused

if TYPE_CHECKING:
    from hanmq_client import Consumer, Gap, Message

EXIT_BROKEN_PIPE = 141
_LINES_PER_WRITE = 2000
_LOOK_PERIOD = 0.05

Count = Annotated[int | None, typer.Option(min=1, help="Stop after this many messages.")]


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
    with connected(Consumer(url, "hanmq-listen", token=token, parse_float=as_written, on_gap=_say_gap)) as consumer:
        for name in (names := _own_queue_names(patterns[0])):
            try:
                consumer.register(name, ack=False, bindings=bindings, watch=True)
                break
            except Refused as error:
                if error.code != "forbidden" or name == names[-1]:
                    raise
        say(f"Listening to {', '.join(patterns)}")
        try:
            _print_messages(consumer, count, _envelope if json else _keyed_line, None)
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
        _print_messages(consumer, count, _envelope if json else _line, None)


def read(
    stream: Annotated[str, typer.Argument(metavar="STREAM")],
    key: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Only these keys; may be repeated.")] = None,
    after: Annotated[int | None, typer.Option(min=0, metavar="ID", help="Start after this id.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Start at this time, or this long ago.")] = None,
    last: Annotated[int | None, typer.Option(min=0, metavar="N", help="Start with the newest N that match.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on with new messages.")] = False,
    count: Count = None,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Print a stream's messages: id, key and content.

    It starts at the oldest unless told otherwise, and takes nothing from anyone. A time with no offset is
    local. If messages were dropped before they could be read, it says so, goes on, and exits with 1.

    \b
    Examples:
      hanmq read chat --key room.42 --last 50 --follow
      hanmq read events --since 2027-01-02T10:00 --json
      hanmq read events --since 15m
    """
    from hanmq_client import Consumer

    if sum(start is not None for start in (after, since, last)) > 1:
        raise typer.BadParameter("The start is given more than once. Keep one of --after, --since and --last.")
    time = None if since is None else parse_time(since, "--since")
    gaps: list[Gap] = []
    after = after or (0 if time is None and last is None else None)

    def on_gap(gap: Gap) -> None:
        gaps.append(gap)
        _say_gap(gap)

    with connected(Consumer(url, "hanmq-read", token=token, parse_float=as_written, on_gap=on_gap)) as consumer:
        name = consumer.register(stream, create=False, keys=key or "#", after=after, since=time, last=last) or ""
        end = 0 if follow else max([one.id for one in consumer.history(stream, key, limit=1)], default=0)
        render = _envelope if json else lambda m: f"{m.id}\t{_keyed_line(m)}"
        _print_messages(consumer, count, render, None if follow else lambda: consumer.position(name) >= end)
    raise typer.Exit(int(bool(gaps)))


def _say_gap(gap: Gap) -> None:
    say(f"hanmq: {gap.reason} (gap)")


def _keyed_line(message: Message) -> str:
    return f"{printable(message.routing_key)}\t{_line(message)}"


def _line(message: Message) -> str:
    return as_line(message.content)


def _envelope(m: Message) -> str:
    fields = {"content": m.content, "extend": m.routing_key, "date": m.date, "queue": m.queue, "id": m.id}
    fields["attempt"] = m.attempt
    if type(m.content) is bytes:
        fields |= {"content": base64.b64encode(m.content).decode(), "encoding": "base64"}
    fields |= {name: text for name, text in (("user", m.user), ("dedup_id", m.dedup_id), ("group", m.group)) if text}
    if m.headers:
        fields["headers"] = m.headers
    return as_json(fields)


def _print_messages(
    consumer: Consumer, count: int | None, render: Callable[[Message], str], all_sent: Callable[[], bool] | None
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    left = count or sys.maxsize
    with suppress(KeyboardInterrupt):
        while left and not (all_sent and all_sent() and not consumer.buffered):
            if not (first := consumer.receive(_LOOK_PERIOD if all_sent else None)):
                continue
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
