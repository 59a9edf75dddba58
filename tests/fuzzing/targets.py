"""What the fuzzer and the property tests feed: the real server, through a transport with no socket."""

import asyncio
import json

from websockets.client import ClientProtocol
from websockets.frames import Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from hanmq.cluster.relay import Holder
from hanmq.config import parse_config
from hanmq.core.ranges import END
from hanmq.protocol import hanmq_pb2 as pb
from hanmq.server.server import Server
from tests.support.wire import HANDSHAKE, client_frame

CONFIG = {"storage": "memory", "max_frame": 60_000, "max_content": 1000, "max_nesting": 8, "max_batch": 50}
PROBE = client_frame(b'{"type":7,"extend":"exchanges","ref":"probe"}')


class Transport(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.written, self.closed = bytearray(), False

    def write(self, data):
        self.written += data

    def close(self):
        self.closed = True

    abort = write_eof = close

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return True

    def get_write_buffer_size(self):
        return 0

    def set_write_buffer_limits(self, high=None, low=None): ...
    def pause_reading(self): ...
    def resume_reading(self): ...


class Harness:
    def __init__(self):
        self._runner = asyncio.Runner()
        self._server = self._runner.run(self._start())

    def close(self):
        self._runner.run(self._server.node.stop(5))
        self._runner.close()

    async def _start(self):
        server = Server(parse_config(CONFIG))
        await server.node.start(Holder("", 0, tls=False, needs_token=False))
        return server

    def converse(self, chunks, *, handshake=True):
        """Feed bytes, and return the frames that come back once the broker has nothing left to do."""
        transport = self._runner.run(self._converse(chunks, handshake))
        if not handshake:
            return bytes(transport.written)
        reader = ClientProtocol(parse_uri("ws://localhost/"), state=State.OPEN, max_size=None)
        reader.receive_data(bytes(transport.written))
        assert reader.parser_exc is None
        return reader.events_received()

    async def _converse(self, chunks, handshake):
        broker, connection, transport = self._server.node.broker, self._server.connection(), Transport()
        connection.connection_made(transport)
        if handshake:
            connection.data_received(HANDSHAKE[:-2] + b"Sec-WebSocket-Protocol: hanmq.protobuf.v1\r\n\r\n")
            transport.written.clear()
        for chunk in filter(None, chunks):
            if not transport.closed:
                connection.data_received(chunk)
        async with asyncio.timeout(20):
            if connection._answering:
                await connection._answering
            while (session := connection._session) and (session.pending_bytes or session._channel.unconfirmed):
                assert not broker.failure.done(), broker.failure.result()
                await asyncio.sleep(0)
        for _ in range(4):
            await asyncio.sleep(0)
        connection.connection_lost(None)
        catalogue = broker.parts.catalogue
        for _ in range(2):
            await asyncio.sleep(0)
        if broker.failure.done():
            raise broker.failure.result()
        for queue in list(catalogue.queues.values()):
            queue.backlog.discard(0, END) if queue.name == "dead-letter" else catalogue.delete(queue)
        for name in list(catalogue.router.exchanges)[1:]:
            catalogue.router.delete_exchange(name)
        return transport

    def answers(self, frame):
        """The ref of each reply to a frame, after checking that the connection still serves."""
        refs = []
        for reply in self.converse([client_frame(b'{"type":0,"extend":"#"}'), frame, PROBE]):
            assert reply.opcode is not Opcode.CLOSE
            if reply.opcode is Opcode.BINARY:
                parsed = pb.Frame.FromString(bytes(reply.data))
                refs += [parsed.confirm.ref] if parsed.HasField("confirm") else []
            elif isinstance(parsed := json.loads(reply.data, parse_int=_integer), dict) and parsed.get("type") in (
                4,
                5,
            ):
                refs.append(parsed.get("ref"))
        refs.remove("probe")
        return refs

    def json(self, data):
        try:
            text = data.decode()
        except UnicodeDecodeError:
            return
        answered = self.answers(client_frame(data))
        try:
            parsed = json.loads(text)
        except (ValueError, RecursionError):
            assert answered, "a frame that is not JSON got no error"
            return
        refs = [
            item.get("ref") for item in (parsed if isinstance(parsed, list) else [parsed]) if isinstance(item, dict)
        ]
        refs = [ref for ref in refs if type(ref) in (int, str)]
        # A frame that cannot be taken apart is answered as a whole.
        if answered != [None]:
            assert sorted(map(repr, refs)) == sorted(repr(ref) for ref in answered if ref is not None)

    def binary(self, data):
        answered = self.answers(client_frame(data, 2))
        try:
            frame = pb.Frame.FromString(data)
        except Exception:
            assert answered == [None]
            return
        kind = frame.WhichOneof("kind")
        if kind in ("publish", "ack") and getattr(frame, kind).HasField("ref"):
            assert answered == [getattr(frame, kind).ref]

    def websocket(self, data):
        step = 1 + (data[0] if data else 0)
        self.converse(
            [data[at : at + step] for at in range(1, len(data), step)], handshake=not data[1:].startswith(b"GET")
        )


def _integer(digits):
    return int(digits) if len(digits) < 4000 else digits
