"""One client's frames, carried out in order across its channels.

Publishes and acks are gathered, and never wait. Any other method first waits until earlier publishes have been
answered, so that it sees them, and holds up what is behind it.
"""

from collections import deque
from collections.abc import Coroutine

from hanmq.broker import api
from hanmq.broker.broker import Broker
from hanmq.core.access import Grant
from hanmq.protocol.amqp import methods as m
from hanmq.protocol.amqp.errors import Fault, Reply, fault_of
from hanmq.protocol.amqp.frames import BODY, HEADER, HEARTBEAT, METHOD, Frame
from hanmq.protocol.errors import Refused
from hanmq.server.amqp.channel import Channel
from hanmq.server.amqp.flights import Ledger
from hanmq.server.amqp.link import Link

_STEP_BYTES, _FRAME_COST = 2**19, 64
_LINGER, _LINGER_BYTES = 0.007, 2**16
_PUBLISH, _ACK = m.PUBLISH.code, m.ACK.code
_NEVER_WAIT = (m.NACK, m.REJECT)


class Session:
    protocol = "amqp"

    def __init__(self, broker: Broker, link: Link, grant: Grant | None) -> None:
        self._link, self.name, self.address, self.abort = link, link.name, link.address, link.abort
        self._connection = broker.connect(self, grant)
        self.runtime = self._connection.runtime
        self._ledger = Ledger(link, self._resume)
        self._channels: dict[int, Channel] = {}
        self._gathering: dict[Channel, None] = {}
        self._frames: deque[Frame] = deque()
        self._received = self._lingered = 0
        self._lingering = api.Alarm(self.runtime, self.hurry)
        self._last_fault: Fault | None = None
        """What follows the frames."""
        self._busy = False
        self._notices: list[bytes] = []
        self._clean: bool | None = None

    @property
    def pending_bytes(self) -> int:
        return self._received + self._ledger.flying

    @property
    def unfinished(self) -> int:
        return self._ledger.unfinished

    @property
    def stalled(self) -> bool:
        return bool(self._ledger.stalled)

    # From the socket.

    def receive(self, frames: list[Frame], size: int, fault: Fault | None) -> None:
        self._frames += frames
        self._received, self._last_fault = self._received + size + _FRAME_COST * len(frames), fault
        self.runtime.guarded(self._run)

    def drained(self) -> None:
        for channel in self._connection.channels:
            channel.resume_deliveries()
        self._resume()

    def end(self, *, clean: bool) -> None:
        """The socket has gone. What it sent before is still carried out."""
        self._clean = clean
        self._resume()

    # From the broker.

    def dismiss(self, error: Refused, queue: str | None = None) -> None:
        self._give_up(fault_of(error), b"")

    def notify(self, data: bytes) -> None:
        (self._notices.append if self._busy else self._link.write)(data)

    # Carrying frames out.

    def _resume(self) -> None:
        self.runtime.soon(api.TAKE_IN, self._run)

    def _run(self) -> None:
        frames, channels, room = self._frames, self._channels, _STEP_BYTES
        while frames and not (self._busy or self.runtime.halted):
            if room < 0:
                self._resume()
                break
            kind, number, payload = frame = frames.popleft()
            channel, room = channels.get(number), room - len(payload) - _FRAME_COST
            try:
                if channel and not channel.fault and kind == channel.publisher.expected:
                    if kind == BODY:
                        channel.publisher.body(payload)
                    elif kind == HEADER:
                        channel.publisher.header(payload)
                    elif (code := payload[:4]) == _PUBLISH:
                        channel.publisher.begin(payload)
                    elif code == _ACK:
                        channel.consumers.ack(payload)
                    elif not self._start(frame):
                        break
                    self._gathering[channel] = None
                elif not self._start(frame):
                    break
            except (Fault, Refused) as error:
                self._fail(channel, error, payload if kind == METHOD else _PUBLISH)
        if self._may_linger():
            self._lingering.set(self.runtime.tick() + _LINGER)
        else:
            self._hand_in()
        self._after_running()

    def _may_linger(self) -> bool:
        """Publishes that nobody awaits, and that come faster than commits, wait a moment to share one."""
        if not (self._gathering and (self._ledger.flying or self._lingered)) or self._clean is not None:
            return False
        self._lingered += self._received
        return self._lingered < _LINGER_BYTES and all(channel.can_wait for channel in self._gathering)

    def hurry(self) -> None:
        if self._gathering:
            self._hand_in()
            self._after_running()

    def _after_running(self) -> None:
        idle = not (self._frames or self._busy)
        if idle:
            self._received = 0
            if self._last_fault:
                self._give_up(self._last_fault, b"")
        if self._clean is not None:
            # At once, for others to get what it held; and at the end, for what its last frames have made.
            if (over := idle and not self._ledger.flying) or not self._connection.gone:
                self._connection.leave(clean=self._clean)
            if over:
                self._lingering.cancel()
                for channel in self._channels.values():
                    channel.release()
                self._connection.close()
        self._link.adjust_reading()

    def _hand_in(self) -> None:
        self._lingered = 0
        while self._gathering:
            del self._gathering[channel := next(iter(self._gathering))]
            for code, hand_in in ((_PUBLISH, channel.publisher.hand_in), (_ACK, channel.consumers.hand_in)):
                try:
                    hand_in()
                except (Fault, Refused) as error:
                    self._fail(channel, error, code)

    def _start(self, frame: Frame) -> bool:
        """False if it must wait, and has been put back."""
        kind, number, payload = frame
        if kind == HEARTBEAT and not number:
            return True
        self._hand_in()
        channel = self._channels.get(number)
        if channel and channel.fault and not (kind == METHOD and payload[:4] in _CLOSES):
            return True
        if kind != METHOD or (channel and not channel.fault and channel.publisher.expected != METHOD):
            raise _out_of_order(kind, number, channel)
        if (method := m.method_in(payload)) not in _NEVER_WAIT and (
            self._ledger.flying or (self._link.backed_up and not self._link.ended)
        ):
            self._frames.appendleft(frame)
            return False
        arguments = method.read(payload, self._link.config.max_nesting)
        if not number:
            self._on_connection(method, arguments)
        elif method in (m.CHANNEL_OPEN, m.CHANNEL_CLOSE, m.CHANNEL_CLOSE_OK) or channel is None:
            self._open_or_close(method, number, channel)
        elif waiting := channel.carry_out(method, arguments):
            self._busy = True
            # A task that is cancelled before it starts would leave the coroutine open.
            self.runtime.spawn(self._finish(channel, method, waiting)).add_done_callback(lambda _: waiting.close())
        return True

    async def _finish(self, channel: Channel, method: m.Method, waiting: Coroutine[None, None, None]) -> None:
        try:
            await waiting
        except (Fault, Refused) as error:
            self._fail(channel, error, method.code)
        self._busy, notices, self._notices = False, self._notices, []
        for notice in notices:
            self._link.write(notice)
        self._run()

    def _on_connection(self, method: m.Method, arguments: list[bytes]) -> None:
        if method is m.CONNECTION_CLOSE:
            self._frames.clear()
            self._connection.leave(clean=True)
            self._link.close(None)
        elif method is m.CONNECTION_UPDATE_SECRET:
            self._connection.authenticate({"token": arguments[0].decode(errors="replace")}, self._link.authenticate)
            self._link.write(m.CONNECTION_UPDATE_SECRET_OK.frame(0))
        else:
            reply = Reply.COMMAND_INVALID if method.name.startswith("connection") else Reply.CHANNEL_ERROR
            raise Fault(reply, f"{method.name} is not expected on channel 0 of an open connection.")

    def _open_or_close(self, method: m.Method, number: int, channel: Channel | None) -> None:
        if method is m.CHANNEL_OPEN:
            if channel:
                raise Fault(Reply.CHANNEL_ERROR, "second 'channel.open' seen")
            if number > (most := self._link.channel_max):
                raise Fault(Reply.NOT_ALLOWED, f"The channel {number} is past the limit of {most} (channel_max).")
            self._channels[number] = Channel(self._link, self._connection, self._ledger, number)
            self._link.write(m.CHANNEL_OPEN_OK.frame(number, b""))
        elif channel and (method is m.CHANNEL_CLOSE or channel.fault):
            self._channels.pop(number).release()
            if method is m.CHANNEL_CLOSE:
                self._link.write(m.CHANNEL_CLOSE_OK.frame(number))
        elif method is not m.CHANNEL_CLOSE_OK:  # which comes late if both sides closed at once
            raise Fault(Reply.CHANNEL_ERROR, f"expected 'channel.open' on channel {number}, not {method.name}")

    def _fail(self, channel: Channel | None, error: Fault | Refused, cause: bytes) -> None:
        fault = fault_of(error)
        if channel is None or fault.closes_connection:
            self._hand_in()
            self._give_up(fault, cause)
        else:
            channel.fail(fault, cause)

    def _give_up(self, fault: Fault, cause: bytes) -> None:
        self._frames.clear()
        self._last_fault = None
        self._link.close(fault, cause)


_CLOSES = (m.CHANNEL_CLOSE.code, m.CHANNEL_CLOSE_OK.code)
_KINDS = {METHOD: "a method", HEADER: "a content header", BODY: "a content body", HEARTBEAT: "a heartbeat"}


def _out_of_order(kind: int, number: int, channel: Channel | None) -> Fault:
    if kind not in _KINDS or kind == HEARTBEAT:
        return Fault(Reply.FRAME_ERROR, f"Channel {number} cannot carry a frame of the type {kind}.")
    if channel is None:
        reply = Reply.CHANNEL_ERROR if number else Reply.UNEXPECTED_FRAME
        return Fault(reply, f"{_KINDS[kind].capitalize()} came on channel {number}, which is not open for it.")
    return Fault(Reply.UNEXPECTED_FRAME, f"expected {_KINDS[channel.publisher.expected]}, got {_KINDS[kind]}")
