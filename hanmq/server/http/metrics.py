"""Prometheus metrics, read from the broker's plain counters at each scrape."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from hanmq.broker.admin.reports import Depth, Reports
from hanmq.core.stats import Timings, Totals
from hanmq.server.site import Site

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
    "expired": "Messages that outlived their TTL. They are among the dead-lettered or the dropped.",
    "corrupt": "Messages found damaged on disk and set aside.",
}
_LABELS = ["queue", "temporary"]


_Row = tuple[list[str], Depth, Totals]


class Scrape(Collector):
    """Made on the event loop. `render` is slow with many queues, and may run on another thread."""

    def __init__(self, site: Site) -> None:
        broker = site.node.broker
        self._metrics = [*_node_metrics(site), *(_broker_metrics(broker.reports) if broker else ())]
        depths = broker.reports.depths() if broker else []
        self._statuses = broker.reports.statuses() if broker else []
        # Temporary queues come and go with their clients, so they share one series.
        self._rows = [([name or "", "false" if name else "true"], depth, totals) for name, depth, totals in depths]

    def render(self) -> bytes:
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        ProcessCollector(registry=registry)
        return generate_latest(registry)

    def collect(self) -> Iterator[Metric]:
        yield from self._metrics
        if self._rows:
            yield from _queue_metrics(self._rows)
            statuses = GaugeMetricFamily(
                "hanmq_queue_status", "1 for the status that it has.", labels=["queue", "status"]
            )
            for labels in self._statuses:
                statuses.add_metric(labels, 1)
            yield statuses


def _node_metrics(site: Site) -> Iterator[Metric]:
    node = site.node
    role = GaugeMetricFamily("hanmq_role", "1 for the role that this broker has.", labels=["role"])
    for name in ("active", "standby", "unavailable"):
        role.add_metric([name], node.role == name)
    yield role
    yield GaugeMetricFamily("hanmq_epoch", "How many times a broker has taken the cluster's lease.", node.epoch)
    clients = Counter(socket.protocol for socket in site.sockets if socket.protocol)
    yield GaugeMetricFamily("hanmq_connections", "Open connections of clients, relayed ones included.", clients.total())
    by_protocol = GaugeMetricFamily("hanmq_protocol_connections", "The same, by protocol.", labels=["protocol"])
    for name in ("websocket", "amqp", "http"):
        by_protocol.add_metric([name], clients[name])
    yield by_protocol


def _broker_metrics(reports: Reports) -> Iterator[Metric]:
    overview, figures = reports.overview(), reports.figures()
    yield GaugeMetricFamily("hanmq_queues", "Queues, temporary ones included.", overview["queues"])
    yield GaugeMetricFamily("hanmq_memory_bytes", "Memory that messages take.", overview["memory"])
    yield GaugeMetricFamily("hanmq_memory_limit_bytes", "The max_memory setting.", figures.memory_limit)
    yield GaugeMetricFamily("hanmq_disk_bytes", "The size of the store.", overview["disk"])
    full = overview["storage_full"]
    yield GaugeMetricFamily("hanmq_storage_full", "1 while publishes are refused for lack of disk.", full)
    yield CounterMetricFamily("hanmq_unroutable_messages", "Messages that matched no queue.", figures.unroutable)
    yield CounterMetricFamily("hanmq_corrupt_messages", "Messages lost to damage on disk.", overview["totals"].corrupt)
    yield _histogram("hanmq_commit_duration_seconds", "The time of a commit, with its sync.", figures.commits)
    yield _histogram("hanmq_prepare_duration_seconds", "The time of a call to a prepare hook.", figures.prepares)


def _histogram(name: str, help_text: str, timings: Timings) -> Metric:
    bounds = [*(str(float(bound)) for bound in timings.BOUNDS), "+Inf"]
    return HistogramMetricFamily(name, help_text, list(zip(bounds, accumulate(timings.counts))), timings.seconds)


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
