"""What the fuzzer and the property tests feed: the real server, through a transport with no socket."""

import asyncio
import json

from pika import frame as pika_frame
from pika.spec import Basic, Channel, Confirm, Connection, Exchange, Queue, Tx
from websockets.client import ClientProtocol
from websockets.frames import Opcode
from websockets.protocol import State
from websockets.uri import parse_uri

from hanmq.cluster.relay import Holder
from hanmq.config import parse_config
from hanmq.core.ranges import END
from hanmq.protocol import hanmq_pb2 as pb
from hanmq.server.http.connection import HttpConnection
from hanmq.server.server import Server
from tests.support.amqp import GREETING, publish_frames
from tests.support.wire import HANDSHAKE, client_frame

CONFIG = {"storage": "memory", "max_frame": 60_000, "max_content": 1000, "max_nesting": 8, "max_batch": 50}
PROBE = client_frame(b'{"type":7,"extend":"exchanges","ref":"probe"}')


def _frames(channel, *methods):
    return [pika_frame.Method(channel, method).marshal() for method in methods]


_LOGIN = Connection.StartOk({}, "PLAIN", "\0guest\0guest"), Connection.TuneOk(2, 4096, 0), Connection.Open("/")
AMQP_OPENING = b"".join([GREETING, *_frames(0, *_LOGIN), *_frames(1, Channel.Open())])
_DYING = {"x-dead-letter-exchange": "x", "x-max-length": 1, "x-message-ttl": 1, "x-delivery-limit": 0}
AMQP_STEPS = [
    *_frames(1, Exchange.Declare(0, "x", "headers", arguments={"alternate-exchange": ""}), Confirm.Select()),
    *_frames(1, Queue.Declare(0, "q", arguments=_DYING), Queue.Declare(0, "", exclusive=True, auto_delete=True)),
    *_frames(
        1, Queue.Bind(0, "", "x", "k", arguments={"h": [1, {"a": None}]}), Exchange.Bind(0, "x", "amq.topic", "#")
    ),
    *_frames(1, Basic.Qos(0, 1), Basic.Consume(0, "q", "c"), Basic.Consume(0, "amq.rabbitmq.reply-to", no_ack=True)),
    publish_frames(1, "[1]", "q", content_type="application/json", expiration="5", reply_to="amq.rabbitmq.reply-to"),
    publish_frames(1, "b", "k", "x", mandatory=True, headers={"CC": ["q"], "BCC": ["r"], "x-death": 1, "h": b"\xff"}),
    publish_frames(1, "", "q", user_id="guest"),
    *_frames(1, Basic.Get(0, "q"), Basic.Ack(1), Basic.Nack(0, True, False), Basic.Reject(2), Basic.Recover(True)),
    *_frames(1, Basic.Cancel("c"), Queue.Purge(0, "q"), Queue.Unbind(0, "q", "x"), Queue.Delete(0, "q")),
    *_frames(1, Tx.Select(), Tx.Commit(), Tx.Rollback(), Channel.Flow(False), Exchange.Delete(0, "x")),
    *_frames(1, Channel.Close(200, "", 0, 0), Channel.CloseOk(), Channel.Open()),
    *_frames(0, Connection.UpdateSecret("s", "r"), Connection.Close(200, "", 0, 0)),
]
_POST = b"POST /publish/%b HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n%b\r\n\r\n%b"
HTTP_STEPS = [
    _POST % (b"a%20b?ttl=1&at=2027-01-01T00:00+01:00&headers={}", b"Idempotency-Key: i\r\nContent-Length: 1", b"1"),
    _POST % (b"a?request=true", b"Transfer-Encoding: chunked\r\nExpect: 100-continue", b"2\r\n[]\r\n0\r\n\r\n"),
    _POST % (b"?exchange=x", b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 2", b"{}"),
    b"OPTIONS http://localhost/publish/a HTTP/1.1\r\nOrigin: http://localhost\r\n\r\n",
    b"HEAD /healthz HTTP/1.0\r\n\r\n",
]


class Transport(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.written, self.closed = bytearray(), False

    def write(self, data):
        self.written += data

    def close(self):
        self.closed = True

    abort = write_eof = close

    def writelines(self, chunks):
        self.written += b"".join(chunks)

    def set_protocol(self, protocol):
        self.protocol = protocol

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
        broker, transport = self._server.node.broker, Transport()
        transport.set_protocol(self._server.connection())
        transport.protocol.connection_made(transport)
        if handshake:
            transport.protocol.data_received(HANDSHAKE[:-2] + b"Sec-WebSocket-Protocol: hanmq.protobuf.v1\r\n\r\n")
            transport.written.clear()
        for chunk in filter(None, chunks):
            if not transport.closed:
                transport.protocol.data_received(chunk)
        async with asyncio.timeout(20):
            while _is_busy(transport.protocol, broker):
                assert not broker.failure.done(), broker.failure.result()
                await asyncio.sleep(0)
        for _ in range(4):
            await asyncio.sleep(0)
        transport.protocol.connection_lost(None)
        catalogue = broker.parts.catalogue
        for _ in range(2):
            await asyncio.sleep(0)
        if broker.failure.done():
            raise broker.failure.result()
        for queue in list(catalogue.queues.values()):
            queue.backlog.discard(0, END) if queue.name == "dead-letter" else catalogue.delete(queue)
        for name in filter(catalogue.exchanges.is_declared, catalogue.exchanges):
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
        except ValueError, RecursionError:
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

    def amqp(self, data):
        """Whatever follows a handshake, the answer is whole frames, and a connection that ends is told why."""
        written = self.converse([AMQP_OPENING, *_in_chunks(data)], handshake=False)
        while written:
            size = int.from_bytes(written[3:7]) + 8
            assert written[0] in (1, 2, 3, 8) and written[size - 1] == 0xCE
            written = written[size:]

    def http(self, data):
        written = self.converse(_in_chunks(data), handshake=False)
        assert written[:4] in (b"", b"HTTP", b"AMQP", b"\1\0\0\0")

    def websocket(self, data):
        self.converse(_in_chunks(data), handshake=not data[1:].startswith(b"GET"))


def _in_chunks(data):
    """The first byte says how large."""
    step = 1 + (data[0] if data else 0)
    return [data[at : at + step] for at in range(1, len(data), step)]


def _is_busy(socket, broker):
    if isinstance(socket, HttpConnection):
        waits_for_reply = broker.parts.services.replies._waiting
        return not (socket.ended or waits_for_reply) and (socket._answering or socket._input)
    session = getattr(socket, "_session", None)
    unconfirmed = any(channel.unconfirmed for one in broker.connections for channel in one.channels)
    return session and (session.pending_bytes or unconfirmed)


def _integer(digits):
    return int(digits) if len(digits) < 4000 else digits
