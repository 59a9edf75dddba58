"""Coverage-guided fuzzing: python -m tests.fuzzing.run json|binary|websocket|amqp|http [libFuzzer's options]"""

import json
import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["hanmq", "websockets"], exclude=["hanmq.protocol.hanmq_pb2"]):
    from hanmq.protocol import hanmq_pb2 as pb
    from tests.fuzzing.targets import AMQP_STEPS, HTTP_STEPS, Harness
    from tests.support.wire import HANDSHAKE, client_frame

REQUESTS = [
    {"type": 7, "extend": "declare", "content": {"exchange": "x", "kind": "headers"}, "ref": 1},
    {"type": 7, "extend": "declare", "content": {"queue": "q", "ttl": 1, "overflow": "drop_oldest", "max_bytes": 9}},
    {
        "type": 0,
        "extend": ["q"],
        "ack": True,
        "prefetch": 2,
        "bindings": ["a.*|#", {"exchange": "x", "headers": {"h": 1}}],
    },
    {"type": 1, "extend": "q", "content": {"a": [1.5, "é"]}, "headers": {"h": 1}, "exchange": "x", "ref": "r"},
    {
        "type": 1,
        "extend": "a.b",
        "content": "AA==",
        "encoding": "base64",
        "date": "d",
        "ttl": 0,
        "delay": 0.5,
        "ref": 2,
    },
    {"type": 2, "extend": "q", "content": [1, 2], "ref": 3},
    {"type": 3, "extend": "q", "content": 1, "requeue": False, "error": "e"},
    {"typ": 0, "extend": '["q"]', "content": None},
    {"type": 7, "extend": "peek", "content": {"queue": "dead-letter", "ids": [1], "from": "q", "limit": 1}},
    {"type": 7, "extend": "replay", "content": {"dry_run": False}},
    {"type": 7, "extend": "queues"},
    {"type": 6, "extend": "q", "ref": 4},
]
BATCH = pb.Batch(
    keys=list("abc"), contents=[b"x", b"y", b"[1]"], kinds=b"\0\1\2", dates=[b'"d"'] * 3, headers=[b"{}"] * 3
)
FRAMES = [pb.Frame(publish=pb.Publish(batch=BATCH, ttl=1, ref=1)), pb.Frame(ack=pb.Ack(queue="q", spans=[1, 2], ref=2))]
SEEDS = {
    "json": [json.dumps(request).encode() for request in [*REQUESTS, REQUESTS]],
    "binary": [frame.SerializeToString() for frame in FRAMES],
    "amqp": [b"\xff" + b"".join(AMQP_STEPS[:6] + AMQP_STEPS[at : at + 9]) for at in range(6, len(AMQP_STEPS), 2)],
    "http": [b"\x20" + step + HTTP_STEPS[0] for step in HTTP_STEPS],
    "websocket": [
        b"\7" + client_frame(b'{"type":6,', fin=False) + client_frame(b"hi", 9) + client_frame(b'"extend":[]}', 0),
        b"\xff" + client_frame(b"x" * 200, 2) + client_frame(b"\x03\xe8bye", 8),
        b"\x20" + HANDSHAKE + client_frame(b"{}"),
        b"\xffGET /metrics?a=b HTTP/1.1\r\nHost: localhost:1\r\n"
        b"Origin: http://[::1]\r\nAuthorization: Basic OnQ=\r\n\r\n",
    ],
}


def main():
    logging.disable(logging.WARNING)
    target, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS[target]):
            Path(corpus, str(number)).write_bytes(seed)
        feed = getattr(Harness(), target)
        atheris.Setup([sys.argv[0], corpus, "-timeout=30", "-max_len=4096", *options], lambda data: feed(data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
