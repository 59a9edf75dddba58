"""Requests as they are once parsed, and responses."""

import time
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus

import msgspec
from msgspec import Struct

from hanmq.protocol.errors import Code, Refused

LOCKED_DOWN = "default-src 'none'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"

_STATUS: dict[Code, HTTPStatus] = {
    "unauthorized": HTTPStatus.UNAUTHORIZED,
    "forbidden": HTTPStatus.FORBIDDEN,
    "not_found": HTTPStatus.NOT_FOUND,
    "unroutable": HTTPStatus.NOT_FOUND,
    "conflict": HTTPStatus.CONFLICT,
    "too_large": HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    "queue_full": HTTPStatus.TOO_MANY_REQUESTS,
    "failed": HTTPStatus.BAD_GATEWAY,
    "limit_reached": HTTPStatus.SERVICE_UNAVAILABLE,
    "timeout": HTTPStatus.GATEWAY_TIMEOUT,
    "storage_full": HTTPStatus.INSUFFICIENT_STORAGE,
}


class Request(Struct):
    method: bytes = b""
    target: bytes = b""
    headers: dict[bytes, bytes] = {}
    """By their names in lower case. Those that come twice are joined."""
    path: str = ""
    query: str = ""

    def credentials(self) -> tuple[str, str, str]:
        """The headers that say who is calling."""
        get = self.headers.get
        host, origin, token = get(b"host", b""), get(b"origin", b""), get(b"authorization", b"")
        return host.decode("latin-1"), origin.decode("latin-1"), token.decode("latin-1")


class Response(Struct):
    status: HTTPStatus
    content_type: str
    body: bytes
    headers: str = ""
    """Further lines."""
    policy: str = LOCKED_DOWN

    def written(self, *, last: bool, with_body: bool = True) -> bytes:
        head = _head(self.status, self.content_type, self.headers, self.policy, last, int(time.time()))
        return b"%b%d\r\n\r\n%b" % (head, len(self.body), self.body * with_body)


@lru_cache(16)
def _head(status: HTTPStatus, content_type: str, further: str, policy: str, last: bool, second: int) -> bytes:
    challenge = 'WWW-Authenticate: Bearer realm="HanMQ"\r\n' * (status == HTTPStatus.UNAUTHORIZED)
    return (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nDate: {formatdate(second, usegmt=True)}\r\n"
        f"Content-Type: {content_type}\r\nContent-Security-Policy: {policy}\r\n"
        "Cross-Origin-Resource-Policy: same-origin\r\nX-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\n"
        f"Connection: {'close' if last else 'keep-alive'}\r\n{challenge}{further}Content-Length: "
    ).encode("latin-1")


def text(status: HTTPStatus, sentence: str, headers: str = "") -> Response:
    return Response(status, "text/plain; charset=utf-8", f"{sentence}\n".encode(errors="replace"), headers)


def refusal(error: Refused) -> Response:
    return text(_STATUS.get(error.code, HTTPStatus.BAD_REQUEST), error.reason)


def json_refusal(error: Refused) -> Response:
    body = msgspec.json.encode({"code": error.code, "reason": error.reason})
    later = "Retry-After: 1\r\n" * (error.code in ("queue_full", "limit_reached", "storage_full"))
    return Response(_STATUS.get(error.code, HTTPStatus.BAD_REQUEST), "application/json", body, later)
