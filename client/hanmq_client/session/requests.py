"""Requests that wait for their answer. A producer's messages are kept apart, in `outgoing`."""

from collections.abc import Iterator
from typing import Any

from hanmq.protocol import messages as m
from hanmq.protocol.content import encode_json
from hanmq.protocol.limits import too_large
from hanmq_client.session.link import Link, Received


class Request:
    def __init__(self, ref: int, frame: bytes, *, repeatable: bool) -> None:
        self.ref, self.frame, self.repeatable = ref, frame, repeatable
        self.sent = self.done = False
        self.answer: m.Ok | m.Failure | None = None
        """Still None when it is done, if its connection was lost."""


class Requests:
    def __init__(self, refs: Iterator[int]) -> None:
        self._refs = refs
        self.open: dict[m.Ref, Request] = {}
        self._unsent: list[Request] = []

    def add(self, envelope: dict[str, Any], *, repeatable: bool) -> Request:
        """Only a repeatable request is sent again on a new connection."""
        ref = next(self._refs)
        self.open[ref] = request = Request(ref, encode_json({**envelope, "ref": ref}), repeatable=repeatable)
        self._unsent.append(request)
        return request

    def withdraw(self, request: Request) -> None:
        if self.open.pop(request.ref, None) and not request.sent:
            self._unsent.remove(request)

    def send(self, link: Link) -> None:
        for request in self._unsent:
            request.sent = True
            if (size := len(request.frame)) <= link.max_frame:
                link.send_text(request.frame)
            else:
                self._finish(
                    request, m.Failure(too_large("The size of the request", size, "max_frame", link.max_frame))
                )
        self._unsent = []

    def take(self, reply: Received) -> bool:
        """False if it answers none of these."""
        if isinstance(reply, m.Ok | m.Failure) and reply.ref in self.open:
            self._finish(self.open[reply.ref], reply)
            return True
        return False

    def link_ended(self) -> None:
        for request in list(self.open.values()):
            if request.repeatable:
                request.sent = False
            elif request.sent:
                self._finish(request, None)
        self._unsent = list(self.open.values())

    def _finish(self, request: Request, answer: m.Ok | m.Failure | None) -> None:
        request.answer, request.done = answer, True
        self.withdraw(request)
