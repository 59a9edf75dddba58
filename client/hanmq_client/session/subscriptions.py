"""The half of a consumer's session that joins and leaves queues, and joins them again on a new connection."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from hanmq.protocol import messages as m
from hanmq.protocol.bindings import parse_bindings
from hanmq.protocol.content import decode_json, encode_json
from hanmq.protocol.errors import HanMQError
from hanmq_client.session.base import Session, logger
from hanmq_client.session.handlers import Handlers
from hanmq_client.session.incoming import Incoming
from hanmq_client.session.link import Link
from hanmq_client.session.requests import Request
from hanmq_client.session.settings import Settings
from hanmq_client.session.steps import Steps, Wait


class Subscriptions(Session):
    def __init__(self, settings: Settings, prefetch: int | None) -> None:
        super().__init__(settings)
        self._incoming = Incoming(prefetch, settings.decode, lambda alone: self.wake(alone))
        self._handlers = Handlers()
        self._registered: dict[str, dict[str, Any]] = {}
        self._joining = False
        self._leaving: dict[str, Request | None] = {}
        """Each one's unsubscribe, which is not sent while a handler has a message of that queue."""
        self._errors: deque[HanMQError] = deque()

    # Calls.

    def register(
        self,
        queues: str | Iterable[str],
        append: bool = True,
        *,
        ack: bool = True,
        bindings: object = None,
        create: bool = True,
        watch: bool = False,
    ) -> Steps[None]:
        """Subscribe to queues, creating those that do not exist. `append=False` leaves all others."""
        if not isinstance(append, bool):
            raise TypeError("Give several queues as a list: the second argument is `append`.")
        names = _names(queues)
        fields = {"ack": ack, "bindings": _written(bindings), "create": create, "watch": watch}
        yield from self._take_turn()
        present, wanted = self._registered.items(), set(names)
        unwanted = [name for name, old in present if (old["ack"] != ack if name in wanted else not append)]
        yield from self._leave(unwanted, needed=names)
        yield from self._take_turn()
        yield from self._join(names, fields)

    def unregister(self, queues: str | Iterable[str]) -> Steps[None]:
        """Leave queues, once their running handlers are done. Messages that are not yet acked go back."""
        names = _names(queues)
        yield from self._take_turn()
        yield from self._leave(names, needed=[])

    def unbind(self, queue: str, bindings: object) -> Steps[None]:
        """Remove bindings that `register` added, now or in an earlier run of the program."""
        removed = parse_bindings(written := _written(bindings))
        # Or the next connection would add them again.
        if (fields := self._registered.get(queue)) and fields["bindings"]:
            kept = [binding for binding in fields["bindings"] if parse_bindings(binding)[0] not in removed]
            self._registered[queue] = fields | {"bindings": kept}
        yield from self._request(
            {"type": m.COMMAND, "extend": "unbind", "content": {"queue": queue, "bindings": written}}
        )

    def _take_turn(self) -> Steps[None]:
        self._check_usable()
        if not (yield from self._until(lambda: not self._joining, self.timeout)):
            raise HanMQError(self._no_answer("An earlier `register` got no answer"))

    def _join(self, names: list[str], fields: dict[str, Any]) -> Steps[None]:
        for name in names if fields["ack"] else ():
            self._incoming.expect_acks(name)
        self._joining = True
        try:
            result = yield from self._request({"type": m.SUBSCRIBE, "extend": names, **fields})
        except BaseException:
            # After a timeout or a cancellation the broker may still carry it out.
            self._begin_leaving([name for name in names if name not in self._registered])
            raise
        finally:
            self._joining = False
            self.wake()
        self._registered |= dict.fromkeys(names, fields)
        for queue, others in (result or {}).get("bindings", {}).items():
            logger.warning(
                "The queue %r is still bound by %r, which this `register` does not name, so those messages come too. "
                "If that is not meant, call `consumer.unbind(%r, %r)` once.",
                *(queue, others) * 2,
            )

    def _leave(self, names: list[str], *, needed: list[str]) -> Steps[None]:
        """`needed` are about to be joined, so any leaving of theirs must be over first."""
        self._begin_leaving([name for name in names if self._registered.pop(name, None)])
        if self._handlers.calling:
            # It cannot wait for itself, so the leaving goes on after it has returned.
            self._unsubscribe([name for name in needed if self._leaving.get(name, True) is None])
            names = []
        if awaited := self._leaving.keys() & {*names, *needed}:
            if self._handlers.begun:
                yield Wait(lambda: all(self._leaving.get(name, True) for name in awaited), None, for_broker=False)
            if not (yield from self._until(lambda: awaited.isdisjoint(self._leaving), self.timeout)):
                raise HanMQError(self._no_answer("No answer came"))

    def _begin_leaving(self, names: list[str]) -> None:
        if names:
            self._leaving = dict.fromkeys(names) | self._leaving
            self._incoming.forget(names)
            self.wake()

    # The connection.

    def _go_on_leaving(self, busy: set[str]) -> None:
        """`busy` must have been read before the last acks were sent, as a handler acks and then lets go."""
        self._drop([name for name, request in self._leaving.items() if request and request.done])
        self._unsubscribe([name for name, request in self._leaving.items() if not request and name not in busy])

    def _unsubscribe(self, names: list[str]) -> None:
        if names and self._link:
            self._leaving |= dict.fromkeys(
                names, self._requests.add({"type": m.UNSUBSCRIBE, "extend": names}, repeatable=False)
            )
        else:
            self._drop(names)

    def _drop(self, names: list[str]) -> None:
        self._incoming.forget(names)
        for name in names:
            self._leaving.pop(name, None)
            self._incoming.ledgers.pop(name, None)

    def _subscribe_again(self, link: Link, *, with_fields: bool) -> None:
        for name, fields in self._registered.items():
            link.send_json({"type": m.SUBSCRIBE, "extend": [name], "ref": name, **(fields if with_fields else {})})

    def _refused(self, failure: m.Failure) -> None:
        # A subscribe that is made again has its queue's name as its ref.
        if queue := failure.queue or (isinstance(failure.ref, str) and failure.ref):
            self._errors.append(failure.error)
            if failure.error.code != "slow_consumer":
                self._registered.pop(queue, None)
                self._drop([queue])
        elif failure.ref is None and failure.error.code in ("too_large", "bad_frame"):
            self._errors.append(failure.error)  # an ack or a nack, which has no call of its own to fail

    def _inherit(self, registered: dict[str, dict[str, Any]]) -> None:
        self._registered = dict(registered)
        for name, fields in self._registered.items():
            if fields["ack"]:
                self._incoming.expect_acks(name)


def _names(queues: str | Iterable[str]) -> list[str]:
    names = [queues] if isinstance(queues, str) else list(queues)
    "".join(names).encode()  # what is not text must fail in the caller's own call
    return names


def _written(bindings: object) -> list[Any] | None:
    """A list that is ours alone, and that can be sent."""
    written = decode_json(encode_json(bindings))
    return written if written is None or isinstance(written, list) else [written]
