"""The options that commands share, and reaching a broker with them."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hanmq.protocol.errors import HanMQError, Refused

if TYPE_CHECKING:
    from hanmq_client import Admin
    from hanmq_client.blocking.clients import BlockingClient

CONNECT_TIMEOUT = 2.0
COMMAND_TIMEOUT = 600.0
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


Url = Annotated[str | None, typer.Option(help="The broker [default: HANMQ_URL, or ws://localhost:9993/].")]
Token = Annotated[str | None, typer.Option(help="A token [default: HANMQ_TOKEN].")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]


class Unreachable(HanMQError):
    pass


@contextmanager
def connected[Client: BlockingClient[Any]](client: Client) -> Iterator[Client]:
    """A person at a prompt should not wait as long for a first connection as a service would."""
    try:
        client.connect(CONNECT_TIMEOUT)
    except Refused:
        raise
    except HanMQError as error:
        nobody_there = isinstance(error.__cause__, ConnectionRefusedError)
        raise Unreachable(f"{error}{' Start one with `hanmq serve`, or pass its --url.' * nobody_there}") from None
    outages = logging.getLogger("hanmq_client.connection")
    outages.setLevel(logging.WARNING)
    try:
        yield client
    finally:
        outages.setLevel(logging.NOTSET)
        client.close()


@contextmanager
def admin_at(url: str | None, token: str | None) -> Iterator[Admin]:
    from hanmq_client import Admin

    with connected(Admin(url, "hanmq-cli", token=token, timeout=COMMAND_TIMEOUT, parse_float=as_written)) as admin:
        yield admin


def as_written(number: str) -> object:
    """A JSON number that keeps its digits when it is written again."""
    import msgspec

    return msgspec.Raw(number)


def parse_pairs(pairs: list[str] | None, option: str) -> dict[str, Any]:
    """NAME=VALUE arguments. A value is JSON if it reads as JSON, and else text."""
    import msgspec

    decode, values = msgspec.json.Decoder(float_hook=as_written).decode, {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not equals:
            raise typer.BadParameter(f"{pair!r} is not NAME=VALUE.", param_hint=option)
        try:
            values[name.strip()] = decode(text)
        except msgspec.DecodeError:
            values[name.strip()] = text
    return values


def parse_time(text: str, option: str) -> datetime:
    with suppress(ValueError, OverflowError):
        if ago := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text.strip()):
            return datetime.now(UTC) - timedelta(seconds=float(ago[1]) * _UNITS[ago[2]])
        if not text.strip().isdigit():
            return datetime.fromisoformat(text.strip()).astimezone()
    forms = "2027-01-02, 2027-01-02T10:00 or 2027-01-02T10:00Z, or an age such as 90s, 15m, 2h or 7d"
    raise typer.BadParameter(f"{text!r} is not a time. Give one such as {forms}.", param_hint=option)
