"""Raw WebSocket clients that stand in for browsers.

They do as little as can be, so that the server is what is measured: frames are made beforehand, and
what arrives is only searched for each message's mark.
"""

import json
import resource
import select
import socket
import time
from itertools import cycle, islice

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from benchmarks.roles import KEYS, Job
from hanmq_client import Consumer

MARK = "~"


def _frame(job: Job, data: str) -> bytes:
    return Frame(Opcode.BINARY if job.options.get("nats") else Opcode.TEXT, data.encode()).serialize(mask=True)


def _read_until(sock: socket.socket, end: bytes) -> None:
    seen = b""
    while end not in seen:
        seen += (data := sock.recv(4096))
        assert data, seen


def request(job: Job, sock: socket.socket, envelope: str) -> None:
    sock.sendall(_frame(job, envelope))
    _read_until(sock, b'"type":5')


def connect(job: Job, *, subscribe: bool) -> socket.socket:
    layer = ClientProtocol(uri := parse_uri(job.url))
    sock = socket.create_connection((uri.host, uri.port))
    sock.sendall(layer.connect().serialize())
    _read_until(sock, b"\r\n\r\n")
    if job.options.get("nats"):
        sock.sendall(_frame(job, 'CONNECT {"verbose":false}\r\n' + "SUB bench.> 1\r\n" * subscribe + "PING\r\n"))
        _read_until(sock, b"PONG")
    elif subscribe:
        queue = f"page-{sock.getsockname()[1]}" if job.options.get("own_queues") else "bench.#"
        request(job, sock, json.dumps({"type": 0, "extend": queue, "bindings": ["bench.#"], "ref": 1}))
    return sock


def connect_many(job: Job, count: int, *, subscribe: bool) -> list[socket.socket]:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return [connect(job, subscribe=subscribe) for _ in range(count)]


def produce(job: Job) -> float:
    """One envelope a frame."""
    content = f"{MARK * 2}".ljust(job.size, "x")
    frames = []
    for key in KEYS:
        envelope = json.dumps({"type": 1, "extend": key, "content": content})
        frames.append(
            _frame(job, f"PUB {key} {len(envelope)}\r\n{envelope}\r\n" if job.options.get("nats") else envelope)
        )
    data, sock = b"".join(islice(cycle(frames), job.count)), connect(job, subscribe=False)
    started = job.ready()
    sock.sendall(data)
    # Stay until the server has read it all: closing sooner could reset the connection.
    sock.sendall(Frame(Opcode.PING, b"done").serialize(mask=True))
    _read_until(sock, b"done")
    return started


def _publish(job: Job, content: object) -> bytes:
    return _frame(job, json.dumps({"type": 1, "extend": KEYS[0], "content": content, "ref": 1}))


def produce_and_wait(job: Job) -> float:
    frame, sock = _publish(job, f"{MARK * 2}".ljust(job.size, "x")), connect(job, subscribe=False)
    started = job.ready()
    for _ in range(job.count):
        sock.sendall(frame)
        _read_until(sock, b'"type":5')
    return started


def produce_each_second(job: Job) -> list[float]:
    """Many connections take turns, evenly spaced. Each reads its last answer before it sends again."""
    socks = connect_many(job, job.options["browsers"], subscribe=False)
    frames = [_publish(job, [number, "x" * job.size]) for number in range(job.count)]
    started, times = job.ready(), []
    for number, (sock, frame) in enumerate(zip(cycle(socks), frames)):
        if (early := started + number / len(socks) - time.monotonic()) > 0:
            time.sleep(early)
        if number >= len(socks):
            _read_until(sock, b'"type":5')
        times.append(time.monotonic())
        sock.sendall(frame)
    for sock in socks[: job.count]:
        _read_until(sock, b'"type":5')
    return times


def consume_each(job: Job) -> list[float]:
    """When each of those messages came, to a worker."""
    times = [0.0] * job.count
    with Consumer(job.url) as consumer:
        consumer.register("bench.#")
        job.ready()
        for message in islice(consumer, job.count):
            times[message.content[0]] = time.monotonic()
            message.ack()
    return times


def consume(job: Job) -> float:
    mark = f"{MARK * 2}x".encode()
    socks = {sock.fileno(): sock for sock in connect_many(job, job.options.get("copies", 1), subscribe=True)}
    left, tails, poll = dict.fromkeys(socks, job.count), dict.fromkeys(socks, b""), select.epoll()
    for number in socks:
        poll.register(number, select.EPOLLIN)
    job.ready()
    while left:
        for number, _ in poll.poll():
            data = socks[number].recv(1 << 18)
            assert data, "the server closed a listener"
            left[number] -= data.count(mark) + (tails[number] + data[:2]).count(mark)
            tails[number] = (tails[number] + data[-2:])[-2:]
            if not left[number]:
                poll.unregister(number)
                del left[number]
    return time.monotonic()
