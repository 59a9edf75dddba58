"""How long the first start takes on a folder that release 0.1.0 wrote. Needs `make .tools/released/installed`."""

import time
from collections.abc import Callable

from benchmarks import servers
from benchmarks.report import arguments, machine, table
from benchmarks.scale import folder_size, peak_resident
from hanmq_client import Admin, Producer
from tests.support import released
from tests.support.served import Served


def backlog(producer: Producer, scale: float) -> int:
    count = int(2**21 * scale)
    producer.send_many((bytes(1024) for _ in range(count)), "q")
    return count


def delays(producer: Producer, scale: float) -> int:
    count = int(10**6 * scale)
    for number in range(count):
        producer.send(bytes(128), "q", delay=3600 + number * 7919 % count / 10, wait=False)
    return count


Fill = Callable[[Producer, float], int]
CASES: dict[str, tuple[str, str, Fill]] = {
    "plain": ("2 GiB of 1 KiB messages", "[queues.q]", backlog),
    "ttl": ("The same with a TTL", "[queues.q]\nttl = 86400", backlog),
    "delays": ("A million messages, each with its own delay", "[queues.q]", delays),
}


def measure(config: str, fill: Fill, scale: float) -> list[str]:
    with servers.scratch() as folder:
        old = Served(folder, config, command=released.HANMQ)
        try:
            with Producer(old.start().url) as producer:
                count = fill(producer, scale)
            old.stop()
        finally:
            old.kill()
        size, started = folder_size(folder), time.monotonic()
        with servers.hanmq(config, folder) as server, Admin(server.url, timeout=600) as admin:
            assert admin.overview()["messages"] == count
            seconds = time.monotonic() - started
            return [
                f"{seconds:.1f} s",
                f"{peak_resident(server):.0f} MiB",
                f"{size:,.0f}, {folder_size(folder):,.0f} MiB",
            ]


if __name__ == "__main__":
    options = arguments(__doc__, list(CASES), rounds=1)
    print(machine())
    rows = [
        [name, *measure(config, fill, options.scale)] for name, config, fill in map(CASES.__getitem__, options.only)
    ]
    table(["In format 1", "Launch to first answer", "Most resident", "Folder before, after"], rows)
