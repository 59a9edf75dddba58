"""Prometheus metrics, read from the broker's plain counters at each scrape."""

import time
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from hanmq.broker.broker import Broker
from hanmq.broker.reports import Depth, depth_of
from hanmq.broker.stats import Timings, Totals

if TYPE_CHECKING:
    from hanmq.server.server import Server

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_GAUGES = {
    "ready": ("ready_messages", "Messages waiting for a subscriber."),
    "unacked": ("unacked_messages", "Messages that consumers hold."),
    "delayed": ("delayed_messages", "Messages waiting for a delay or a retry."),
    "subscribers": ("subscribers", "Consumers and listeners."),
    "size": ("size_bytes", "Bytes of content in the queue."),
    "oldest_age": ("oldest_age_seconds", "How long the oldest message has been in the queue."),
}
_COUNTERS = {
    "published": "Messages that entered the queue.",
    "delivered": "Deliveries, to consumers and listeners.",
    "acked": "Messages acked.",
    "failed": "Failed attempts: nacks, ack timeouts, lost consumers and failed hooks.",
    "dead_lettered": "Messages moved to a dead-letter queue.",
    "dropped": "Messages discarded by overflow, or instead of being dead-lettered.",
    "corrupt": "Messages found damaged on disk and set aside.",
}
_LABELS = ["queue", "temporary"]


_Row = tuple[list[str], Depth, Totals]


class Scrape(Collector):
    """Made on the event loop. `render` is slow with many queues, and may run on another thread."""

    def __init__(self, server: "Server") -> None:
        broker = server.node.broker
        self._metrics = [*_node_metrics(server), *(_broker_metrics(broker) if broker else ())]
        self._rows = _queue_rows(broker) if broker else []

    def render(self) -> bytes:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._metrics
        if self._rows:
            yield from _queue_metrics(self._rows)


def _node_metrics(server: "Server") -> Iterator[Metric]:
    node = server.node
    role = GaugeMetricFamily("hanmq_role", "1 for the role that this broker has.", labels=["role"])
    for name in ("active", "standby", "unavailable"):
        role.add_metric([name], node.role == name)
    yield role
    yield GaugeMetricFamily("hanmq_epoch", "How many times a broker has taken the cluster's lease.", node.epoch)
    clients = sum(bool(connection.session or connection.relayed) for connection in server.connections)
    yield GaugeMetricFamily("hanmq_connections", "Open WebSocket connections, relayed ones included.", clients)


def _broker_metrics(broker: Broker) -> Iterator[Metric]:
    memory = broker.memory
    yield GaugeMetricFamily("hanmq_queues", "Queues, temporary ones included.", len(broker.registry.queues))
    yield GaugeMetricFamily("hanmq_memory_bytes", "Memory that messages take.", memory.resident + memory.cached)
    yield GaugeMetricFamily("hanmq_memory_limit_bytes", "The max_memory setting.", memory.limit)
    yield GaugeMetricFamily("hanmq_disk_bytes", "The size of the store.", broker.disk_bytes)
    yield GaugeMetricFamily(
        "hanmq_storage_full", "1 while publishes are refused for lack of disk.", broker.journal.full
    )
    yield CounterMetricFamily("hanmq_unroutable_messages", "Messages that matched no queue.", broker.intake.unroutable)
    yield _histogram("hanmq_commit_duration_seconds", "The time of a commit, with its sync.", broker.journal.timings)
    yield _histogram("hanmq_prepare_duration_seconds", "The time of a call to a prepare hook.", broker.pool.timings)


def _histogram(name: str, help_text: str, timings: Timings) -> Metric:
    bounds = [*(str(float(bound)) for bound in timings.BOUNDS), "+Inf"]
    return HistogramMetricFamily(name, help_text, list(zip(bounds, accumulate(timings.counts))), timings.seconds)


def _queue_rows(broker: Broker) -> list[_Row]:
    now = time.time()
    rows: list[_Row] = []
    # Temporary queues come and go with their clients, so they share one series.
    depths, totals = [Depth(0, 0, 0, 0, 0, 0, 0)], Totals()
    totals.add(broker.registry.retired_temporary)
    for queue in broker.registry.queues.values():
        if queue.temporary:
            depths.append(depth_of(queue, now))
            totals.add(queue.totals)
        else:
            rows.append(([queue.name, "false"], depth_of(queue, now), queue.totals))
    *amounts, ages = zip(*depths)
    return [*rows, (["", "true"], Depth._make([*map(sum, amounts), max(age or 0 for age in ages)]), totals)]


def _queue_metrics(rows: list[_Row]) -> Iterator[Metric]:
    for field, (name, help_text) in _GAUGES.items():
        gauge = GaugeMetricFamily(f"hanmq_queue_{name}", help_text, labels=_LABELS)
        for labels, depth, _ in rows:
            gauge.add_metric(labels, getattr(depth, field) or 0)
        yield gauge
    for field, help_text in _COUNTERS.items():
        counter = CounterMetricFamily(f"hanmq_queue_{field}_messages", help_text, labels=_LABELS)
        for labels, _, counts in rows:
            counter.add_metric(labels, getattr(counts, field))
        yield counter
