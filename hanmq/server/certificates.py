"""The broker's TLS certificate, which a reload can replace."""

import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

from hanmq.config import Config, ConfigError


class Certificate(NamedTuple):
    context: ssl.SSLContext | None = None
    pem: bytes = b""


def load_certificate(config: Config) -> Certificate:
    if not (config.tls_cert and config.tls_key):
        return Certificate()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        pem, _ = Path(config.tls_cert).read_bytes(), Path(config.tls_key).read_bytes()  # OpenSSL would name no file
        context.load_cert_chain(config.tls_cert, config.tls_key, _refuse_passphrase)
    except OSError as error:
        where = f": {error.filename}" if error.filename else ""
        raise ConfigError(f"Cannot load `tls_cert` and `tls_key` as PEM files: {error.strerror}{where}.") from None
    return Certificate(context, pem)


def _refuse_passphrase() -> NoReturn:
    """OpenSSL would ask at the terminal, and nobody would be served meanwhile."""
    raise ConfigError("`tls_key` has a passphrase. Write it without one: openssl pkey -in KEY -out NEW_KEY")


class Certificates:
    """The listener keeps one context, which hands each new connection to the current one."""

    def __init__(self, config: Config) -> None:
        self.current = load_certificate(config)
        self.context = self.current.context
        if self.context:
            self.context.sni_callback = lambda socket, *_: setattr(socket, "context", self.current.context)
