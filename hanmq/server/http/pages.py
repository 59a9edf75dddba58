"""The plain HTTP pages: the dashboard, metrics and health."""

import asyncio
import base64
import hashlib
from functools import cache
from http import HTTPStatus
from importlib.resources import files

import msgspec
from websockets.datastructures import Headers
from websockets.http11 import Request, Response

from hanmq.protocol.errors import Code, Refused
from hanmq.server.site import Site

_STATUS: dict[Code, HTTPStatus] = {
    "unauthorized": HTTPStatus.UNAUTHORIZED,
    "forbidden": HTTPStatus.FORBIDDEN,
    "limit_reached": HTTPStatus.SERVICE_UNAVAILABLE,
}
_LOCKED_DOWN = "default-src 'none'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'"


async def answer(site: Site, request: Request, path: str) -> Response:
    if request.method not in ("GET", "HEAD"):
        response = text(HTTPStatus.METHOD_NOT_ALLOWED, "Only GET is served. Publish over the WebSocket.")
        response.headers["Allow"] = "GET, HEAD"
        return response
    response = _health(site) if path == "/healthz" else await _guarded(site, request, path)
    if request.method == "HEAD":
        response.body = b""
    return response


async def _guarded(site: Site, request: Request, path: str) -> Response:
    try:
        grant = site.access.admit(request.headers, upgrade=False)
        if path not in ("/", "/metrics"):
            return text(HTTPStatus.NOT_FOUND, "The pages are /, /metrics and /healthz.")
        if grant is None:
            if path == "/":
                # The page holds no data. It asks for the token, and sends it over its WebSocket.
                return _dashboard(HTTPStatus.UNAUTHORIZED)
            raise Refused("unauthorized", "This page needs an admin's token, as `Authorization: Bearer`.")
        grant.check_admin("this page")
    except Refused as error:
        return refusal(error)
    if path == "/":
        return _dashboard(HTTPStatus.OK)
    from hanmq.server.http import metrics  # slow to import, and a start should be quick

    return _response(HTTPStatus.OK, metrics.CONTENT_TYPE, await asyncio.to_thread(metrics.Scrape(site).render))


def _health(site: Site) -> Response:
    node = site.node
    state = node.broker.reports.health if node.broker else "ok" if node.active else "unavailable"
    reason = {"reason": node.problem} if node.problem else {}
    body = msgspec.json.encode({"status": state, "role": node.role, "epoch": node.epoch, **reason})
    return _response(HTTPStatus.OK if state == "ok" else HTTPStatus.SERVICE_UNAVAILABLE, "application/json", body)


def _dashboard(status: HTTPStatus) -> Response:
    page, policy = _dashboard_page()
    return _response(status, "text/html; charset=utf-8", page, policy)


@cache
def _dashboard_page() -> tuple[bytes, str]:
    """One document with its style and scripts inside, and a policy that allows only those."""
    folder = files("hanmq.server") / "dashboard"
    style = (folder / "style.css").read_text("utf-8")
    modules = [(folder / name).read_text("utf-8") for name in ("hanmq.js", "view.js", "charts.js", "main.js")]
    script = "".join(line for module in modules for line in module.splitlines(True) if not line.startswith("import "))
    page = (folder / "index.html").read_text("utf-8").replace("/*style*/", style).replace("/*script*/", script)
    allowed = f"script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; img-src data:"
    return page.encode(), f"{_LOCKED_DOWN}; {allowed}; require-trusted-types-for 'script'"


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def refusal(error: Refused) -> Response:
    return text(_STATUS[error.code], error.reason)


def text(status: HTTPStatus, sentence: str) -> Response:
    return _response(status, "text/plain; charset=utf-8", f"{sentence}\n".encode(errors="replace"))


def _response(status: HTTPStatus, content_type: str, body: bytes, policy: str = _LOCKED_DOWN) -> Response:
    headers = Headers(
        {
            "Content-Type": content_type,
            "Content-Length": str(len(body)),
            "Content-Security-Policy": policy,
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
            "Connection": "close",
        }
    )
    if status == HTTPStatus.UNAUTHORIZED:
        headers["WWW-Authenticate"] = 'Bearer realm="HanMQ"'
    return Response(status.value, status.phrase, headers, body)
