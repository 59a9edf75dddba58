"""What all of a server's connections share."""

import asyncio
from dataclasses import dataclass, field
from typing import Protocol

from hanmq.cluster.node import Node
from hanmq.config import Config
from hanmq.protocol.errors import Refused
from hanmq.server.access import Access
from hanmq.server.budget import InputBudget
from hanmq.server.native.framing import SharedFrames


class Visitor(Protocol):
    @property
    def protocol(self) -> str:
        """Empty unless it has a session, or is relayed to the broker that has."""

    def stop_reading(self) -> None: ...

    def go_away(self) -> None: ...

    def abort(self) -> None: ...


@dataclass(slots=True)
class Site:
    config: Config
    node: Node
    access: Access
    budget: InputBudget
    shared_frames: SharedFrames = field(default_factory=SharedFrames)
    sockets: set[Visitor] = field(default_factory=set)
    stopping: bool = False
    all_closed: asyncio.Event = field(default_factory=asyncio.Event)

    def forget(self, socket: Visitor) -> None:
        self.sockets.discard(socket)
        if self.stopping and not self.sockets:
            self.all_closed.set()

    @property
    def why_unready(self) -> str:
        return f"No broker is ready: {self.node.problem or 'stopping'}."

    def check_room(self) -> None:
        # A session outlives its socket while requests that it sent are waiting.
        sessions = len(self.node.broker.connections) + 1 if self.node.broker else 0
        if max(len(self.sockets), sessions) > (limit := self.config.max_connections):
            raise Refused("limit_reached", f"The broker may have {limit} connections (max_connections).")
