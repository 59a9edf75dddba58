"""What commands print: tables on a terminal, plain text or JSON for pipes, and never a control character."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

# C0 and C1 controls, and the marks that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text on one line, with escapes in place of whatever could drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(line: str) -> None:
    """A line for the person, apart from any data."""
    print(printable(line), file=sys.stderr, flush=True)


def as_json(value: object) -> str:
    from hanmq.protocol.content import encode_json

    text = encode_json(value).decode()
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_line(content: object) -> str:
    if type(content) is str:
        return content if content.isprintable() else printable(content)
    return printable(content.decode(errors="backslashreplace")) if type(content) is bytes else as_json(content)


def report(result: object, sentence: str, *, json: bool) -> None:
    print(as_json(result) if json else printable(sentence))


def print_table(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    cells = [["-" if cell is None else printable(str(cell)).replace("\t", " ") for cell in row] for row in rows]
    if not sys.stdout.isatty():
        print("\n".join("\t".join(row) for row in [columns, *cells]))
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        numeric = all(isinstance(row[index], int | float | None) for row in rows)
        table.add_column(name, justify="right" if numeric else "left", no_wrap=numeric, overflow="fold")
    for row in cells:
        table.add_row(*map(Text, row))
    Console().print(table)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def confirm(question: str, *, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        say(f"hanmq: {question} Pass --yes to go ahead.")
        raise typer.Exit(1)
    typer.confirm(printable(question), abort=True, err=True)


@contextmanager
def progress(doing: str, *, shown: bool = True) -> Iterator[Callable[[str], None]]:
    """A spinner on the terminal, if there is one. Call the result to say how far the work has come."""
    if not (shown and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots", Text(printable(doing)))
    with Live(spinner, console=Console(stderr=True), transient=True, refresh_per_second=8, redirect_stdout=False):
        yield lambda detail: spinner.update(text=Text(printable(f"{doing}: {detail}")))
