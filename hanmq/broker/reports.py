"""The state of the broker as plain data, for commands and metrics."""

import time
from typing import TYPE_CHECKING, Any, NamedTuple

from hanmq import __version__
from hanmq.broker.stats import Totals

if TYPE_CHECKING:
    from hanmq.broker.broker import Broker
    from hanmq.broker.queue import Queue
    from hanmq.broker.session import Session


class Depth(NamedTuple):
    ready: int
    unacked: int
    delayed: int
    preparing: int
    subscribers: int
    size: int
    oldest_age: float | None


def depth_of(queue: "Queue", now: float) -> Depth:
    queue.absorb()
    state, backlog = queue.state, queue.state.backlog
    if not backlog.count:
        return Depth(0, 0, 0, 0, len(queue.subscribers), 0, None)
    age = max(0.0, round(now - backlog.segment_of(backlog.ids.first).arrived, 3))
    preparing = len(queue.preparer.running) if queue.preparer else 0
    # So that the three counts add up, ready has those that wait for a lagging listener, or to be moved.
    ready = len(state.ready) + len(state.finished) + len(state.leaving)
    return Depth(ready, state.held, len(state.delayed), preparing, len(queue.subscribers), backlog.size, age)


def describe_queue(queue: "Queue", now: float) -> dict[str, Any]:
    bindings = [binding.written() for binding in queue.definition.bindings]
    return {
        "name": queue.name,
        **depth_of(queue, now)._asdict(),
        "temporary": queue.temporary,
        "last_error": queue.last_error,
        "totals": queue.totals,
        "settings": {"bindings": bindings, **vars(queue.settings), "prepare": queue.hook_name},
    }


def describe_session(session: "Session") -> dict[str, Any]:
    outbox = session.outbox_if_any
    age = outbox.oldest_age if outbox else None
    return {
        "name": session.peer.name,
        "address": session.peer.address,
        "user": session.user,
        "queues": list(outbox.subscriptions) if outbox else [],
        "unacked": outbox.held if outbox else 0,
        "oldest_unacked_age": age and round(age, 3),
    }


def overview(broker: "Broker") -> dict[str, Any]:
    registry = broker.registry
    queues = registry.queues.values()
    totals = Totals()
    for part in (registry.retired, registry.retired_temporary):
        totals.add(part)
    for queue in queues:
        if queue.totals != _UNUSED:
            totals.add(queue.totals)
    return {
        "version": __version__,
        "role": "active",
        "epoch": broker.store.epoch,
        "uptime": round(time.monotonic() - broker.started, 3),
        "queues": len(queues),
        "connections": len(broker.sessions),
        "messages": sum(queue.state.backlog.count for queue in queues),
        "unacked": sum(queue.state.held for queue in queues),
        "dead_letters": registry.dead_letters.state.backlog.count,
        "memory": broker.memory.resident + broker.memory.cached,
        "disk": broker.disk_bytes,
        "storage_full": broker.journal.full,
        "totals": totals,
    }


_UNUSED = Totals()
