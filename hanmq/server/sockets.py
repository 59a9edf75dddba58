"""What a socket needs in any protocol: one deadline, limits both ways, and passing to another protocol."""

import asyncio
from collections.abc import Callable
from typing import cast

from hanmq.protocol.websocket import CLOSE_TIMEOUT, SILENT_PERIODS
from hanmq.server.site import Site

_HIGH_WATER = 512 * 1024


class Socket(asyncio.Protocol):
    transport: asyncio.Transport
    protocol = name = address = ""

    def __init__(self, site: Site) -> None:
        self.site, self.config, self.loop = site, site.config, asyncio.get_running_loop()
        self.reading = True
        self.congested = self.ended = self._stopped = False
        self.heard_at = self.loop.time()
        self._holding = 0
        self._timer = self.loop.call_later(site.config.handshake_timeout, self.abort)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(min(_HIGH_WATER, self.config.max_buffer // 2))
        self.address = "{}:{}".format(*(transport.get_extra_info("peername") or ("", 0)))
        self.site.sockets.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self.site.forget(self)

    def hand_over(self, successor: Socket, data: bytes) -> None:
        """Go on as another protocol, which is given all that has come for it."""
        self.set_reading(True)
        successor.transport, successor.address, successor.congested = self.transport, self.address, self.congested
        self.transport.set_protocol(successor)
        self.site.sockets.add(successor)
        self.connection_lost(None)
        successor.data_received(data)

    def after(self, delay: float, callback: Callable[[], None]) -> None:
        self._timer.cancel()
        self._timer = self.loop.call_later(delay, callback)

    def abort(self) -> None:
        if hasattr(self, "transport"):
            self.transport.abort()

    def go_away(self) -> None:
        """The broker is stopping."""
        self.abort()

    def hang_up(self) -> None:
        """After the last words. Closing with unread input would reset the connection, and lose them."""
        self.after(CLOSE_TIMEOUT, self.abort)
        self.set_reading(True)
        if not self.transport.is_closing():
            self.transport.write_eof() if self.transport.can_write_eof() else self.transport.close()

    # Reading.

    def set_reading(self, reading: bool) -> None:
        if reading != self.reading and not self.transport.is_closing():
            self.reading, self.heard_at = reading, self.loop.time()
            if reading:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()

    def stop_reading(self) -> None:
        self._stopped = True
        self.set_reading(False)

    def adjust_reading(self) -> None:
        """Call `limit_input` with what it holds now."""

    def limit_input(self, pending: int, unfinished: int, *, stalled: bool = False) -> None:
        """The bytes that wait to be carried out, and those of a message that is not yet whole."""
        holding = pending + unfinished
        if self.reading and not (holding or self._holding or self.congested):
            return
        self._holding = holding
        budget = self.site.budget
        allowed = (budget.park if stalled else budget.hold)(self.adjust_reading, holding, self.loop.time())
        if not self.ended:
            self.set_reading(allowed and pending < self.config.max_buffer and not (self._stopped or self.backed_up))

    def holds_up_others(self) -> str | None:
        """A reason to drop a peer that has sent a part of a message, though it is alive."""
        patience = SILENT_PERIODS * self.config.keepalive
        slow = self.site.budget.blocks_others(self.adjust_reading, self.loop.time() - patience)
        return f"it took over {patience:g} s for a large frame while others waited" if slow else None

    # Writing.

    @property
    def writable(self) -> bool:
        """There is room for deliveries."""
        return not (self.congested or self.ended or self.transport.is_closing())

    @property
    def backed_up(self) -> bool:
        """There is no room even for replies."""
        return self.congested and self.transport.get_write_buffer_size() >= self.config.max_buffer

    def pause_writing(self) -> None:
        self.congested = True

    def resume_writing(self) -> None:
        self.congested = False
