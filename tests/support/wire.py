"""A plain protocol client that shares no code with HanMQ's own, in either encoding."""

import base64
import json
import socket
import ssl
from collections import deque
from contextlib import suppress
from urllib.parse import urlsplit

from websockets.sync.client import connect

from hanmq.protocol import hanmq_pb2 as pb
from tests.support.waiting import eventually

HANDSHAKE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


class Error(Exception):
    def __init__(self, reply):
        super().__init__(f"{reply['extend']}: {reply['content']}")


class Wire:
    def __init__(self, url, codec="json", token=None, headers=None, **options):
        self.binary = codec == "protobuf"
        headers = (headers or {}) | ({"Authorization": f"Bearer {token}"} if token else {})
        offered = ["hanmq.protobuf.v1"] if self.binary else None
        options = {"proxy": None, "max_size": None, "max_queue": None, "ping_interval": None, **options}
        if "ssl" in options:  # this client reads and writes from two threads, which TLS 1.3's tickets can hang
            options["ssl"].maximum_version = ssl.TLSVersion.TLSv1_2
        self.socket = connect(url, subprotocols=offered, additional_headers=headers, **options).__enter__()
        self.deliveries, self.errors, self._answers, self._ref = deque(), deque(), {}, 0

    def send(self, envelope):
        self.socket.send(envelope if isinstance(envelope, str | bytes) else json.dumps(envelope))

    def raw(self):
        return self.socket.recv(20)

    def begin(self, envelope):
        self._ref += 1
        self.send({**envelope, "ref": self._ref})
        return self._ref

    def answer(self, ref):
        while ref not in self._answers:
            self._read()
        reply = self._answers.pop(ref)
        if reply["type"] == 4:
            raise Error(reply)
        return reply["content"]

    def answered(self, ref):
        with suppress(TimeoutError):
            while True:
                self._read(0)
        return ref in self._answers

    def request(self, envelope):
        return self.answer(self.begin(envelope))

    def command(self, name, **arguments):
        return self.request({"type": 7, "extend": name, "content": arguments})

    def declare(self, queue, **settings):
        return self.command("declare", queue=queue, **settings)

    def subscribe(self, queues, **fields):
        return self.request({"type": 0, "extend": queues, **fields})

    def begin_publish(self, content, key, **fields):
        if not self.binary:
            if isinstance(content, bytes):
                content, fields = base64.b64encode(content).decode(), {"encoding": "base64", **fields}
            return self.begin({"type": 1, "extend": key, "content": content, **fields})
        kind = 0 if isinstance(content, bytes) else 1 if isinstance(content, str) else 2
        body = content if kind == 0 else (content if kind == 1 else json.dumps(content)).encode()
        extra = {
            column: [json.dumps(fields.pop(field)).encode()]
            for field, column in (("date", "dates"), ("headers", "headers"))
            if field in fields
        }
        self._ref += 1
        batch = pb.Batch(keys=[key], contents=[body], kinds=bytes([kind]), **extra)
        self.send(pb.Frame(publish=pb.Publish(batch=batch, ref=self._ref, **fields)).SerializeToString())
        return self._ref

    def publish(self, content, key, **fields):
        return self.answer(self.begin_publish(content, key, **fields))["routed"]

    def fill(self, key, contents, **fields):
        """Publish many in one frame, and wait until they are stored."""
        *most, last = [{"type": 1, "extend": key, "content": content, **fields} for content in contents]
        self.send([*most, {**last, "ref": "filled"}])
        self.answer("filled")

    def ack(self, *messages):
        queue, ids = messages[0]["queue"], [message["id"] for message in messages]
        if not self.binary:
            return self.request({"type": 2, "extend": queue, "content": ids})
        self._ref += 1
        spans = [edge for id_ in ids for edge in (id_, id_ + 1)]
        self.send(pb.Frame(ack=pb.Ack(queue=queue, spans=spans, ref=self._ref)).SerializeToString())
        return self.answer(self._ref)

    def nack(self, message, **fields):
        return self.request({"type": 3, "extend": message["queue"], "content": message["id"], **fields})

    def receive(self):
        while not self.deliveries:
            self._read()
        return self.deliveries.popleft()

    def take(self, count):
        return [self.receive() for _ in range(count)]

    def contents(self, count):
        return [message["content"] for message in self.take(count)]

    def error(self):
        while not self.errors:
            self._read()
        return self.errors.popleft()

    def settle(self):
        """Round trips, after which all that the broker had ready for this connection has come."""
        for _ in range(4):
            self.request({"type": 6, "extend": []})
        return [message["content"] for message in self.deliveries]

    def queue(self, name):
        return next((queue for queue in self.command("queues", search=name) if queue["name"] == name), None)

    def depth(self, name):
        queue = self.queue(name)
        return queue["ready"] + queue["unacked"] + queue["delayed"]

    def dead_letters(self, count):
        eventually(lambda: self.depth("dead-letter") >= count)
        return self.command("peek", queue="dead-letter", limit=10_000)

    def close(self):
        self.socket.close()

    def drop(self):
        """Vanish, with no closing handshake."""
        with suppress(OSError):
            self.socket.socket.shutdown(socket.SHUT_RDWR)

    def _read(self, timeout=20):
        frame = self.socket.recv(timeout)
        parsed = _from_protobuf(pb.Frame.FromString(frame)) if isinstance(frame, bytes) else json.loads(frame)
        for envelope in parsed if isinstance(parsed, list) else [parsed]:
            if envelope["type"] == 1:
                if envelope.pop("encoding", None):
                    envelope["content"] = base64.b64decode(envelope["content"])
                self.deliveries.append(envelope)
            elif "ref" in envelope:
                assert envelope["ref"] not in self._answers, "answered twice"
                self._answers[envelope["ref"]] = envelope
            else:
                self.errors.append(envelope)


