"""A WSGI app that sends one message for each request, with the path as its key."""

from collections.abc import Callable
from typing import Any

from hanmq_client import Producer

producer = Producer()


def app(environ: dict[str, Any], start_response: Callable[..., object]) -> list[bytes]:
    producer.send(bytes(128), environ["PATH_INFO"][1:])
    start_response("200 OK", [("Content-Length", "0")])
    return []
