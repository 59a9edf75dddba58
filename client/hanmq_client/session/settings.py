"""What a client was made with: where its broker is, and how to introduce itself there."""

import codecs
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypedDict

from websockets.exceptions import InvalidURI
from websockets.uri import WebSocketURI, parse_uri

from hanmq.protocol.content import decode_json, json_decoder
from hanmq.protocol.errors import HanMQError
from hanmq_client.session.durations import Duration, patience
from hanmq_client.session.link import Link

if TYPE_CHECKING:
    from ssl import SSLContext

    from hanmq_client.session.tls import Tls

DEFAULT_URL = "ws://localhost:9993/"

Urls = str | Sequence[str] | None


class Options(TypedDict, total=False):
    token: str | Callable[[], str] | None
    timeout: Duration
    ssl: "SSLContext | None"
    parse_float: Callable[[str], object] | None


class Settings:
    def __init__(
        self,
        url: Urls,
        name: str | None,
        *,
        token: str | Callable[[], str] | None = None,
        timeout: Duration = 30,
        ssl: "SSLContext | None" = None,
        parse_float: Callable[[str], object] | None = None,
    ) -> None:
        urls = url or os.environ.get("HANMQ_URL") or DEFAULT_URL
        self.uris = [parse_url(one) for one in (urls.split(",") if isinstance(urls, str) else urls)]
        self.timeout, self.decode = patience(timeout), json_decoder(parse_float) if parse_float else decode_json
        self._name = name and str.encode(name).decode()
        # A child that is forked while another thread imports gets half a module, so dialling must import nothing.
        codecs.lookup("idna")
        self._tls = _tls_maker(ssl) if any(uri.secure for uri in self.uris) else None
        self._token = os.environ.get("HANMQ_TOKEN", "") if token is None else token
        if not callable(self._token):
            _checked(self._token)

    @property
    def name(self) -> str:
        return self._name or f"python-{os.getpid()}"

    def link_to(self, uri: WebSocketURI, producer: str) -> Link:
        """It may block or raise, as it calls the program's token function."""
        token = _checked(self._token() if callable(self._token) else self._token)
        return Link(uri, self.name, token, self._tls(uri.host) if self._tls and uri.secure else None, producer)


def _tls_maker(context: SSLContext | None) -> Callable[[str], Tls]:
    import ssl  # slow to import, and gevent must patch it first

    from hanmq_client.session.tls import Tls

    return partial(Tls, context or ssl.create_default_context())


def parse_url(url: str) -> WebSocketURI:
    """`http://host:port` and a bare `host:port` mean the same as `ws://host:port`."""
    url = re.sub(r"(?i)^http", "ws", url.strip()) if "://" in url else f"ws://{url.strip()}"
    try:
        return parse_uri(url)
    except InvalidURI, ValueError:
        raise HanMQError("The broker's URL must look like ws://localhost:9993/.") from None


def _checked(token: object) -> str:
    if not isinstance(token, str):
        raise TypeError(f"A token is a str, not {type(token).__name__}.")
    if not token.strip().isprintable():
        raise HanMQError("The token holds a character that cannot be sent, such as a line break.")
    return token.strip()
