"""Commands that look at a broker and change its queues."""

import re
from typing import Annotated, Any

import typer

from hanmq.cli.connecting import Json, Token, Url, Yes, admin_at, parse_pairs, parse_time
from hanmq.cli.output import as_json, confirm, plural, print_table, report, say

_PYTHON_WORDS = {"true": True, "false": False, "none": None}

Name = Annotated[str, typer.Argument(metavar="NAME")]
Queue = Annotated[str, typer.Argument(metavar="QUEUE")]
Patterns = Annotated[list[str], typer.Argument(metavar="PATTERN")]
OnExchange = Annotated[str, typer.Option(help="A named exchange.", show_default=False)]


def queues(
    search: Annotated[str, typer.Argument(metavar="TEXT", help="Only names that contain it.", show_default=False)] = "",
    limit: Annotated[int | None, typer.Option(min=1, help="Only the deepest so many.")] = None,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """List queues with their depth.

    \b
    Examples:
      hanmq queues
      hanmq queues --limit 5 --json
    """
    with admin_at(url, token) as admin:
        found = admin.queues(search=search, limit=limit)
    if json:
        print(as_json(found))
        return
    columns = ["queue", "priority", "ready", "unacked", "delayed", "subscribers", "oldest (s)", "status"]
    print_table(columns, [_queue_row(queue) for queue in found])
    for queue in found:
        if queue["settings"].get("paused"):
            say(f"{queue['name']} is paused. See `hanmq resume`.")
        elif queue.get("status") not in (None, "ok"):
            say(f"{queue['name']} ({queue['status']}): {queue['why']}")
        if _kind_of(queue) == "stream":
            say(f"{queue['name']} is a stream: its messages are kept, not waiting.")
        if (queue.get("behind") or 0) >= 1:
            say(
                f"{queue['name']} has been behind its source {queue['settings']['source']} for {queue['behind']:.0f} s."
            )
        if queue["last_error"]:
            cause = queue["last_error"].rstrip().rpartition("\n")[2]  # a traceback ends with it
            say(f"The last error in {queue['name']}: {cause[:200]}")


def _kind_of(queue: dict[str, Any]) -> str:
    return "stream" if queue["settings"].get("retain") else "queue"


def _queue_row(queue: dict[str, Any]) -> list[object]:
    counts = [queue[name] for name in ("ready", "unacked", "delayed", "subscribers")]
    age = queue["oldest_age"] and round(queue["oldest_age"])
    return [queue["name"], queue["settings"]["transfer_size"], *counts, age, queue.get("status")]


def connections(url: Url = None, token: Token = None, json: Json = False) -> None:
    """List clients and what they hold.

    \b
    Example:
      hanmq connections
    """
    with admin_at(url, token) as admin:
        found = admin.connections()
    if json:
        print(as_json(found))
        return
    rows = [
        [
            c["name"],
            c["address"],
            c["protocol"],
            c["user"],
            ", ".join(c["queues"]),
            c["unacked"],
            c["oldest_unacked_age"],
        ]
        for c in found
    ]
    print_table(["name", "address", "protocol", "user", "queues", "unacked", "oldest (s)"], rows)


def schedules(url: Url = None, token: Token = None, json: Json = False) -> None:
    """List schedules, and when each fires next.

    \b
    Example:
      hanmq schedules
    """
    with admin_at(url, token) as admin:
        found = admin.command("schedules")
    if json:
        print(as_json(found))
    else:
        columns = ["name", "cron", "timezone", "key", "next"]
        print_table(columns, [[one[column] for column in columns] for one in found])


def reload(url: Url = None, token: Token = None) -> None:
    """Have the broker read its config file again.

    \b
    Example:
      hanmq reload
    """
    with admin_at(url, token) as admin:
        result = admin.reload()
    say(f"Reloaded. Changed: {', '.join(result['applied']) or 'no setting'}.")
    if result["restart"]:
        say(f"These take effect only after a restart: {', '.join(result['restart'])}.")
    for warning in result.get("warnings", ()):
        say(warning)


def declare(
    name: Name,
    settings: Annotated[list[str] | None, typer.Argument(metavar="SETTING=VALUE")] = None,
    bind: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Replaces its bindings; may be repeated.")
    ] = None,
    exchange: Annotated[str, typer.Option(help="The exchange that --bind is on.", show_default=False)] = "",
    kind: Annotated[str | None, typer.Option(help="Make an exchange: topic, direct, fanout or headers.")] = None,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Make or change a queue, or make an exchange.

    \b
    Examples:
      hanmq declare emails --bind 'email.#' transfer_size=10 ttl=3600
      hanmq declare chat --bind 'room.#' retain=86400
      hanmq declare archiver source=chat keys=room.1 keys=room.2 after=0
      hanmq declare events --kind fanout
      hanmq declare audit --exchange events
    """
    arguments: dict[str, Any] = {
        key.replace("-", "_"): _PYTHON_WORDS.get(value.lower(), value) if isinstance(value, str) else value
        for key, value in parse_pairs(settings, "SETTING").items()
    }
    if len(keys := [pair[5:] for pair in settings or () if pair.startswith("keys=")]) > 1:
        arguments["keys"] = keys
    if isinstance(arguments.get("keys"), str) and "," in arguments["keys"]:
        raise typer.BadParameter("Repeat `keys=` for each pattern.", param_hint="keys")
    if isinstance(arguments.get("since"), str):
        arguments["since"] = parse_time(arguments["since"], "since").isoformat()
    if bind or exchange:
        arguments["bindings"] = [{"exchange": exchange, "key": key} for key in bind or [""]]
    arguments |= {"exchange": name, "kind": kind} if kind else {"queue": name}
    with admin_at(url, token) as admin:
        before = [one for one in admin.queues(search=name) if one["name"] == name] if "bindings" in arguments else []
        result = admin.declare(**arguments)
        if gone := [
            one for old in before for one in old["settings"]["bindings"] if one not in result["settings"]["bindings"]
        ]:
            say(f"hanmq: that removed the bindings {as_json(gone)[:500]}. To add to the others, use `hanmq bind`.")
        target = arguments.get("dead_letter")
        if isinstance(target, str) and target not in [queue["name"] for queue in admin.queues(search=target)]:
            say(f"hanmq: until there is a queue {target!r}, dead letters go to `dead-letter`.")
    if kind:
        report(result, f"Declared the {kind} exchange {name}.", json=json)
    else:
        shown = {key: value for key, value in result["settings"].items() if key == "bindings" or key in arguments}
        report(result, f"Declared the {_kind_of(result)} {name}: {as_json(shown)}", json=json)
    for word in {word for pattern in bind or () for word in re.split("[.|]", pattern)} - {"*", "#"}:
        if word == ">" or "*" in word or "#" in word:
            say(f"hanmq: {word!r} matches only itself. The wildcards are `*` and `#`, each as a whole word.")


def bind(queue: Queue, patterns: Patterns, exchange: OnExchange = "", url: Url = None, token: Token = None) -> None:
    """Add bindings to a queue.

    \b
    Example:
      hanmq bind emails 'mail.#'
    """
    with admin_at(url, token) as admin:
        admin.bind(queue, [{"exchange": exchange, "key": key} for key in patterns])
    say(f"Bound the queue {queue} to {', '.join(patterns)}.")


def unbind(queue: Queue, patterns: Patterns, exchange: OnExchange = "", url: Url = None, token: Token = None) -> None:
    """Remove bindings from a queue. Exits with 1 if it had none of them.

    \b
    Example:
      hanmq unbind emails 'mail.#'
    """
    with admin_at(url, token) as admin:
        count = admin.command("unbind", queue=queue, bindings=[{"exchange": exchange, "key": key} for key in patterns])
    say(f"Removed {plural(count, 'binding')} from the queue {queue}.")
    raise typer.Exit(int(not count))


def delete(
    name: Name,
    exchange: Annotated[bool, typer.Option("--exchange", help="NAME is an exchange.")] = False,
    yes: Yes = False,
    url: Url = None,
    token: Token = None,
    json: Json = False,
) -> None:
    """Delete a queue with its messages, or an exchange.

    \b
    Examples:
      hanmq delete emails
      hanmq delete events --exchange
    """
    with admin_at(url, token) as admin:
        if exchange:
            report(admin.delete(exchange=name), f"Deleted the exchange {name}.", json=json)
            return
        held = sum(q["ready"] + q["unacked"] + q["delayed"] for q in admin.queues(search=name) if q["name"] == name)
        confirm(f"Delete the queue {name} and its {plural(held, 'message')}?", yes=yes or not held)
        count = admin.delete(name)
    report(count, f"Deleted the queue {name} and {plural(count, 'message')}.", json=json)


def pause(queue: Queue, url: Url = None, token: Token = None) -> None:
    """Stop a queue's deliveries. Publishing goes on.

    \b
    Example:
      hanmq pause emails
    """
    with admin_at(url, token) as admin:
        admin.pause(queue)
    say(f"Paused the queue {queue}. What consumers hold already is still theirs.")


def resume(queue: Queue, url: Url = None, token: Token = None) -> None:
    """Start a paused queue's deliveries again.

    \b
    Example:
      hanmq resume emails
    """
    with admin_at(url, token) as admin:
        admin.resume(queue)
    say(f"Resumed the queue {queue}.")
