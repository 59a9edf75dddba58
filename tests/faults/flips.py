"""Flips one bit at a time in a broker's files, and checks what comes of it: python -m tests.faults.flips"""

import argparse
import logging
import random
import re
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

from hanmq.broker.runtime import Clock
from hanmq.storage import StorageError
from hanmq.storage.database import PAGE
from hanmq.testing import Broker
from tests.support.served import Served
from tests.support.wire import Wire

HOUR = 3600
QUEUES = ["plain", "timed", "failing", "done"]
INTERIOR, LEAF = (2, 5), (10, 13)
FRAME = 24 + PAGE


class Sample:
    """Two folders with the same messages: one as SIGKILL left it, and one after a clean stop."""

    def __init__(self, folder):
        self.folder, self.sent, self.acked = Path(folder), set(), set()
        served = Served(self.folder)
        try:
            with closing(Wire(served.start().url)) as wire:
                self._fill(wire)
                served.kill()
            shutil.copytree(self.folder / "hanmq-data", self.folder / "killed", ignore=lambda *_: ["reserve"])
            assert served.start().stop() == 0
            shutil.copytree(self.folder / "hanmq-data", self.folder / "stopped", ignore=lambda *_: ["reserve"])
        finally:
            served.kill()
        data = (self.folder / "stopped/hanmq.db").read_bytes()
        assert set(INTERIOR) <= set(data[::PAGE]), "both tables are to have more than one level"

    def _fill(self, wire):
        def send(queue, count, size=20, **fields):
            contents = [f"{queue} {len(self.sent) + n} ".ljust(size, "x") for n in range(count)]
            wire.fill(queue, contents, **fields)
            self.sent.update(contents)

        for queue in QUEUES:
            wire.declare(queue, require_ack=True)
        send("done", 3, 40_000)
        for number in range(130):
            send("plain", 1 + number % 3, 30_000 if number % 60 == 9 else 150)
            send("timed", 1, **[{"ttl": HOUR}, {"ttl": 9 * HOUR}, {"delay": HOUR + number}][number % 3])
            send("failing", 1)
        wire.subscribe("failing", ack=True, prefetch=200)
        for number, message in enumerate(wire.take(130)[:45]):
            wire.nack(message, **[{"requeue": False, "error": "no"}, {"delay": HOUR}, {"delay": 0}][number % 3])
        wire.dead_letters(15)
        wire.deliveries.clear()
        wire.subscribe("done", ack=True)
        done = []
        while len(done) < 3:
            done += [message for message in [wire.receive()] if message["queue"] == "done"]
        wire.ack(*done)
        self.acked = {message["content"] for message in done}
        send("plain", 1)

    def flip(self, seed):
        """Returns "whole", "reported" or "refused", and fails on anything else."""
        chance, folder = random.Random(seed), self.folder / "flipped"
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(self.folder / chance.choice(["stopped", "killed"]), folder)
        name, offset = _choose_byte(chance, folder)
        with (folder / name).open("r+b") as file:
            file.seek(offset)
            byte = file.read(1)[0] ^ 1 << chance.randrange(8)
            file.seek(offset)
            file.write(bytes([byte]))
        try:
            return self.check(folder, restart_first=chance.random() < 0.3)
        except Exception as error:
            error.add_note(f"Flip {seed}: {name}, page {offset // PAGE + 1}, byte {offset % PAGE} became {byte}.")
            raise

    def check(self, folder, *, restart_first=False):
        sent, received, reports = set(self.sent), set(), _Reports()
        for run in range(2):
            with _opened(folder, reports) as wire:
                if isinstance(wire, StorageError):
                    assert re.search("damaged|format", str(wire)) and "estore a backup" in str(wire), wire
                    return "refused"
                for stage in range(2):
                    if stage and (run or not restart_first):
                        received |= _drain(wire)
                    if not (run and stage):
                        contents = [f"new {run} {stage} ".ljust(size, "x") for size in (20, 9000, 40_000)]
                        wire.fill("plain", contents)
                        sent.update(contents)
        assert received <= sent, "a damaged message was delivered"
        missing = len(sent - self.acked - received)
        assert missing <= reports.lost, f"{missing} messages are missing, and {reports.lost} were reported"
        return "reported" if missing else "whole"


class _Reports(logging.Handler):
    lost = 0

    def emit(self, record):
        if isinstance(record.msg, dict) and record.msg["event"] in ("corrupt_record", "commits_lost"):
            self.lost += record.msg["messages"]


def _choose_byte(chance, folder):
    """Most of a file is content or free space, so the few bytes that give it its structure are favoured."""
    log = folder / "hanmq.db-wal"
    if log.exists() and chance.random() < 0.5:
        frame = 32 + FRAME * chance.randrange(log.stat().st_size // FRAME)
        return log.name, chance.choice(
            [chance.randrange(32), frame + chance.randrange(36), frame + chance.randrange(FRAME)]
        )
    if chance.random() < 0.02:
        return "last-commit", chance.randrange(16)
    data = (folder / "hanmq.db").read_bytes()
    pages = range(0, len(data), PAGE)
    kinds = chance.choice([INTERIOR, LEAF, LEAF, range(256)])
    page = chance.choice([page for page in pages if data[page] in kinds])
    header = page or 100
    pointers = header + (12 if data[header] in INTERIOR else 8)
    pointer = pointers + 2 * chance.randrange(int.from_bytes(data[header + 3 : header + 5]) % 1024 or 1)
    cell = page + int.from_bytes(data[pointer : pointer + 2]) % PAGE
    stretches = [(0, 112), (PAGE - 300, PAGE), (0, len(data)), (pointer, pointer + 2), (cell, cell + 48)]
    stretches += [(header, pointers), (cell, cell + 8)] * 2
    return "hanmq.db", min(len(data) - 1, chance.randrange(*chance.choice(stretches)))


@contextmanager
def _opened(folder, reports):
    """A connection to a broker for which every delay and the shorter TTL are over, or why it refused to start."""
    broker = Broker({"storage": str(folder), "min_free_disk": 0, "queues": {queue: {} for queue in QUEUES}})
    later = patch.object(Clock, "now", lambda _: time.time() + 2 * HOUR)
    with later, patch.object(logging.getLogger("hanmq"), "handlers", [reports]):
        try:
            broker.__enter__()
        except StorageError as refusal:
            yield refusal
            return
        try:
            with closing(Wire(broker.url)) as wire:
                yield wire
        finally:
            broker.__exit__()


def _drain(wire):
    queues, received, deadline = [*QUEUES, "dead-letter"], set(), time.monotonic() + 20
    wire.subscribe(queues, ack=True, batch=True, prefetch=1000)
    while wire.command("overview")["messages"]:
        assert time.monotonic() < deadline, f"the queues do not empty: {wire.command('queues')}"
        messages = wire.take(len(wire.deliveries))
        received.update(message["content"] for message in messages)
        for queue in {message["queue"] for message in messages}:
            wire.ack(*[message for message in messages if message["queue"] == queue])
    wire.request({"type": 6, "extend": queues})
    return received


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flips", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first flip")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, suppress(KeyboardInterrupt):
        sample, outcomes = Sample(folder), Counter()
        for seed in range(options.seed, options.seed + options.flips):
            try:
                outcomes[sample.flip(seed)] += 1
            except Exception:
                outcomes["failed"] += 1
                traceback.print_exc(limit=-3, chain=False)
    print(f"{outcomes.total():,} flips: " + ", ".join(f"{count:,} {name}" for name, count in outcomes.most_common()))
    sys.exit(bool(outcomes["failed"]))
