"""What a session and its channels need of their socket."""

from typing import Protocol

from hanmq.config import Config
from hanmq.core.access import Grant
from hanmq.protocol.amqp.errors import Fault


class Link(Protocol):
    name: str
    address: str
    config: Config
    ended: bool
    login: str
    frame_max: int
    channel_max: int
    capabilities: dict[str, object]
    """The client's."""

    @property
    def writable(self) -> bool: ...

    @property
    def backed_up(self) -> bool: ...

    @property
    def may_hold_back(self) -> bool:
        """Whether the broker has memory for more publishes that wait for room."""

    def write(self, data: bytes) -> None:
        """It is sent at the next `flush`, or else at the end of the turn."""

    def notify(self, data: bytes) -> None:
        """Write it after the answer to the method that is being carried out, which may be its cause."""

    def flush(self) -> None: ...

    def adjust_reading(self) -> None: ...

    def authenticate(self, token: str) -> Grant: ...

    def close(self, fault: Fault | None, method: bytes = b"") -> None:
        """With no fault, the client has asked for it."""

    def abort(self) -> None: ...
