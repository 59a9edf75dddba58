"""A subscribe request: check all of it, then make and bind queues, then attach to them."""

from collections.abc import Coroutine
from typing import TYPE_CHECKING

from hanmq.protocol.bindings import Binding
from hanmq.protocol.limits import too_large
from hanmq.protocol.messages import Subscribe

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue
    from hanmq.broker.session import Session


def subscribe(session: "Session", request: Subscribe) -> Coroutine[None, None, None] | None:
    """If a stored definition changes, await the result: the ok must not come before the sync."""
    registry = session.broker.registry
    # Each queue gets every binding, so two short lists could ask for very many.
    if (pairs := len(request.queues) * len(request.bindings or ())) > (limit := session.broker.config.max_batch):
        raise too_large("The number of queues times that of bindings", pairs, "max_batch", limit)
    wanted = {name: _check(session, request, name) for name in request.queues}
    registry.check_binding_count(wanted)
    registry.check_new([name for name in wanted if name not in registry.queues])

    stored = False
    for name, bindings in wanted.items():
        acks = _acks(session, request, name)
        if name in registry.queues:
            queue = registry.queues[name]
            changed = registry.bind(queue, bindings, by_admin=session.grant.admin)
        else:
            queue, changed = registry.create(name, bindings, temporary=not acks), True
            if request.watch and not acks:
                registry.watching.add(queue)
        if acks and not queue.settings.require_ack:
            registry.update(queue, {"require_ack": True})
            changed = True
        stored |= changed and not queue.temporary
    if stored:
        queues = [registry.queues[name] for name in wanted]
        for queue in queues:
            queue.subscribers.expect(1)
        return _attach_when_stored(session, request, queues)
    _attach(session, request)
    return None


def _check(session: "Session", request: Subscribe, name: str) -> dict[Binding, bool]:
    """The bindings to give a queue, if the caller may read it with them."""
    registry, grant = session.broker.registry, session.grant
    # First, so that a caller learns nothing of what lies outside its grant.
    grant.check_subscribe(name, request.bindings or ())
    exists = name in registry.queues
    if not exists and not request.create:
        registry.queue(name)
    if not exists:
        registry.check_new([name])
    if exists or request.bindings is not None:
        bindings = dict.fromkeys(registry.resolve(name, request.bindings or ()), grant.admin)
    else:
        bindings = {binding: admin or grant.admin for binding, admin in registry.default_bindings(name).items()}
    if exists and not grant.admin:
        present = registry.queues[name].definition.bindings
        grant.check_subscribe(name, [binding for binding, by_admin in present.items() if not by_admin])
    return bindings


def _acks(session: "Session", request: Subscribe, name: str) -> bool:
    present = session.outbox.subscriptions.get(name)
    return bool(present and present.ack) if request.ack is None else request.ack


async def _attach_when_stored(session: "Session", request: Subscribe, queues: "list[Queue]") -> None:
    # A full disk does not stop it: consuming is what frees room, and the definition is kept to store later.
    await session.broker.journal.sync()
    for queue in queues:
        queue.subscribers.expect(-1)
    for name in request.queues:
        session.broker.registry.queue(name)
        _check(session, request, name)
    _attach(session, request)


def _attach(session: "Session", request: Subscribe) -> None:
    if session.ended:
        return
    outbox = session.outbox
    outbox.prefetch = outbox.prefetch if request.prefetch is None else request.prefetch
    outbox.batch = outbox.batch if request.batch is None else request.batch
    for name in request.queues:
        acks = _acks(session, request, name)
        # Bare content has no id to ack by.
        bare = request.bare and not acks
        outbox.subscribe(session.broker.registry.queues[name], ack=acks, bare=bare, insists=request.prefetch is None)
    session.ok(request.ref)
    outbox.resume()
