"""TLS in memory, so that both kinds of client move only plain bytes over a plain socket."""

import ssl
from contextlib import suppress

from hanmq.protocol.errors import HanMQError


class Tls:
    def __init__(self, context: ssl.SSLContext, host: str) -> None:
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out, server_hostname=host)
        self._early: bytes | None = b""
        """What waits for the handshake. None once that is done."""
        self.ended = False
        self.decrypt(b"")

    def encrypt(self, data: bytes) -> bytes:
        if self._early is not None:
            self._early += data
        elif data:
            self._tls.write(data)
        return self._out.read()

    def decrypt(self, data: bytes) -> bytes:
        self._in.write(data)
        parts = []
        with suppress(ssl.SSLWantReadError):
            if self._early is not None:
                self._shake_hands(self._early)
            while part := self._tls.read(2**14):
                parts.append(part)
            self.ended = True
        return b"".join(parts)

    def _shake_hands(self, early: bytes) -> None:
        try:
            self._tls.do_handshake()
        except ssl.SSLCertVerificationError as error:
            advice = "To trust another authority, name its certificate in SSL_CERT_FILE."
            raise HanMQError(f"The broker is not trusted: {error}. {advice}") from error
        self._early = None
        if early:
            self._tls.write(early)
