"""Load from real clients, and the record of what they were told and given."""

import threading
import time
from collections import Counter
from contextlib import closing, suppress
from itertools import count, cycle

from pika.spec import Basic

from hanmq_client import Admin, Consumer, Producer
from tests.support.amqp import Amqp, Closed
from tests.support.waiting import eventually


class History:
    """Three producers and three consumers, one of each over AMQP, and a queue that nobody reads until the end."""

    def __init__(self, urls, **options):
        self._urls, self._options = urls, {"timeout": 100, **options}
        self.sent, self.confirmed, self.confirmed_at = set(), set(), []
        self.received = {"live": Counter(), "kept": Counter()}
        self._ids = {queue: {} for queue in self.received}
        self._running, self._errors = True, []
        with Admin(urls, **self._options) as admin:
            for queue in self.received:
                admin.declare(queue, bindings=["load.*"], require_ack=True, max_attempts=10**6)
        self._lock = threading.Lock()
        self._consumers = [self._consume("live") for _ in range(2)]
        self._producers = [threading.Thread(target=self._produce, args=[size], daemon=True) for size in (1, 200)]
        self._producers.append(threading.Thread(target=self._over_amqp, args=[self._produce_over_amqp], daemon=True))
        self._producers.append(threading.Thread(target=self._over_amqp, args=[self._consume_over_amqp], daemon=True))
        self._numbers, self._received_over_amqp = count(), 0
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
            "of them over AMQP": sum(content.startswith("amqp") for content in self.confirmed),
            "received over AMQP": self._received_over_amqp,
            "lost": sum(len(self.confirmed - seen.keys()) for seen in counts),
            "invented": sum(len(seen.keys() - self.sent) for seen in counts),
            "stored twice": sum(len(ids) - 1 for by_content in self._ids.values() for ids in by_content.values()),
            "delivered again": sum(seen.total() - len(seen) for seen in counts),
        }

    def _consume(self, queue):
        consumer = Consumer(self._urls, **self._options)

        def note(message):
            with self._lock:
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

    def _over_amqp(self, work):
        """An AMQP client connects again by itself, and resends nothing."""
        for url in cycle([self._urls] if isinstance(self._urls, str) else self._urls):
            if not self._running:
                return
            with suppress(OSError, Closed), closing(Amqp(url)) as client:
                work(client.channel())
            time.sleep(0.02)

    def _produce_over_amqp(self, channel):
        for first in count(1, 20):
            self.sent.update(contents := [f"amqp/{next(self._numbers)}" for _ in range(20)])
            for content in contents:
                channel.begin_publish(content, "load.amqp", "amq.topic", content_type="text/plain", delivery_mode=2)
            answered = 0
            while answered < len(contents):
                answer = channel.wait(Basic.Ack, Basic.Nack)
                start, answered = answered, answer.delivery_tag - first + 1
                self.confirmed.update(contents[start:answered] * isinstance(answer, Basic.Ack))
            if not self._running:
                return
            time.sleep(0.01)

    def _consume_over_amqp(self, channel):
        channel.qos(50)
        channel.consume("live")
        while self._running:
            for message in channel.settle():
                with self._lock:
                    self.received["live"][message.body.decode()] += 1
                self._received_over_amqp += 1
                channel.send(Basic.Ack(message.delivery_tag))
            time.sleep(0.01)
