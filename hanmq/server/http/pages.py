"""The plain HTTP pages: the dashboard, metrics and health."""

import asyncio
import base64
import hashlib
from functools import cache
from http import HTTPStatus
from importlib.resources import files

import msgspec

from hanmq.protocol.errors import Refused
from hanmq.server.http.messages import LOCKED_DOWN, Request, Response, refusal, text
from hanmq.server.site import Site

_MODULES = (
    "hanmq",
    "view",
    "charts",
    "link",
    "dialog",
    "actions",
    "messages",
    "queues",
    "queue",
    "letters",
    "lists",
    "publish",
    "main",
)
"""They are joined in this order, so their names at the top level must differ."""


async def answer(site: Site, request: Request) -> Response:
    if request.path == "/healthz" and request.method in (b"GET", b"HEAD", b"OPTIONS"):
        return _health(site)
    if request.method not in (b"GET", b"HEAD"):
        sentence = "Only GET is served here. To publish, POST to /publish/KEY."
        return text(HTTPStatus.METHOD_NOT_ALLOWED, sentence, "Allow: GET, HEAD\r\n")
    try:
        return await _guarded(site, request)
    except Refused as error:
        return refusal(error)


async def _guarded(site: Site, request: Request) -> Response:
    grant = site.access.admit(*request.credentials(), page=True)
    if request.path not in ("/", "/metrics"):
        return text(HTTPStatus.NOT_FOUND, "The pages are /, /metrics and /healthz.")
    if grant is None and request.path == "/":
        # The page holds no data. It asks for the token, and sends it over its WebSocket.
        # A 401 would make a browser forget its login to a proxy.
        return _dashboard(HTTPStatus.OK if b"authorization" in request.headers else HTTPStatus.UNAUTHORIZED)
    if grant is None:
        raise Refused("unauthorized", "This page needs an admin's token, as `Authorization: Bearer`.")
    grant.check_admin("this page")
    if request.path == "/":
        return _dashboard(HTTPStatus.OK)
    from hanmq.server.http import metrics  # slow to import, and a start should be quick

    return Response(HTTPStatus.OK, metrics.CONTENT_TYPE, await asyncio.to_thread(metrics.Scrape(site).render))


def _health(site: Site) -> Response:
    node = site.node
    state = node.broker.reports.health if node.broker else "ok" if node.active else "unavailable"
    reason = {"reason": node.problem} if node.problem else {}
    body = msgspec.json.encode({"status": state, "role": node.role, "epoch": node.epoch, **reason})
    return Response(HTTPStatus.OK if state == "ok" else HTTPStatus.SERVICE_UNAVAILABLE, "application/json", body)


def _dashboard(status: HTTPStatus) -> Response:
    page, policy = _dashboard_page()
    return Response(status, "text/html; charset=utf-8", page, "", policy)


@cache
def _dashboard_page() -> tuple[bytes, str]:
    """One document with its style and scripts inside, and a policy that allows only those."""
    folder = files("hanmq.server") / "dashboard"
    style = (folder / "style.css").read_text("utf-8")
    modules = [(folder / name).read_text("utf-8") for name in (f"{module}.js" for module in _MODULES)]
    script = "".join(line for module in modules for line in module.splitlines(True) if not line.startswith("import "))
    page = (folder / "index.html").read_text("utf-8").replace("/*style*/", style).replace("/*script*/", script)
    allowed = f"script-src {_hash(script)}; style-src {_hash(style)}; connect-src 'self'; img-src data:"
    return page.encode(), f"{LOCKED_DOWN}; {allowed}; require-trusted-types-for 'script'"


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
