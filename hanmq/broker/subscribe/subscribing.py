"""The queues that a subscribe names: check all of it, and then make and bind them."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import islice

from hanmq.broker.persist.records import Source
from hanmq.broker.queues.queue import Queue
from hanmq.broker.queues.services import Services
from hanmq.broker.runtime import in_steps
from hanmq.broker.streams.stream import Stream
from hanmq.broker.topology import streams
from hanmq.broker.topology.catalogue import Catalogue, check_unlocked
from hanmq.core.access import Grant
from hanmq.log import log
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused
from hanmq.protocol.limits import too_large
from hanmq.protocol.messages import Subscribe
from hanmq.protocol.reading import EVERY_KEY, Start

_BINDINGS_NAMED = 20


@dataclass(slots=True)
class Opened:
    others: dict[str, list[object]] = field(default_factory=dict)
    """The queues' bindings that the request does not name."""
    first: int | None = None
    """The id at which its start lies in its stream."""
    gap: Refused | None = None
    """What is missing from its start on."""


@asynccontextmanager
async def opened(
    services: Services,
    catalogue: Catalogue,
    grant: Grant,
    request: Subscribe,
    acks: Mapping[str, bool],
    holder: object,
) -> AsyncIterator[Opened]:
    """Inside, the queues are stored and cannot expire. `acks` says for each whether it is to be consumed with acks."""
    if len(acks) > 1 and (request.keys or request.start or request.subscription or request.source is not None):
        fields = "`keys`, `after`, `since`, `last`, `source` and `subscription`"
        raise Refused("bad_frame", f"{fields} are for one queue. Subscribe to each apart.")
    # Each queue gets every binding, so two short lists could ask for very many.
    if (pairs := len(acks) * len(request.bindings or ())) > (limit := services.config.max_batch):
        raise too_large("The number of queues times that of bindings", pairs, "max_batch", limit)
    new_queues = new_bindings = 0
    async for names in in_steps(acks):
        for name in names:
            bindings, _ = _check(catalogue, grant, request, name, acks[name], new_queues)
            check_unlocked(catalogue.queues.get(name), holder)
            new_queues += name not in catalogue.queues
            new_bindings += catalogue.router.count_new(catalogue.queues.get(name), bindings)
            catalogue.router.check_room(new_bindings)
    queues: list[Queue] = []
    result, stored = Opened(), False
    try:
        async for names in in_steps(acks):
            for name in names:
                # Again, as others may have changed things between the steps.
                bindings, source = _check(catalogue, grant, request, name, acks[name], 0)
                queue, changed = _open(catalogue, grant, name, bindings, source, acks=acks[name], watch=request.watch)
                queues.append(queue)
                queue.subscribers.expect(1)
                stored |= changed and not queue.temporary
                if request.bindings is not None and (extra := _other_bindings(catalogue, grant, queue, bindings)):
                    result.others[name] = extra
        if stored:
            # A full disk does not stop it: consuming is what frees room, and the definition is kept to store later.
            await services.journal.sync()
        if request.start and request.source is None:
            await _find_start(queues[0], grant, request, request.start, result, anew=bool(new_queues))
        yield result
    finally:
        for queue in queues:
            queue.subscribers.expect(-1)
            if not queue.subscribers:
                queue.changed()


async def _find_start(queue: Queue, grant: Grant, request: Subscribe, start: Start, result: Opened, anew: bool) -> None:
    if not isinstance(queue, Stream):
        queue.look()
        if not queue.log.gone <= (start.after or 0) < queue.log.tail.next_id or (anew and request.resume):
            cause = "messages have left it that were not read here, or it was made anew"
            result.gap = Refused("gap", f"The queue {queue.name!r} cannot go on from there: {cause}.")
        return
    result.first = await queue.first_id(request.keys or EVERY_KEY, grant.may_use, start, queue.end)
    if queue.has_dropped(start) or result.first > queue.end:
        result.first, result.gap = queue.log.gone + 1, queue.gap()


def _check_stream(catalogue: Catalogue, grant: Grant, request: Subscribe, name: str, acks: bool) -> None:
    catalogue.router.check_sizes(name, [Binding(key=key) for key in request.keys or ()])
    grant.check_keys(name, request.keys or EVERY_KEY)
    if acks:
        mend = f"To ack its messages, subscribe to a queue of your own with `source` {name!r}."
        listen = "Listen to it with `ack` false, or with `hanmq read`."
        raise Refused("conflict", f"{name!r} is a stream, which has no acks. {listen} {mend}")
    if request.bindings:
        raise Refused("conflict", f"{name!r} is a stream. Choose its messages with `keys`, and not with `bindings`.")
    if isinstance(stream := catalogue.queues.get(name), Stream) and request.start and not request.resume:
        stream.check_start(request.start)


def _check_no_stream(catalogue: Catalogue, grant: Grant, request: Subscribe, name: str) -> None:
    # To start a new queue from an id is a mistake, unless it is made anew for a listener that resumes.
    mistaken = name not in catalogue.queues and request.progress and not request.resume
    if request.keys or (request.start and (request.start.after is None or mistaken)):
        catalogue.stream(name, request.keys, grant, "Reading by `keys`, `since` or `last`")  # which says why it is none


def _check(
    catalogue: Catalogue, grant: Grant, request: Subscribe, name: str, acks: bool, made_before: int
) -> tuple[dict[Binding, bool], Source | None]:
    """The bindings to give a queue, or the source to make it with, if the caller may read it so."""
    router, written, queue = catalogue.router, request.bindings or (), catalogue.queues.get(name)
    router.check_sizes(name, written)
    if request.source is None and catalogue.is_stream(name):
        _check_stream(catalogue, grant, request, name, acks)
        if queue:
            return {}, None
    elif request.source is None:
        _check_no_stream(catalogue, grant, request, name)
    # Before the rest, so that a caller learns nothing of what lies outside its grant.
    grant.check_subscribe(name, written)
    if acks and request.subscription:
        raise Refused("bad_frame", "`subscription` labels a listener. A consumer acks by its queue's name.")
    if written and (request.source is not None or (queue and queue.feed)):
        raise streams.no_bindings(name)
    if queue is None:
        if not request.create:
            catalogue.queue(name)
        catalogue.check_new(name, made_before + 1)
    if request.source is not None and (
        source := catalogue.source_for(name, request.source, request.keys, request.start, grant)
    ):
        return {}, source
    if queue is None and request.bindings is None:
        return catalogue.default_bindings(name, grant), None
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
    return bindings, None


def _open(
    catalogue: Catalogue, grant: Grant, name: str, bindings: dict[Binding, bool], source: Source | None,
    *, acks: bool, watch: bool,
) -> tuple[Queue, bool]:  # fmt: skip
    """Returns whether its definition changed too."""
    queue, changed = catalogue.queues.get(name), False
    catalogue.router.check_room(catalogue.router.count_new(queue, bindings))
    if queue is None:
        lasts, changed = bool(acks or source or catalogue.is_stream(name)), True
        queue = catalogue.create(name, grant, {} if lasts else None, watching=watch and not lasts, source=source)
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
