"""Real system calls that stall or fail, and a file system that really fills."""

import json
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from websockets.exceptions import ConnectionClosed

from hanmq_client import Consumer, Producer, Refused
from tests.support.served import get
from tests.support.waiting import eventually
from tests.support.wire import Error

pytestmark = pytest.mark.faults

SYNCS = "fsync,fdatasync"


def injecting(folder, fault):
    """A wrapper under which the syncs of the database's log have a fault."""
    log = str(folder / "hanmq-data/hanmq.db-wal")
    return ["strace", "-fqq", "-o", "/dev/null", "-P", log, "-e", f"trace={SYNCS}", "-e", f"inject={SYNCS}:{fault}"]


def test_nothing_is_confirmed_or_delivered_before_the_sync_returns(serve, connect, tmp_path):
    config = '[queues.q]\n[queues.copy]\nbindings = ["q"]\ndurable = false\n[queues.volatile]\ndurable = false'
    served = serve(config, wrapper=injecting(tmp_path, "delay_exit=1500000"))
    producer, consumer, bystander = (connect(served) for _ in range(3))
    consumer.subscribe(["q", "copy"])
    sent, ref = time.monotonic(), producer.begin_publish("synced", "q")
    assert bystander.publish(1, "volatile") == 1
    assert get(served, "/healthz").status == 200
    assert (producer.answered(ref), consumer.settle()) == (False, [])
    assert producer.answer(ref) == {"routed": 2}
    assert time.monotonic() - sent >= 1.5
    assert consumer.contents(2) == ["synced"] * 2


def test_after_a_failed_sync_nothing_is_confirmed_and_the_broker_stops(serve, connect, tmp_path):
    served = serve("[queues.q]", wrapper=injecting(tmp_path, "error=EIO:when=10"))
    wire, confirmed = connect(served), []
    with pytest.raises(ConnectionClosed):
        for number in range(20):
            wire.publish(number, "q")
            confirmed.append(number)
    assert 0 < len(confirmed) < 10
    assert served.process.wait(20) == 1
    assert "disk I/O error" in served.log
    served.wrapper = ()
    stored = [message["content"] for message in connect(served.start()).command("peek", queue="q")]
    assert stored[: len(confirmed)] == confirmed


@pytest.fixture
def small_disk(serve, tmp_path):
    """A broker on a 48 MiB file system of its own, which `disk` reaches from outside."""
    (tmp_path / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=48m tmpfs disk && exec "$@"'
    served = serve('storage = "disk/data"\n[queues.q]', wrapper=["unshare", "-rm", "sh", "-c", mount, "sh"])
    served.disk = Path(f"/proc/{served.process.pid}/root{tmp_path}/disk")
    return served


def fill_up(served):
    subprocess.run(["dd", "if=/dev/zero", f"of={served.disk}/hog", "bs=4k"], capture_output=True)


def drain(served, count):
    with Consumer(served.url) as consumer:
        consumer.register("q")
        numbers = []
        for _ in range(count):
            (message := consumer.receive(20)).ack()
            numbers.append(message.content[0])
    return numbers


def publishes_again(served):
    try:
        with Producer(served.url) as producer:
            return producer.send("x" * 2**20, "q")
    except Refused:
        return False


def test_a_producer_that_fills_the_disk_learns_what_was_not_stored(small_disk, connect):
    producer = Producer(small_disk.url)
    for number in range(500):
        producer.send([number, "x" * 100_000], "q", wait=False)
        if number == 150:
            producer.flush()
    with pytest.raises(Refused, match="storage_full") as refusal:
        producer.close()
    stored = connect(small_disk).depth("q")
    assert refusal.value.reason.startswith(f"{500 - stored} messages not stored")
    numbers = drain(small_disk, stored)
    assert numbers == sorted(set(numbers))
    assert not set(numbers) & {content[0] for content, _ in refusal.value.messages}
    eventually(lambda: publishes_again(small_disk))


def test_when_something_else_takes_the_last_byte_consuming_goes_on(small_disk, connect):
    with Producer(small_disk.url) as producer:
        for number in range(200):
            producer.send([number, "x" * 50_000], "q")
        fill_up(small_disk)
        with pytest.raises(Refused, match="storage_full"):
            producer.send(1, "q")
    assert json.loads(get(small_disk, "/healthz").text)["status"] == "storage_full"
    assert drain(small_disk, 200) == list(range(200))
    assert connect(small_disk).declare("stored-with-the-acks")["name"]
    (small_disk.disk / "hog").unlink()
    eventually(lambda: get(small_disk, "/healthz").status == 200)
    assert publishes_again(small_disk)


def test_a_purge_gives_room_back_on_a_disk_that_single_messages_filled(small_disk, serve, connect, tmp_path):
    wire = connect(small_disk)
    wire.declare("timed", ttl=9999)
    wire.fill("q", [[number] for number in range(1000)])
    with pytest.raises(Error, match="storage_full"):
        while True:
            wire.publish("x" * 1000, "timed")
    assert drain(small_disk, 1000) == list(range(1000))
    assert wire.command("purge", queue="timed")
    eventually(lambda: publishes_again(small_disk))
    small_disk.process.send_signal(signal.SIGSTOP)
    shutil.copytree(small_disk.disk / "data", tmp_path / "copy/hanmq-data")
    wire = connect(serve(folder=tmp_path / "copy"))
    assert (wire.depth("timed"), wire.depth("q")) == (0, 1)


def test_a_message_that_the_full_disk_refuses_enters_no_queue(small_disk, connect):
    wire = connect(small_disk)
    wire.declare("m1", durable=False, bindings=["q", "both"])
    wire.declare("m2", durable=False, bindings=["both"])
    wire.subscribe(["m1", "m2"])
    fill_up(small_disk)
    wire.send([{"type": 1, "extend": key, "content": key, "ref": key} for key in ("q", "both")])
    with pytest.raises(Error, match="storage_full"):
        wire.answer("q")
    expected = []
    with suppress(Error):
        expected = ["both"] * wire.answer("both")["routed"]
    assert wire.settle() == expected


def test_a_broker_starts_on_a_disk_that_filled_while_it_was_stopped(serve, connect, tmp_path):
    served = serve("[queues.q]")
    connect(served).fill("q", [[number] for number in range(50)])
    assert served.stop() == 0
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=16m tmpfs disk && mv hanmq-data disk; cat /dev/zero >disk/hog; exec "$@"'
    served.wrapper, served.env = ["unshare", "-rm", "sh", "-c", script, "sh"], {"HANMQ_STORAGE": "disk/hanmq-data"}
    assert drain(served.start(), 50) == list(range(50))


def test_a_backlog_far_larger_than_memory_is_paged(serve, connect):
    served = serve(f"max_memory = {16 * 2**20}\n[queues.q]")
    peak, done = [0], threading.Event()
    with Producer(served.url) as producer:
        producer.send_many(([number, "x" * 4000] for number in range(100_000)), "q")
    assert served.resident < 200 * 2**20
    served.restart()
    assert psutil.Process(served.process.pid).io_counters().read_chars < 60 * 2**20

    def watch():
        while not done.wait(0.05):
            peak[0] = max(peak[0], served.resident)

    (watcher := threading.Thread(target=watch)).start()
    try:
        assert drain(served, 100_000) == list(range(100_000))
    finally:
        done.set()
        watcher.join()
    assert peak[0] < 200 * 2**20
    eventually(lambda: sum(path.stat().st_size for path in served.folder.glob("hanmq-data/*")) < 64 * 2**20)
