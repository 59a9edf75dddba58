"""The half of a consumer's session that joins and leaves queues, and joins them again on a new connection."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from os import urandom
from typing import Any, Unpack

from hanmq.protocol import messages as m
from hanmq.protocol.bindings import parse_bindings
from hanmq.protocol.content import decode_json, encode_json
from hanmq.protocol.errors import HanMQError
from hanmq_client.session.base import Session, logger
from hanmq_client.session.handlers import Handlers
from hanmq_client.session.incoming import Incoming
from hanmq_client.session.link import Link
from hanmq_client.session.message import GapMark
from hanmq_client.session.reading import Gap, OnGap, Reading, reading_fields
from hanmq_client.session.requests import Request
from hanmq_client.session.settings import Settings
from hanmq_client.session.steps import Steps, Wait

_NO_START = {"since": None, "last": None}


class Subscriptions(Session):
    """A subscription's name is its queue's, or a label if it says what to read or from where."""

    def __init__(self, settings: Settings, prefetch: int | None, on_gap: OnGap | None) -> None:
        super().__init__(settings)
        self._incoming = Incoming(prefetch, settings.decode, lambda alone: self.wake(alone))
        self._handlers = Handlers()
        self._registered: dict[str, dict[str, Any]] = {}
        self._joining = False
        self._leaving: dict[str, Request | None] = {}
        """Each one's unsubscribe, which is not sent while a handler has a message of it."""
        self._errors: deque[HanMQError] = deque()
        self._labels: dict[str, str] = {}
        """Each one's queue."""
        self._positions: dict[str, int] = {}
        """Each listener's: it has been sent all up to that id."""
        self._on_gap, self._on_gaps = on_gap, dict[str, OnGap]()

    def position(self, name: str) -> int:
        """From any thread."""
        if name not in self._positions:
            raise ValueError(f"This consumer has no listener {name!r}. Give the name that `register` returned.")
        return self._positions[name]

    # Calls.

    def register(
        self,
        queues: str | Iterable[str],
        append: bool = True,
        *,
        ack: bool | None = None,
        bindings: object = None,
        create: bool = True,
        watch: bool = False,
        on_gap: OnGap | None = None,
        **reading: Unpack[Reading],
    ) -> Steps[str | None]:
        """Subscribe to queues, creating those that do not exist. `append=False` leaves all others.

        For one queue, it returns the subscription's name.
        """
        if not isinstance(append, bool):
            raise TypeError("Give several queues as a list: the second argument is `append`.")
        names, fields = _names(queues), reading_fields(reading)
        if fields and len(names) != 1:
            raise ValueError(f"`{min(fields)}` is for one queue. Register each apart.")
        listens = bool(fields) and "source" not in fields
        # A start that is None, as on a first run, still says that a stream is meant.
        ack = "source" in fields or not reading.keys() - {"source"} if ack is None else ack
        fields |= {"ack": ack, "bindings": _written(bindings), "create": create, "watch": watch}
        if listens and not ack:
            label = f"{names[0][:200]}~{urandom(6).hex()}"
            fields |= {"extend": names, "subscription": label, "progress": True}
            names = [label]
        yield from self._take_turn()
        present, wanted = self._registered.items(), set(names)
        unwanted = [name for name, old in present if (old["ack"] != ack if name in wanted else not append)]
        yield from self._leave(unwanted, needed=names)
        yield from self._take_turn()
        self._on_gaps |= dict.fromkeys(names, on_gap) if on_gap else {}
        yield from self._join(names, fields)
        return names[0] if len(names) == 1 else None

    def unregister(self, queues: str | Iterable[str]) -> Steps[None]:
        """Leave queues or subscriptions, once their running handlers are done. What is not yet acked goes back."""
        names = _names(queues)
        yield from self._take_turn()
        yield from self._leave([*names, *(label for label, queue in self._labels.items() if queue in names)], needed=[])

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
        if "subscription" in fields:
            self._labels[names[0]] = fields["extend"][0]
        self._joining = True
        try:
            result = (yield from self._request({"type": m.SUBSCRIBE, "extend": names, **fields})) or {}
        except BaseException:
            # After a timeout or a cancellation the broker may still carry it out.
            self._begin_leaving([name for name in names if name not in self._registered])
            raise
        finally:
            self._joining = False
            self.wake()
        self._registered |= dict.fromkeys(names, fields)
        positions = {names[0]: result["position"]} if "position" in result else result.get("positions", {})
        for name, position in positions.items():
            self._passed(name, position)
            # A queue with a source has no position of its own to give: its start is the stream's.
            self._registered[name] = fields | {"resume": "source" not in fields}
            if result.get("stream"):  # so that if it is lost, no queue is made in its place
                self._registered[name].setdefault("keys", ["#"])
        for queue, others in result.get("bindings", {}).items():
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
            self._incoming.forget(names, self._labels.keys() & names)
            self.wake()

    # The connection.

    def _go_on_leaving(self, busy: set[str]) -> None:
        """`busy` must have been read before the last acks were sent, as a handler acks and then lets go."""
        self._drop([name for name, request in self._leaving.items() if request and request.done])
        self._unsubscribe([name for name, request in self._leaving.items() if not request and name not in busy])

    def _unsubscribe(self, names: list[str]) -> None:
        if not self._link:
            self._drop(names)
            return
        for label in self._labels.keys() & names:
            envelope = {"type": m.UNSUBSCRIBE, "extend": [self._labels[label]], "subscription": label}
            self._leaving[label] = self._requests.add(envelope, repeatable=False)
        if queues := [name for name in names if name not in self._labels]:
            sparing = {"subscription": ""} if self._labels else {}
            request = self._requests.add({"type": m.UNSUBSCRIBE, "extend": queues, **sparing}, repeatable=False)
            self._leaving |= dict.fromkeys(queues, request)

    def _drop(self, names: list[str]) -> None:
        self._incoming.forget(names)
        for name in names:
            for facts in (self._leaving, self._incoming.ledgers, self._labels, self._positions, self._on_gaps):
                facts.pop(name, None)

    def _subscribe_again(self, link: Link) -> None:
        for name, fields in self._registered.items():
            start = _NO_START | {"after": self._positions[name]} if fields.get("resume") else {}
            link.send_json({"type": m.SUBSCRIBE, "extend": [name], "ref": name, **fields, **start})

    def _passed(self, name: str, position: int) -> None:
        self._positions[name] = max(position, self._positions.get(name, 0))

    def _missed(self, name: str, position: int, reason: str) -> None:
        self._positions[name] = position
        if on_gap := self._on_gaps.get(name, self._on_gap):
            gap = Gap(reason, self._labels.get(name, name), name, position)
            self._incoming.buffer.append(GapMark.of(gap.queue, name, partial(on_gap, gap)))
        else:
            logger.warning("%s To act on that, give `on_gap`.", reason)

    def _refused(self, failure: m.Failure) -> None:
        # A subscribe that is made again has its name as its ref.
        if name := failure.subscription or failure.queue or (isinstance(failure.ref, str) and failure.ref):
            self._errors.append(failure.error)
            if failure.error.code != "slow_consumer":
                self._registered.pop(name, None)
                self._drop([name])
        elif failure.ref is None and failure.error.code in ("too_large", "bad_frame"):
            self._errors.append(failure.error)  # an ack or a nack, which has no call of its own to fail

    def _inherit(self, parent: Subscriptions) -> None:
        self._registered, self._labels = dict(parent._registered), dict(parent._labels)
        self._positions, self._on_gaps = dict(parent._positions), dict(parent._on_gaps)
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
