"""One client's requests, carried out in order on one channel.

Most finish at once. One that must wait, for room or for the store, holds up those behind it; only
acks and nacks overtake a waiting publish, since they are what makes the room.
"""

from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from math import inf
from typing import Protocol

from websockets.frames import Opcode

from hanmq.broker import api
from hanmq.broker.broker import Broker
from hanmq.config import Config
from hanmq.core.access import Grant
from hanmq.log import log
from hanmq.protocol import messages as m
from hanmq.protocol.errors import Refused
from hanmq.server.native.framing import SharedFrames, Style, frame_delivery, frame_reply
from hanmq.server.native.requests import SETTLEMENTS, effort_of, in_parts, requests_in
from hanmq.server.native.subscriptions import Subscriptions

_STEP_EFFORT = 10_000
_FRAME_OVERHEAD = 64
_SMALL_INPUT = 64 * 1024


class Link(Protocol):
    """What a session needs of its socket."""

    name: str
    address: str
    congested: bool
    """Its peer reads more slowly than it is written to."""

    @property
    def writable(self) -> bool:
        """There is room for deliveries."""

    @property
    def backed_up(self) -> bool:
        """There is no room even for replies."""

    def write(self, frames: list[bytes]) -> None: ...
    def flush(self) -> None: ...
    def adjust_reading(self) -> None: ...
    def authenticate(self, token: str) -> Grant: ...
    def expel(self) -> None: ...
    def abort(self) -> None: ...


