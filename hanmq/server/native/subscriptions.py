"""One connection's subscriptions, by queue and label."""

from collections.abc import Collection

from hanmq.broker import api
from hanmq.protocol import messages as m


class Subscriptions:
    __slots__ = ("_channel", "_labelled", "bare", "unlabelled")

    def __init__(self, channel: api.Channel) -> None:
        self._channel = channel
        self.unlabelled: dict[str, api.Consumer] = {}
        self._labelled: dict[str, dict[str, api.Consumer]] = {}
        """By queue, and then by label."""
        self.bare: dict[api.Consumer, None] = {}
        """Listeners in the Scala dialect."""

    def acks_for(self, request: m.Subscribe) -> dict[str, bool]:
        if request.ack is not None or request.subscription:
            return dict.fromkeys(request.queues, bool(request.ack))
        return {name: name in self.unlabelled and self.unlabelled[name].acks for name in request.queues}

    def attach(self, name: str, acks: bool, request: m.Subscribe, opened: api.Opened) -> api.Consumer:
        """One that is there already stays, unless the request changes what it reads or how."""
        label, channel = request.subscription, self._channel
        consumer = self._labelled.get(name, {}).get(label) if label else self.unlabelled.get(name)
        reading = request.source is None and (request.keys or opened.first)
        if consumer and consumer.acks == acks and not reading:
            if request.prefetch is None:
                channel.end_isolation(consumer)
        else:
            if consumer:
                self.remove(consumer)
            consumer = channel.consume(
                name, acks=acks, label=label, keys=request.keys, first=opened.first, progress=request.progress
            )
            (self._labelled.setdefault(name, {}) if label else self.unlabelled)[label or name] = consumer
        # Bare content has no id to ack by.
        self.bare.pop(consumer, None)
        if request.bare and not acks:
            self.bare[consumer] = None
        return consumer

    def unsubscribe(self, names: Collection[str], label: str | None) -> None:
        """A label with no queue is looked for in all."""
        for name in names if names or not label else list(self._labelled):
            present = {"": self.unlabelled.get(name), **self._labelled.get(name, {})}
            for consumer in filter(None, present.values() if label is None else [present.get(label)]):
                self.remove(consumer)

    def remove(self, consumer: api.Consumer) -> None:
        self._channel.cancel(consumer)
        self.bare.pop(consumer, None)
        if not consumer.label:
            del self.unlabelled[consumer.queue.name]
            return
        del self._labelled[name := consumer.queue.name][consumer.label]
        if not self._labelled[name]:
            del self._labelled[name]
