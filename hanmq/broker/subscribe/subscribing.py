"""The queues that a subscribe names: check all of it, and then make and bind them."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from itertools import islice

from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.runtime import in_steps
from hanmq.broker.topology.catalogue import Catalogue
from hanmq.core.access import Grant
from hanmq.log import log
from hanmq.protocol.bindings import Binding
from hanmq.protocol.limits import too_large
from hanmq.protocol.messages import Subscribe

_BINDINGS_NAMED = 20


@asynccontextmanager
async def opened(
    services: Services, catalogue: Catalogue, grant: Grant, request: Subscribe, acks: Mapping[str, bool]
) -> AsyncIterator[dict[str, list[object]]]:
    """Inside, the queues are stored and cannot expire. Gives their bindings that the request does not name.

    `acks` says for each queue whether it is to be consumed with acks.
    """
    # Each queue gets every binding, so two short lists could ask for very many.
    if (pairs := len(acks) * len(request.bindings or ())) > (limit := services.config.max_batch):
        raise too_large("The number of queues times that of bindings", pairs, "max_batch", limit)
    new_queues = new_bindings = 0
    async for names in in_steps(acks):
        for name in names:
            bindings = _check(catalogue, grant, request, name, acks[name], new_queues)
            new_queues += name not in catalogue.queues
            new_bindings += catalogue.router.count_new(catalogue.queues.get(name), bindings)
            catalogue.router.check_room(new_bindings)
    queues: list[Queue] = []
    others: dict[str, list[object]] = {}
    stored = False
    try:
        async for names in in_steps(acks):
            for name in names:
                # Again, as others may have changed things between the steps.
                bindings = _check(catalogue, grant, request, name, acks[name], 0)
                queue, changed = _open(catalogue, grant, name, bindings, acks=acks[name], watch=request.watch)
                queues.append(queue)
                queue.subscribers.expect(1)
                stored |= changed and not queue.temporary
                if request.bindings is not None and (extra := _other_bindings(catalogue, grant, queue, bindings)):
                    others[name] = extra
        if stored:
            # A full disk does not stop it: consuming is what frees room, and the definition is kept to store later.
            await services.journal.sync()
        yield others
    finally:
        for queue in queues:
            queue.subscribers.expect(-1)
            if not queue.subscribers:
                queue.changed()


def _check(
    catalogue: Catalogue, grant: Grant, request: Subscribe, name: str, acks: bool, made_before: int
) -> dict[Binding, bool]:
    """The bindings to give a queue, if the caller may read it with them."""
    router, written = catalogue.router, request.bindings or ()
    router.check_sizes(name, written)
    # Before anything else, so that a caller learns nothing of what lies outside its grant.
    grant.check_subscribe(name, written)
    if (queue := catalogue.queues.get(name)) is None:
        if not request.create:
            catalogue.queue(name)
        catalogue.check_new(name, made_before + 1)
        if request.bindings is None:
            return catalogue.default_bindings(name, grant)
    bindings = dict.fromkeys(router.resolve(name, written), grant.admin)
    if queue and not grant.admin:
        definition = catalogue.definition(queue)
        grant.check_reading(name, router.given_by_users(queue))
        if definition.owner is None and not grant.manages(name):
            mend = "An admin defined it, so that needs the grant `manage`."
            if new := [binding for binding in bindings if binding not in router.links(queue)]:
                raise grant.forbidden(f"add {new[0]} to the queue {name!r}", mend)
            if acks and definition.settings.get("require_ack") is False:
                raise grant.forbidden(f"ack on the queue {name!r}, which has `require_ack = false`", mend)
    return bindings


def _open(
    catalogue: Catalogue, grant: Grant, name: str, bindings: dict[Binding, bool], *, acks: bool, watch: bool
) -> tuple[Queue, bool]:
    """Returns whether its definition changed too."""
    queue, changed = catalogue.queues.get(name), False
    catalogue.router.check_room(catalogue.router.count_new(queue, bindings))
    if queue is None:
        queue, changed = catalogue.create(name, grant, {} if acks else None, watching=watch and not acks), True
    catalogue.set_expiring(queue, False)
    changed |= catalogue.router.bind(queue, bindings)
    if acks and not queue.settings.require_ack:
        if catalogue.definition(queue).settings.get("require_ack") is False:
            mend = "To turn it off again, declare the queue with require_ack=false."
            log.warning("require_ack_turned_on", queue=name, reason="a consumer that acks subscribed", hint=mend)
        catalogue.update(queue, {"require_ack": True})
        changed = True
    return queue, changed


def _other_bindings(catalogue: Catalogue, grant: Grant, queue: Queue, asked: dict[Binding, bool]) -> list[object]:
    """Those that the caller could remove. An earlier release of it may have left them."""
    links, manages = catalogue.router.links(queue).items(), grant.manages(queue.name)
    if not manages and catalogue.definition(queue).owner is None:
        return []
    extra = (binding for binding, link in links if binding not in asked and (manages or not link.by_admin))
    return [binding.written() for binding in islice(extra, _BINDINGS_NAMED)]