class Session:
    __slots__ = (
        "_arrays", "_binary", "_busy", "_channel", "_clean", "_config", "_connection", "_held", "_input",
        "_link", "_runs", "_runtime", "_shared_frames", "_subscriptions", "_warned_at", "abort", "address", "flush",
        "name", "pending_bytes",
    )  # fmt: skip

    protocol = "websocket"

    def __init__(
        self, broker: Broker, link: Link, grant: Grant | None, config: Config, shared_frames: SharedFrames,
        binary: Style | None, producer: str,
    ) -> None:  # fmt: skip
        self._link, self._config, self._shared_frames, self._binary = link, config, shared_frames, binary
        self.name, self.address = link.name, link.address
        self.flush: Callable[[], None] = link.flush
        self.abort: Callable[[], None] = link.abort
        self._connection = broker.connect(self, grant)
        self._channel, self._runtime = self._connection.channel(self, producer), self._connection.runtime
        self._subscriptions = Subscriptions(self._channel)
        self._arrays = self._runs = self._busy = False
        self._input: list[Iterator[m.Request]] = []
        self._held: deque[m.Request] | None = None
        self.pending_bytes = 0
        """What has been received since the session last had nothing to do."""
        self._clean: bool | None = None
        self._warned_at = -inf

    # From the socket.

    def receive(self, messages: list[tuple[Opcode, bytes]]) -> None:
        self._input.append(requests_in(messages, self._config, self._binary is not None))
        for _, data in messages:
            self.pending_bytes += len(data) + _FRAME_OVERHEAD
        self._runtime.guarded(self._run)

    def drained(self) -> None:
        """The socket has room again."""
        self._channel.resume_deliveries()
        self._runtime.soon(api.TAKE_IN, self._run)

    def end(self, *, clean: bool) -> None:
        """The socket has gone. What it sent before is still carried out."""
        self._clean = clean
        self._runtime.soon(api.TAKE_IN, self._run)

    def reply(self, reply: m.Reply) -> None:
        if frames := frame_reply(reply, self._arrays, self._runs):
            self._link.write(frames)
            # After the turn's deliveries: a subscriber's wait matters more than a publisher's.
            self._runtime.soon(api.ANSWER, self.flush)

    # From the broker.

    @property
    def writable(self) -> bool:
        return self._link.writable

    def deliver(self, consumer: api.Consumer, delivery: m.Delivery, *, shared: bool) -> int:
        usual: Style = self._binary or ("array" if self._arrays else "single")
        style = "bare" if consumer in self._subscriptions.bare else usual
        frames = self._shared_frames.frame(delivery, style) if shared else frame_delivery(delivery, style)
        self._link.write(frames)
        return sum(map(len, frames))

    answer = reply

    def confirm(self, publish: m.Publish, confirm: m.Confirm) -> None:
        self.reply(confirm)
        if confirm.refs and 0 in confirm.routed and self._runtime.tick() - self._warned_at >= 1:
            for index, (ref, routed) in enumerate(zip(confirm.refs, confirm.routed)):
                if ref is None and not routed and index not in confirm.refusals:
                    self._warned_at = self._runtime.tick()
                    fate = "dropped" if self._config.unroutable == "drop" else "put in `dead-letter`"
                    reason = f"No queue is bound to the key {publish.batch.keys[index]!r}, so the message was {fate}."
                    self.reply(m.Failure(Refused("unroutable", f"{reason} Subscribe or declare first.")))
                    break

    def unblocked(self) -> None:
        self._runtime.soon(api.TAKE_IN, self._run)

    def passed(self, consumer: api.Consumer, gap: Refused | None) -> None:
        name, position = consumer.label or consumer.queue.name, consumer.position
        self.reply(m.Failure(gap, None, None, name, position) if gap else m.Ok({"position": position}, None, name))

    def cancelled(self, consumer: api.Consumer, error: Refused) -> None:
        self._subscriptions.remove(consumer)
        self.reply(m.Failure(error, None, consumer.queue.name, consumer.label))

    def dismiss(self, error: Refused, queue: str | None = None) -> None:
        log.warning("client_dismissed", client=self.name, address=self.address, reason=str(error))
        self.reply(m.Failure(error, queue=queue))
        self._link.expel()

    # Carrying requests out.

    def _run(self) -> None:
        channel, link, effort = self._channel, self._link, 0
        while (self._input or self._held) and not self._runtime.halted:
            if effort > _STEP_EFFORT:
                self._runtime.soon(api.TAKE_IN, self._run)
                link.adjust_reading()
                return
            if self._busy or channel.blocked or (link.congested and link.backed_up and self._clean is None):
                overtaking = self._clean is not None or (channel.blocked and not self._busy)
                if not (request := overtaking and self._next()):
                    break
                self._start_or_hold(request, free=False)
            elif not (request := self._held.popleft() if self._held else self._next()):
                break
            elif type(request) is m.Publish:
                self._start(request)
            else:
                self._start_or_hold(request, free=True)
            effort += effort_of(request)
        self._after_running()

    def _start_or_hold(self, request: m.Request, *, free: bool) -> None:
        if free and not isinstance(request, SETTLEMENTS):
            self._channel.catch_up()
        if isinstance(request, SETTLEMENTS) or (free and not self._channel.blocked):
            self._start(request)
        else:
            self._held = self._held or deque()
            (self._held.appendleft if free else self._held.append)(request)

    def _after_running(self) -> None:
        # To learn whether what was received must wait.
        if self._clean is not None:
            self._channel.catch_up()
        elif self.pending_bytes > _SMALL_INPUT:
            self._channel.hurry(self.pending_bytes)
        idle = not (self._input or self._held or self._busy or self._channel.blocked)
        if idle:
            self._held, self.pending_bytes = None, 0
        self._link.adjust_reading()
        if self._clean is not None and not self._input:
            if not self._connection.gone:
                self._connection.leave(clean=self._clean)
            if idle:
                self._connection.close()

    def _next(self) -> m.Request | None:
        try:
            while self._input:
                if (request := next(self._input[0], None)) is None:
                    del self._input[0]
                elif type(request) is not m.Publish and (parts := in_parts(request)):
                    self._input.insert(0, parts)
                else:
                    return request
        except Exception:
            # Decoding changes nothing of the broker's, so a fault in it need cost only this client.
            log.exception("decoding_failed", client=self.name, address=self.address)
            self._input.clear()
            self.abort()
        return None

    def _start(self, request: m.Request) -> None:
        try:
            waiting = self._carry_out(request)
        except Refused as error:
            self._refuse(request, error)
            return
        if waiting:
            self._busy = True
            # A task that is cancelled before it starts would leave the coroutine open.
            self._runtime.spawn(self._finish(request, waiting)).add_done_callback(lambda _: waiting.close())

    async def _finish(self, request: m.Request, waiting: Coroutine[None, None, None]) -> None:
        try:
            await waiting
        except Refused as error:
            self._refuse(request, error)
        self._busy = False
        self._run()

    def _refuse(self, request: m.Request, error: Refused) -> None:
        for ref in (isinstance(request, m.Publish) and request.refs) or [request.ref]:
            self.reply(m.Failure(error, ref))

    def _ok(self, ref: m.Ref, content: object = None) -> None:
        if ref is not None:
            self.reply(m.Ok(content, ref))

    def _carry_out(self, request: m.Request) -> Coroutine[None, None, None] | None:
        channel = self._channel
        match request:
            case m.Publish():
                channel.publish(request)
                return None
            case m.Ack():
                channel.set_prefetch(None)
                if consumer := self._subscriptions.unlabelled.get(request.queue):
                    channel.ack(consumer, request.spans)
            case m.Nack():
                channel.set_prefetch(None)
                if consumer := self._subscriptions.unlabelled.get(request.queue):
                    nack = api.Nack(request.error, request.delay, failed=request.failed)
                    nack.reason = "max_attempts" if request.requeue else "rejected"
                    channel.nack(consumer, request.spans, nack)
            case m.Answers():
                channel.pass_on(request)
            case m.Failure():
                self.reply(request)
                return None
            case m.Command(name="auth"):
                grant = self._connection.authenticate(request.arguments, self._link.authenticate)
                self.reply(m.Ok({"user": grant.user, "admin": grant.admin}, request.ref))
                return None
            case m.Command():
                return self._command(request)
            case m.Unsubscribe():
                self._connection.grant()
                self._subscriptions.unsubscribe(request.queues, request.subscription)
            case m.Subscribe(queues=[]):
                self._set_options(request)
            case m.Subscribe():
                return self._subscribe(request)
        self._ok(request.ref)
        return None

    async def _command(self, command: m.Command) -> None:
        self.reply(m.Ok(await self._connection.command(command.name, command.arguments), command.ref))

    async def _subscribe(self, request: m.Subscribe) -> None:
        acks, listeners = self._subscriptions.acks_for(request), list[api.Consumer]()
        positions: dict[str, int] = {}
        async with self._connection.open_queues(request, acks) as opened:
            self._set_options(request)
            async for names in api.in_steps(acks):
                for name in names if self._clean is None else ():
                    if not (consumer := self._subscriptions.attach(name, acks[name], request, opened)).acks:
                        positions[name] = consumer.position
                        listeners.append(consumer)
            result: dict[str, object] = {"bindings": opened.others} if opened.others else {}
            if positions:
                result |= {"positions": positions} if len(acks) > 1 else {"position": positions[request.queues[0]]}
            if len(acks) == 1 and listeners and listeners[0].queue.settings.retain:
                result["stream"] = True
            self._ok(request.ref, result or None)
            if opened.gap and listeners:
                self.passed(listeners[0], opened.gap)

    def _set_options(self, request: m.Subscribe) -> None:
        self._channel.set_prefetch(request.prefetch if self._clean is None else None)
        if request.answered:
            self._channel.note_answered(request.answered)
        self._arrays = self._arrays if request.batch is None else request.batch
        self._runs = self._runs if request.runs is None else request.runs
