"""Which broker to try next and when, and what to say while there is none."""

import logging
import random
from math import inf

from websockets.uri import WebSocketURI

_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 1.0

logger = logging.getLogger("hanmq_client.connection")


class Dialling:
    def __init__(self, uris: list[WebSocketURI]) -> None:
        self._uris = uris
        self.due = -inf
        """Never, while an attempt or its connection lasts."""
        self.began = 0.0
        self.problem: Exception = ConnectionError("it has not answered yet")
        self._attempts = 0
        self._backoff = _FIRST_BACKOFF
        self._succeeded = self._outage_reported = False

    def begin(self, now: float) -> WebSocketURI:
        self.due, self.began = inf, now
        return self._uris[self._attempts % len(self._uris)]

    def succeeded(self) -> None:
        self._backoff, self._succeeded = _FIRST_BACKOFF, True
        if self._outage_reported:
            self._outage_reported = False
            logger.warning("Connected to the broker.")

    def failed(self, problem: Exception, now: float) -> None:
        self.problem, self.due = problem, now
        self._attempts += 1
        if tried_all := self._attempts % len(self._uris) == 0:
            self.due += self._backoff * random.uniform(0.5, 1)
            self._backoff = min(1.5 * self._backoff, _LONGEST_BACKOFF)
        if (tried_all or self._succeeded) and not self._outage_reported:
            self._outage_reported = True
            logger.warning("%s Trying again.", self.unreachable())

    def unreachable(self) -> str:
        where = ", ".join(f"{uri.host}:{uri.port}" for uri in self._uris)
        refused = isinstance(self.problem, ConnectionRefusedError)
        why = "nothing is listening there" if refused else str(self.problem).rstrip(".") or "timed out"
        return f"Cannot reach a broker at {where}: {why}."