def _from_protobuf(frame):
    if frame.HasField("confirm"):
        confirm = frame.confirm
        for refusal in confirm.refusals:
            return {"type": 4, "ref": confirm.ref, "extend": refusal.code, "content": refusal.reason}
        return {"type": 5, "ref": confirm.ref, "content": {"routed": confirm.routed[0]}}
    delivery, batch = frame.delivery, frame.delivery.batch
    return [
        {
            "type": 1,
            "content": [bytes, bytes.decode, json.loads][batch.kinds[i]](batch.contents[i]),
            "extend": batch.keys[i],
            "date": json.loads((batch.dates and batch.dates[i]) or batch.stamp),
            "queue": delivery.queue,
            "id": delivery.first + i,
            "attempt": delivery.attempts[i] if delivery.attempts else 1,
            **({"headers": json.loads(batch.headers[i])} if batch.headers and batch.headers[i] else {}),
        }
        for i in range(len(batch.keys))
    ]


def client_frame(payload, opcode=1, *, fin=True, length=None):
    """A frame masked with zeros. `length` may claim more than the payload."""
    length = len(payload) if length is None else length
    size = bytes([128 | length]) if length < 126 else b"\xff" + length.to_bytes(8)
    return bytes([fin << 7 | opcode]) + size + bytes(4) + payload


def bare_socket(broker, *, handshake=True):
    """A socket that reads nothing unless told to, and takes little from the network."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.settimeout(20)
    sock.connect(("127.0.0.1", urlsplit(broker.url).port))
    if handshake:
        sock.sendall(HANDSHAKE)
        read_until(sock, b"\r\n\r\n")
    return sock


def read_until(sock, end=None):
    """Everything up to some bytes, or else up to the end of the connection."""
    seen = bytearray()
    with suppress(ConnectionResetError):
        while not (end and end in seen[-70_000:]) and (data := sock.recv(65536)):
            seen += data
    assert not end or end in seen
    return bytes(seen)
