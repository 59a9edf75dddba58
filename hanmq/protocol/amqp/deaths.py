"""What a message becomes as it goes to a queue's `x-dead-letter-exchange`."""

from itertools import repeat
from typing import Any, NamedTuple

from hanmq.protocol.amqp.properties import (
    LARGEST_TABLE,
    MOST_COPIES,
    as_json,
    join_properties,
    keys_in,
    properties_of,
    split_properties,
)
from hanmq.protocol.amqp.tables import Timestamp, join_table, read_table, split_table, write_value
from hanmq.protocol.batch import NO_EXTRAS, Batch, Extras
from hanmq.protocol.terms import Terms, amqp_name

_MOST_DEATHS, _KEYS_NOTED = 128, 16


class Dead(NamedTuple):
    properties: bytes
    headers: bytes
    copies: list[str]
    """Further keys to route it by."""
    cycle: set[str]
    """The queues that it has left since it was last rejected. To enter one would be to go round for ever."""


def after_death(batch: Batch, queue: str, terms: Terms, reason: str, now: float) -> tuple[Batch, list[Dead]]:
    extras, key, count = batch.extras or NO_EXTRAS, terms.dead_letter_key, len(batch)
    death = {"count": 1, "reason": reason, "queue": queue, "time": Timestamp(now)}
    columns = zip(properties_of(batch), batch.keys, extras.exchanges or repeat(""), extras.deaths or repeat(0))
    made: dict[object, Dead] = {}
    dead = [made.get(one) or made.setdefault(one, _dead(death, *one, rekeyed=key is not None)) for one in columns]
    kept = Extras(dedup_ids=extras.dedup_ids, groups=extras.groups, users=extras.users, deaths=[1] * count)
    kept.properties, kept.exchanges = [one.properties for one in dead], [terms.dead_letter_exchange or ""] * count
    keys, headers = batch.keys if key is None else [key] * count, [one.headers for one in dead]
    return Batch(keys, batch.bodies, batch.kinds, batch.dates, headers, batch.stamp, kept), dead


def _dead(death: dict[str, Any], properties: bytes, key: str, exchange: str, died_here: int, *, rekeyed: bool) -> Dead:
    fields = split_properties(properties)
    headers, entries = read_table(fields.get("headers", b"")), split_table(fields.get("headers", b""))
    copies = keys_in(headers, "CC")[:MOST_COPIES] if isinstance(headers.get("CC"), list) else []
    if died_here and headers["x-death"][0]["routing-keys"][0] != key:
        copies = []  # an earlier death gave it a new key, in place of all its old ones
    death = death | {"exchange": amqp_name(exchange), "routing-keys": [key, *copies[:_KEYS_NOTED]]}
    if "expiration" in fields:
        death["original-expiration"] = fields.pop("expiration").decode()
    # What a publisher wrote in `x-death` is not believed: a retry that copies it would look like a cycle.
    earlier = headers["x-death"] if died_here else []
    alike = [one for one in earlier if (one["queue"], one["reason"]) == (death["queue"], death["reason"])]
    deaths = [alike[0] | {"count": alike[0]["count"] + 1} if alike else death]
    deaths += [one for one in earlier if one not in alike][:_MOST_DEATHS]
    added: dict[str, Any] = {"x-death": deaths}
    for which in ("last",) if died_here else ("first", "last"):
        added |= {f"x-{which}-death-{name}": death[name] for name in ("exchange", "queue", "reason")}
    entries |= {name.encode(): write_value(value) for name, value in added.items()}
    while len(deaths) > 1 and len(join_table(entries)) > LARGEST_TABLE:
        del deaths[len(deaths) // 2 :]
        entries[b"x-death"] = write_value(deaths)
    cycle = set()
    for one in deaths:
        if one["reason"] == "rejected":
            break
        cycle.add(one["queue"])
    properties = join_properties(fields | {"headers": join_table(entries)})
    return Dead(properties, as_json(headers | added), [] if rekeyed else copies, cycle)
