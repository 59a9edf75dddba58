"""A subscribe request: check all of it, then make and bind queues, then attach to them."""

from collections.abc import Coroutine
from itertools import islice
from typing import TYPE_CHECKING

from hanmq.protocol.bindings import Binding
from hanmq.protocol.limits import too_large
from hanmq.protocol.messages import Subscribe

if TYPE_CHECKING:
    from hanmq.broker.queue import Queue
    from hanmq.broker.session import Session

_BINDINGS_NAMED = 20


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
            queue, changed = registry.create(name, bindings, session.grant, {} if acks else None), True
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
    registry.check_sizes(name, request.bindings or ())
    # Before anything else, so that a caller learns nothing of what lies outside its grant.
    grant.check_subscribe(name, request.bindings or ())
    if name not in registry.queues:
        if not request.create:
            registry.queue(name)
        registry.check_new([name])
        if request.bindings is None:
            return registry.default_bindings(name, grant)
    bindings = dict.fromkeys(registry.resolve(name, request.bindings or ()), grant.admin)
    if queue := registry.queues.get(name):
        definition = queue.definition
        grant.check_reading(name, definition.bindings)
        if definition.owner is None and not grant.manages(name):
            mend = "An admin defined it, so that needs the grant `manage`."
            if new := [binding for binding in bindings if binding not in definition.bindings]:
                raise grant.forbidden(f"add {new[0]} to the queue {name!r}", mend)
            if _acks(session, request, name) and definition.settings.get("require_ack") is False:
                raise grant.forbidden(f"ack on the queue {name!r}, which has `require_ack = false`", mend)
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
    session.ok(request.ref, None if request.bindings is None else _other_bindings(session, request))
    outbox.resume()


def _other_bindings(session: "Session", request: Subscribe) -> object:
    """Those that the queues have beyond the request's, which an earlier release of the caller may have left."""
    registry, others = session.broker.registry, {}
    for name in request.queues:
        queue, asked = registry.queues[name], set(registry.resolve(name, request.bindings or ()))
        given = queue.definition.bindings.items()
        extra = (
            binding for binding, by_admin in given if binding not in asked and (session.grant.admin or not by_admin)
        )
        if written := [binding.written() for binding in islice(extra, _BINDINGS_NAMED)]:
            others[name] = written
    return {"bindings": others} if others else None
