"""Load from real clients, and the record of what they were told and given."""

import threading
import time
from collections import Counter
from contextlib import suppress

from hanmq_client import Admin, Consumer, Producer
from tests.support.waiting import eventually


class History:
    """A pipelined and a waiting producer, two consumers, and a queue that nobody reads until the end."""

    def __init__(self, urls, **options):
        self._urls, self._options = urls, {"timeout": 100, **options}
        self.sent, self.confirmed, self.confirmed_at = set(), set(), []
        self.received = {"live": Counter(), "kept": Counter()}
        self._ids = {queue: {} for queue in self.received}
        self._running, self._errors = True, []
        with Admin(urls, **self._options) as admin:
            for queue in self.received:
                admin.declare(queue, bindings=["load.*"], require_ack=True, max_attempts=10**6)
        self._consumers = [self._consume("live") for _ in range(2)]
        self._producers = [threading.Thread(target=self._produce, args=[size], daemon=True) for size in (1, 200)]
        for thread in self._producers:
            thread.start()

    def wait_for_progress(self, timeout=90):
        """Wait for the confirm of a message that is sent after this call, and return how long that took."""
        since = time.monotonic()
        first = eventually(lambda: next((t for sent, t in self.confirmed_at[-500:] if sent > since), None), timeout)
        return first - since

    def finish(self):
        """Stop the load, drain both queues, and return the counts."""
        self._running = False
        for thread in self._producers:
            thread.join()
        assert not self._errors, self._errors
        self._consumers.append(self._consume("kept"))
        with Admin(self._urls, **self._options) as admin, suppress(AssertionError):
            eventually(lambda: not admin.overview()["messages"], 60)
        for consumer in self._consumers:
            consumer.close()
        counts = self.received.values()
        return {
            "confirmed": len(self.confirmed),
            "lost": sum(len(self.confirmed - seen.keys()) for seen in counts),
            "invented": sum(len(seen.keys() - self.sent) for seen in counts),
            "stored twice": sum(len(ids) - 1 for by_content in self._ids.values() for ids in by_content.values()),
            "delivered again": sum(seen.total() - len(seen) for seen in counts),
        }

    def _consume(self, queue):
        consumer = Consumer(self._urls, **self._options)
        lock = threading.Lock()

        def note(message):
            with lock:
                self.received[queue][message.content] += 1
                self._ids[queue].setdefault(message.content, set()).add(message.id)

        consumer.register(queue, create=False)
        consumer.on_message(note)
        return consumer

    def _produce(self, size):
        try:
            with Producer(self._urls, **self._options) as producer:
                first = 0
                while self._running:
                    contents, started = [f"{size}/{n}" for n in range(first, first + size)], time.monotonic()
                    self.sent.update(contents)
                    producer.send_many(contents, f"load.{size}")
                    self.confirmed.update(contents)
                    self.confirmed_at.append((started, time.monotonic()))
                    first += size
                    time.sleep(0.002 + size / 40_000)
        except Exception as error:
            self._errors.append(error)
