"""`POST /publish/KEY`. A socket's publishes share one connection to the broker, as long as their token is the same."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote_to_bytes

import msgspec

from hanmq.broker import api
from hanmq.broker.broker import Broker
from hanmq.protocol import messages as m
from hanmq.protocol.batch import BYTES, JSON, Batch
from hanmq.protocol.content import CONTENT_TYPES, kind_of
from hanmq.protocol.errors import Refused, suggestion
from hanmq.protocol.json_requests import decode_requests
from hanmq.protocol.limits import Limits, too_large
from hanmq.server.http.messages import Request, Response, json_refusal
from hanmq.server.site import Site
from hanmq.server.sockets import Socket

PREFIX = "/publish/"

_Seconds = Annotated[float, msgspec.Meta(ge=0)]
_TEXT_FIELDS = ("exchange", "at", "dedup_id", "group", "date")
_JSON_FIELDS: dict[str, Any] = {"ttl": _Seconds, "delay": _Seconds, "headers": msgspec.Raw, "request": bool}
_WAYS_IN = "POST to /publish/KEY with a key that a queue is bound to, or to /publish/QUEUE?exchange=amq.default."
_FORMS = {"headers": "a JSON object", "request": "true or false"}
_PREFLIGHT = (
    "Allow: POST, OPTIONS\r\nAccess-Control-Allow-Methods: POST\r\nAccess-Control-Max-Age: 600\r\n"
    "Access-Control-Allow-Headers: Authorization, Content-Type, Idempotency-Key\r\n"
)


def is_publish(request: Request) -> bool:
    return f"{request.path}/".startswith(PREFIX)


def other_than_post(site: Site, request: Request) -> Response:
    if request.method != b"OPTIONS":
        response = json_refusal(Refused("bad_frame", "Publish with POST."))
        return Response(HTTPStatus.METHOD_NOT_ALLOWED, response.content_type, response.body, "Allow: POST, OPTIONS\r\n")
    site.access.admit(*request.credentials(), page=False)
    return Response(HTTPStatus.OK, "text/plain", b"", _PREFLIGHT + _readable_by(request.credentials()[1]))


def _readable_by(origin: str) -> str:
    return f"Access-Control-Allow-Origin: {origin}\r\nVary: Origin\r\n" if origin else ""


class Publisher:
    protocol = "http"

    def __init__(self, socket: Socket, broker: Broker, respond: Callable[[Response], None]) -> None:
        self._socket, self._broker, self._respond = socket, broker, respond
        self.name, self.address, self.abort = "", socket.address, socket.abort
        self._credentials: tuple[str, str, str] | None = None
        self._connection: api.Connection | None = None
        self._cors, self.awaits_reply = "", False

    def admit(self, request: Request, size: int) -> None:
        """Before its body is read."""
        if (credentials := request.credentials()) != self._credentials:
            self.leave()
            site = self._socket.site
            if (grant := site.access.admit(*credentials, page=False)) is None:
                raise Refused("unauthorized", "This broker needs a token. Send it as `Authorization: Bearer`.")
            site.check_room()
            self.name = request.headers.get(b"user-agent", b"").decode("latin-1")[: site.config.max_name]
            self._connection = self._broker.connect(self, grant)
            self._channel = self._connection.channel(self)
            self._credentials, self._cors = credentials, _readable_by(credentials[1])
        self.check_size(size)

    def check_size(self, size: int) -> None:
        if size > (limit := self._socket.config.max_content):
            raise too_large("The size of the content", size, "max_content", limit)

    def publish(self, request: Request, body: bytes) -> None:
        if self._credentials is None:
            self.admit(request, 0)
        self.awaits_reply = (publish := _publish_of(request, body, self._socket.config)).request
        self._channel.publish(publish)

    def leave(self) -> None:
        if self._connection:
            self._connection.leave(clean=True)
            self._connection.close()
        self._connection, self._credentials, self._cors = None, None, ""

    def refusal(self, error: Refused) -> Response:
        response = json_refusal(error)
        response.headers += self._cors
        return response

    # From the broker.

    def confirm(self, publish: m.Publish, confirm: m.Confirm) -> None:
        if confirm.refusals:
            self._respond(self.refusal(confirm.refusals[0]))
        elif routed := confirm.routed[0]:
            body = b'{"routed":%d%b}' % (routed, b',"duplicate":true' * bool(confirm.duplicates))
            self._respond(Response(HTTPStatus.OK, "application/json", body, self._cors))
        else:
            reason = f"No queue is bound to the key {publish.batch.keys[0]!r}, so nothing was stored. {_WAYS_IN}"
            self._respond(self.refusal(Refused("unroutable", reason)))

    def answer(self, reply: m.Replies | m.Failure) -> None:
        if isinstance(reply, m.Failure):
            self._respond(self.refusal(reply.error))
        else:
            self._respond(
                Response(HTTPStatus.OK, CONTENT_TYPES[reply.batch.kinds[0]], reply.batch.bodies[0], self._cors)
            )

    def dismiss(self, error: Refused, queue: str | None = None) -> None:
        """Its token has expired, which the next request is told."""
        self._credentials = None

    def unblocked(self) -> None:
        """It has one publish at a time, so none waited behind."""


def _publish_of(request: Request, body: bytes, limits: Limits) -> m.Publish:
    headers = request.headers
    if headers.get(b"content-encoding", b"identity").lower() != b"identity":
        raise Refused("bad_frame", "A `Content-Encoding` is not undone. Send the content as it is.")
    if (kind := kind_of(headers.get(b"content-type", b""))) != BYTES:
        body = body.removeprefix(BOM_UTF8).strip() if kind == JSON else body.removeprefix(BOM_UTF8)
    try:
        key = unquote_to_bytes(request.path[len(PREFIX) :].encode("latin-1")).decode()
        fields = _fields_in(request.query.encode("latin-1").decode()) if request.query else {}
        if (dedup_id := headers.get(b"idempotency-key")) is not None and (
            fields.setdefault("dedup_id", dedup_id.decode()) != dedup_id.decode()
        ):
            raise Refused("bad_frame", "`Idempotency-Key` and `dedup_id` differ. Give one.")
    except UnicodeDecodeError:
        raise Refused("bad_frame", "The key, the query and `Idempotency-Key` must be UTF-8.") from None
    if not fields:
        return m.Publish(Batch([key], [body], bytes([kind])), via="http")
    envelope = msgspec.json.encode({"type": m.PUBLISH, "extend": key, "content": 0, "ref": 0, **fields})
    if not isinstance(publish := next(decode_requests([envelope], limits)), m.Publish):
        assert isinstance(publish, m.Failure)
        raise publish.error
    publish.batch.bodies, publish.batch.kinds, publish.via = [body], bytes([kind]), "http"
    return publish


def _fields_in(query: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in parse_qsl(query, keep_blank_values=True, errors="strict"):
        if name not in (known := (*_TEXT_FIELDS, *_JSON_FIELDS)):
            hint = suggestion(name, known) or f". There are: {', '.join(known)}."
            raise Refused("bad_frame", f"Unknown field `{name}` in the query{hint}")
        if name in fields:
            raise Refused("bad_frame", f"`{name}` is in the query twice.")
        try:
            fields[name] = msgspec.json.decode(value, type=_JSON_FIELDS[name]) if name in _JSON_FIELDS else value
        except msgspec.DecodeError, RecursionError:
            form = _FORMS.get(name, "a number of seconds, from 0 on")
            raise Refused("bad_frame", f"`{name}` is {form}, not {value[:60]!r}.") from None
    if "at" in fields:  # a `+` that was typed as it is has become a space
        fields["at"] = re.sub(r"(?<=\d\d:\d\d)([:.\d]*) (?=\d\d(:?\d\d)?$)", r"\1+", fields["at"])
    return fields
