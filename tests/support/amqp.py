"""A plain AMQP client on pika's codec, which shares no code with the broker's. It shows every frame."""

import socket
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

from pika import frame, spec
from pika.spec import Basic, Channel, Confirm, Connection, Exchange, Queue

GREETING = b"AMQP\0\0\x09\x01"
CAPABILITIES = {"consumer_cancel_notify": True, "connection.blocked": True, "authentication_failure_close": True}


class Closed(Exception):
    def __init__(self, close):
        self.code, self.whole = close.reply_code, isinstance(close, Connection.Close)
        super().__init__(f"{'connection' if self.whole else 'channel'} {self.code} {close.reply_text}")


def raw_frame(kind, channel, payload):
    return bytes([kind]) + channel.to_bytes(2) + len(payload).to_bytes(4) + payload + b"\xce"


def header_frame(channel, size, properties=b"\0\0"):
    return raw_frame(2, channel, b"\0\x3c\0\0" + size.to_bytes(8) + properties)


def publish_frames(channel, body, key, exchange="", *, mandatory=False, raw=None, **properties):
    body = body.encode() if isinstance(body, str) else body
    method = frame.Method(channel, Basic.Publish(0, exchange, key, mandatory)).marshal()
    header = header_frame(channel, len(body), raw or b"".join(spec.BasicProperties(**properties).encode()))
    return method + header + b"".join(raw_frame(3, channel, body[at : at + 4000]) for at in range(0, len(body), 4000))


class Amqp:
    def __init__(self, url, token="guest", *, vhost="/", heartbeat=0, frame_max=131072, channel_max=2047, wrap=None):
        self.socket = socket.create_connection(("127.0.0.1", urlsplit(url).port), 20)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = wrap(self.socket) if wrap else self.socket
        self._reader, self._channels = self.socket.makefile("rb"), 0
        self.events = defaultdict(list)
        """By channel, what has come unasked."""
        self.heartbeats = 0
        self.socket.sendall(GREETING)
        self.properties = self.wait(0, Connection.Start).server_properties
        start = Connection.StartOk({"product": "test", "capabilities": CAPABILITIES}, "PLAIN", f"\0guest\0{token}")
        self.call(0, start, Connection.Tune)
        self.send(0, Connection.TuneOk(channel_max, frame_max, heartbeat))
        self.call(0, Connection.Open(vhost))

    def channel(self, *, confirms=True):
        self._channels += 1
        return AmqpChannel(self, self._channels, confirms)

    def send(self, channel, method):
        self.socket.sendall(frame.Method(channel, method).marshal())

    def call(self, channel, method, *answers):
        self.send(channel, method)
        owner, name = method.NAME.split(".")
        return self.wait(channel, *answers or [getattr(getattr(spec, owner), f"{name}Ok")])

    def wait(self, channel, *kinds):
        """The first of these that has come or comes. A close raises."""
        while True:
            for number in (channel, 0):
                for event in self.events[number]:
                    if isinstance(event, Channel.Close | Connection.Close):
                        self.events[number].remove(event)
                        self.send(number, Channel.CloseOk() if number else Connection.CloseOk())
                        raise Closed(event)
                    if number == channel and isinstance(event, kinds):
                        self.events[number].remove(event)
                        return event
            self._read_method()

    def fault(self, data, channel=1):
        """The close that some bytes bring about."""
        self.socket.sendall(data)
        try:
            self.wait(channel)
        except Closed as closed:
            return str(closed)

    def close(self):
        try:
            self.call(0, Connection.Close(200, "", 0, 0))
        finally:
            self.drop()

    def drop(self):
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self.socket.close()

    def _read_frame(self):
        while True:
            if len(head := self._reader.read(7)) < 7:
                raise ConnectionError("the connection ended")
            data = head + self._reader.read(int.from_bytes(head[3:]) + 1)
            if len(data) < int.from_bytes(head[3:]) + 8:
                raise ConnectionError("the connection ended in a frame")
            if data[0] != 8:
                return data
            self.heartbeats += 1

    def _read_method(self):
        read = frame.decode_frame(self._read_frame())[1]
        if isinstance(method := read.method, Basic.Deliver | Basic.GetOk | Basic.Return):
            header, body = self._read_frame(), b""
            while len(body) < int.from_bytes(header[11:19]):
                body += self._read_frame()[7:-1]
            method.content = SimpleNamespace(body=body, raw=header[19:-1])
        self.events[read.channel_number].append(method)


def message_in(method):
    properties = spec.BasicProperties().decode(method.content.raw)
    return SimpleNamespace(**vars(properties) | vars(method) | vars(method.content))


class AmqpChannel:
    def __init__(self, client, number, confirms):
        self.client, self.number, self.confirms = client, number, confirms
        self.open()

    def open(self):
        self.client.events.pop(self.number, None)
        self.call(Channel.Open())
        if self.confirms:
            self.call(Confirm.Select())
        return self

    def send(self, method):
        self.client.send(self.number, method)

    def call(self, method, *answers):
        return self.client.call(self.number, method, *answers)

    def wait(self, *kinds):
        return self.client.wait(self.number, *kinds)

    def declare(self, queue="", arguments=None, **flags):
        return self.call(Queue.Declare(0, queue, arguments=arguments, **{"durable": True, **flags}))

    def exchange(self, name, kind="direct", arguments=None, **flags):
        return self.call(Exchange.Declare(0, name, kind, arguments=arguments, **{"durable": True, **flags}))

    def bind(self, queue, exchange, key="", arguments=None):
        return self.call(Queue.Bind(0, queue, exchange, key, arguments=arguments))

    def count(self, queue):
        return self.declare(queue, passive=True).message_count

    def begin_publish(self, *arguments, **options):
        self.client.socket.sendall(publish_frames(self.number, *arguments, **options))

    def publish(self, *arguments, **options):
        """With confirms, whether it was acked."""
        self.begin_publish(*arguments, **options)
        return self.confirms and isinstance(self.wait(Basic.Ack, Basic.Nack), Basic.Ack)

    def get(self, queue, no_ack=False):
        answer = self.call(Basic.Get(0, queue, no_ack), Basic.GetOk, Basic.GetEmpty)
        return message_in(answer) if isinstance(answer, Basic.GetOk) else None

    def drain(self, queue):
        return [message.body.decode() for message in iter(lambda: self.get(queue, no_ack=True), None)]

    def consume(self, queue, tag="", **flags):
        return self.call(Basic.Consume(0, queue, tag, **flags)).consumer_tag

    def qos(self, count, together=False):
        self.call(Basic.Qos(0, count, together))

    def receive(self):
        return message_in(self.wait(Basic.Deliver))

    def settle(self):
        """Round trips, and then all the deliveries that have come."""
        for _ in range(3):
            self.exchange("amq.direct", passive=True)
        return self.take(Basic.Deliver)

    def take(self, kind):
        events = self.client.events[self.number]
        taken = [event for event in events if isinstance(event, kind)]
        events[:] = [event for event in events if not isinstance(event, kind)]
        return [message_in(event) if hasattr(event, "content") else event for event in taken]

    def close(self):
        self.call(Channel.Close(200, "", 0, 0))
