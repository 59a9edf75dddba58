"""Commands that look at a queue's messages and clear them by hand: `causes`, `peek`, `purge`, `replay` and `move`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from hanmq.cli.connecting import Json, Token, Url, Yes, admin_at
from hanmq.cli.output import as_json, confirm, plural, print_table, progress, report, say

if TYPE_CHECKING:
    from hanmq_client import Admin

_PEEKED = 100

Queue = Annotated[str, typer.Argument(metavar="QUEUE")]
Letters = Annotated[
    str, typer.Argument(metavar="[QUEUE]", help="By default, where dead letters go.", show_default=False)
]
Ids = Annotated[list[int] | None, typer.Option("--id", help="Only this message; may be repeated.")]
Source = Annotated[str | None, typer.Option("--from", help="Only dead letters from this queue.")]
Reason = Annotated[str | None, typer.Option(help="Only dead letters with this x-reason.")]
Cause = Annotated[str | None, typer.Option(help="Only dead letters of this cause, from `hanmq causes`.")]
Limit = Annotated[int | None, typer.Option(min=1, help="At most this many.")]
After = Annotated[int | None, typer.Option(min=0, metavar="ID", help="Only ids above this.")]
UpTo = Annotated[int | None, typer.Option(min=0, metavar="ID", help="Only this id and those below.")]
Key = Annotated[str | None, typer.Option(metavar="PATTERN", help="Only these routing keys.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only count.")]


def _filters(*values: object) -> Any:
    names = ("ids", "from_", "reason", "cause", "after", "up_to", "key")
    return {name: value for name, value in zip(names, values) if value is not None}


def _all_causes(admin: Admin) -> list[dict[str, Any]]:
    while (answer := admin.command("causes"))["counting"]:
        pass  # the broker counts for a while before each answer
    return list(answer["causes"])


def _holder_of_letters(admin: Admin, source: str | None, cause: str | None) -> str:
    if cause and (holders := [row["queue"] for row in _all_causes(admin) if row["cause"] == cause]):
        if len(holders) > 1:
            raise typer.BadParameter(f"Letters of this cause are in {' and '.join(holders)}. Name one as QUEUE.")
        return str(holders[0])
    rows = [row for row in admin.queues(search=source) if row["name"] == source] if source else []
    return str((rows and rows[0]["settings"]["dead_letter"]) or "dead-letter")


def causes(url: Url = None, token: Token = None, json: Json = False) -> None:
    """Count dead letters by queue, reason and error.

    \b
    Example:
      hanmq causes
    """
    with admin_at(url, token) as admin, progress("Counting"):
        found = _all_causes(admin)
    if json:
        print(as_json(found))
    else:
        columns = ["cause", "count", "queue", "from", "reason", "error"]
        print_table(columns, [[row[column] for column in columns] for row in found])


def peek(
    queue: Letters = "",
    ids: Ids = None,
    source: Source = None,
    reason: Reason = None,
    cause: Cause = None,
    after: After = None,
    up_to: UpTo = None,
    key: Key = None,
    limit: Limit = None,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Show messages without consuming them.

    \b
    Examples:
      hanmq peek emails --limit 5
      hanmq peek --from emails --reason max_attempts
    """
    filters = _filters(ids, source, reason, cause, after, up_to, key)
    found: list[dict[str, Any]] = []
    with admin_at(url, token) as admin:
        queue = queue or _holder_of_letters(admin, source, cause)
        # The broker answers with a few MiB at the most.
        while (left := (limit or _PEEKED) - len(found)) and (page := admin.peek(queue, limit=left, **filters)):
            found += page
            filters["after"] = page[-1]["id"]
    if json:
        print(as_json(found))
        return
    shown = {"x-queue": "from", "x-reason": "reason", "x-error": "error"}
    if not any("x-reason" in message.get("headers", ()) for message in found):
        shown = {}
    fields = [name for name in ("due", "group", "dedup_id") if any(name in message for message in found)]
    rows = [
        [m["id"], m["extend"], _excerpt(m), *map(m.get, fields), *map(m.get("headers", {}).get, shown)] for m in found
    ]
    print_table(["id", "key", "content", *fields, *shown.values()], rows)


def _excerpt(message: dict[str, Any]) -> str:
    text = content if isinstance(content := message["content"], str) else as_json(content)
    text = f"base64: {text}" if "encoding" in message else text
    return text if len(text) <= 200 else f"{text[:200]}…"


def purge(
    queue: Queue,
    ids: Ids = None,
    source: Source = None,
    reason: Reason = None,
    cause: Cause = None,
    after: After = None,
    up_to: UpTo = None,
    key: Key = None,
    limit: Limit = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Delete a queue's messages.

    \b
    Examples:
      hanmq purge emails
      hanmq purge dead-letter --reason unroutable --yes
    """
    filters = _filters(ids, source, reason, cause, after, up_to, key) | {"limit": limit}
    with admin_at(url, token) as admin:
        # So that what comes while the person thinks is spared.
        newest = admin.command("inspect", queue=queue)["last_id"]
        filters["up_to"] = newest if up_to is None else min(up_to, newest)
        count = admin.purge(queue, dry_run=True, **filters)
        if count and not dry_run:
            confirm(f"Delete {plural(count, 'message')} from {queue}?", yes=yes)
            count = admin.purge(queue, **(filters | {"limit": count}))
    report(count, f"{'Would purge' if dry_run else 'Purged'} {plural(count, 'message')}.", json=json)


def replay(
    queue: Letters = "",
    ids: Ids = None,
    source: Source = None,
    reason: Reason = None,
    cause: Cause = None,
    after: After = None,
    up_to: UpTo = None,
    key: Key = None,
    limit: Limit = None,
    dry_run: DryRun = False,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Send dead letters back where they came from.

    \b
    Examples:
      hanmq replay --from emails
      hanmq replay --cause 3f9c1e07b2a4d658
      hanmq replay --reason unroutable --dry-run
    """
    filters = _filters(ids, source, reason, cause, after, up_to, key)
    with admin_at(url, token) as admin, progress("Replaying"):
        queue = queue or _holder_of_letters(admin, source, cause)
        result = admin.replay(queue, limit=limit, dry_run=dry_run, **filters)
    report(result, f"{'Would replay' if dry_run else 'Replayed'} {plural(result['replayed'], 'message')}.", json=json)
    for why, count in result["reasons"].items():
        say(f"{plural(count, 'message')} left in {queue}: {why}.")
    if result["remaining"]:
        raise typer.Exit(1)
    if filters and not result["replayed"]:
        say(f"No dead letter in {queue} matches. See `hanmq causes`.")


def move(
    queue: Queue,
    to: Annotated[str, typer.Argument(metavar="TO")],
    ids: Ids = None,
    source: Source = None,
    reason: Reason = None,
    cause: Cause = None,
    after: After = None,
    up_to: UpTo = None,
    key: Key = None,
    limit: Limit = None,
    dry_run: DryRun = False,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Move a queue's messages to another.

    \b
    Examples:
      hanmq move emails emails.slow --key 'email.bulk.#'
      hanmq move emails parked --up-to 1042 --dry-run
    """
    filters = _filters(ids, source, reason, cause, after, up_to, key)
    with admin_at(url, token) as admin, progress("Moving"):
        count = admin.move(queue, to, limit=limit, dry_run=dry_run, **filters)
    report(count, f"{'Would move' if dry_run else 'Moved'} {plural(count, 'message')} to {to}.", json=json)
