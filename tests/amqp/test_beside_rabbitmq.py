"""The same random operations on HanMQ and on RabbitMQ, with every answer and delivery compared.

Each queue has a channel of its own, so that nothing hangs on the order in which queues are served.
Run more with: python -m tests.amqp.test_beside_rabbitmq FIRST_SEED END
"""

import random
import sys
from collections import Counter
from contextlib import suppress

import pytest
from pika.spec import Basic, Exchange, Queue, Tx

from benchmarks import servers
from tests.support.amqp import Amqp, Closed
from tests.support.waiting import eventually

pytestmark = [pytest.mark.amqp, pytest.mark.timeout(600)]

KINDS = ["direct", "topic", "fanout", "headers"]
KEYS = ["a", "b", "a.b", "a|b", ""]
HEADERS = [None, {"h": 1}, {"h": "1"}, {"h": 1, "i": True}, {"x-h": 1}]
MATCHES = [{}, {"x-match": "any"}, {"x-match": "all"}, {"x-match": "any-with-x"}, {"x-match": "most"}]


def seen(message):
    """What a program could act on."""
    headers = dict(message.headers or {})
    headers["x-death"] = [{**death, "time": None} for death in headers.get("x-death", [])]
    fields = ("body", "exchange", "routing_key", "redelivered", "delivery_tag", "expiration", "reply_code")
    return {name: getattr(message, name, None) for name in fields} | {"headers": headers}


class Side:
    """One broker, as the script sees it."""

    def __init__(self, url, queues):
        self.client, self.other, self.queues = Amqp(url), Amqp(url), queues
        self.channels = {name: self.client.channel() for name in (*queues, "main", "watch")}
        self.channels |= {"tx": self.client.channel(confirms=False), "other": self.other.channel()}
        self.channels["tx"].call(Tx.Select())
        self.told = {name: [] for name in self.channels}

    def do(self, name, action):
        channel = self.channels[name]
        try:
            answer = action(channel)
            channel.exchange("amq.direct", passive=True)
        except Closed as closed:
            assert not closed.whole, closed
            channel.open()
            if name == "tx":
                channel.call(Tx.Select())
            return closed.code
        if hasattr(answer, "body"):
            return seen(answer), answer.message_count
        return {**vars(answer), "kind": answer.NAME} if hasattr(answer, "NAME") else answer

    def state(self):
        for _ in range(3):  # each lets dead letters go one queue further
            counts = [self.do("watch", lambda c, name=name: c.declare(name, passive=True)) for name in self.queues]
        for name, channel in self.channels.items():
            self.told[name] += [seen(one) for kind in (Basic.Deliver, Basic.Return) for one in channel.take(kind)]
            self.told[name] += [one.consumer_tag for one in channel.take(Basic.Cancel)]
        return counts, self.told


class Script:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.queues, self.exchanges = ([f"{seed}.{kind}{n}" for n in range(3)] for kind in "qx")
        self._sent = 0
        # RabbitMQ requeues what was fetched apart from what was consumed, so no channel is let hold both.
        self._consuming = set()
        self._terms = {name: self._queue_terms(name) for name in self.queues}
        self._kinds = {name: self._exchange_terms() for name in self.exchanges}
        # In RabbitMQ 4 a new prefetch does not reach a running consumer.
        self._prefetch = {name: self.pick(0, 1, 2) for name in self.queues}

    def pick(self, *choices):
        return self.random.choice(choices)

    def rarely(self):
        return self.random.random() < 0.12

    def _queue_terms(self, name):
        arguments = self.pick({}, {}, {"x-max-length": 2}, {"x-max-length-bytes": 9})
        # Dead letters go one way, and to no queue that could reject them, which RabbitMQ answers by dropping them.
        if later := self.queues[self.queues.index(name) + 1 :]:
            target = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": self.pick(*later)}
            arguments |= self.pick({}, target, target)
        if name == self.queues[0] and self.pick(True, False):
            arguments |= {"x-overflow": self.pick("reject-publish", "reject-publish-dlx")}
        return {"arguments": arguments, "auto_delete": self.rarely(), "exclusive": self.rarely()}

    def _exchange_terms(self):
        arguments = {"alternate-exchange": self.pick(*self.exchanges)} if self.rarely() else None
        return {
            "kind": self.pick(*KINDS),
            "arguments": arguments,
            "auto_delete": self.rarely(),
            "internal": self.rarely(),
        }

    def next(self):
        """A name for it, a channel, and what to do there."""
        pick, rarely = self.pick, self.rarely
        queue, key, inner = pick(*self.queues), pick(*KEYS), pick(*self.exchanges)
        exchange = pick("", "amq.topic", "amq.fanout") if rarely() else pick(*self.exchanges)
        terms = self._queue_terms(queue) if rarely() and rarely() else self._terms[queue]
        kind = self._kinds[inner] | ({"durable": False} if rarely() and rarely() else {})
        pattern, first, second = pick(key, key, "#", "a.*", "*"), pick(True, False), pick(True, False)
        by_headers = self._kinds.get(exchange, {}).get("kind") == "headers"
        wanted = (pick(*HEADERS) or {}) | pick(*MATCHES) if by_headers else None
        where, tag = "other" if rarely() else "main", self.random.randint(0, 6)
        self._sent += 1
        headers = (pick(*HEADERS) or {}) | ({pick("CC", "BCC"): [pick(*KEYS, queue)]} if rarely() else {})
        message = (f"m{self._sent}", *pick((queue, ""), (key, exchange)))
        options = {"mandatory": first, "headers": headers or None, "expiration": pick(None, None, "600000")}
        steps = {
            "declare queue": (4, where, lambda c: c.declare(queue, **terms)),
            "declare exchange": (3, "main", lambda c: c.exchange(inner, **kind)),
            "bind": (6, where, lambda c: c.bind(queue, exchange, pattern, wanted)),
            "unbind": (2, where, lambda c: c.call(Queue.Unbind(0, queue, exchange, pattern, wanted))),
            "bind exchange": (2, "main", lambda c: c.call(Exchange.Bind(0, inner, exchange, pattern, False, wanted))),
            "unbind exchange": (
                1,
                "main",
                lambda c: c.call(Exchange.Unbind(0, inner, exchange, pattern, False, wanted)),
            ),
            "delete exchange": (0.5, "main", lambda c: c.call(Exchange.Delete(0, exchange, first))),
            "delete queue": (0.7, where, lambda c: c.call(Queue.Delete(0, queue, first, second))),
            "purge": (0.5, where, lambda c: c.call(Queue.Purge(0, queue))),
            "publish": (16, "main", lambda c: c.publish(*message, **options)),
            "publish in a transaction": (1, "tx", lambda c: self._transact(c, message[0], self.queues[1], first)),
            "get": (5, queue, lambda c: c.get(queue, (first and second) or queue in self._consuming)),
            "consume": (2, queue, lambda c: self._consume(c, queue, first and second)),
            "cancel": (1, queue, lambda c: c.call(Basic.Cancel(queue))),
            "ack": (2, queue, lambda c: c.send(Basic.Ack(tag, first))),
            "nack": (3, queue, lambda c: c.send(Basic.Nack(0 if tag > 2 else tag, first or tag > 2, second))),
            "reject": (1, queue, lambda c: c.send(Basic.Reject(tag, first))),
            "recover": (0.5, queue, lambda c: c.call(Basic.Recover(True))),
            "close": (0.5, queue, lambda c: (c.close(), c.open(), None)[2]),
        }
        [name] = self.random.choices(list(steps), [step[0] for step in steps.values()])
        if name in ("consume", "close"):
            (self._consuming.add if name == "consume" else self._consuming.discard)(queue)
        details = [queue, exchange, inner, pattern, wanted, message, options, tag, first, second, terms, kind]
        return name, details, *steps[name][1:]

    def _consume(self, channel, queue, no_ack):
        channel.call(Basic.Cancel(queue))
        channel.call(Basic.Recover(True))
        channel.qos(self._prefetch[queue])
        return channel.consume(queue, queue, no_ack=no_ack)

    def _transact(self, channel, body, queue, commit):
        channel.publish(body, queue)
        return channel.call(Tx.Commit() if commit else Tx.Rollback())


def compare(seed, urls, steps=200):
    script, history, outcomes = Script(seed), [], Counter()
    ours, theirs = sides = [Side(url, script.queues) for url in urls]
    try:
        for _ in range(steps):
            name, details, channel, action = script.next()
            answers = [side.do(channel, action) for side in sides]
            history.append(f"{name} on {channel}: {details} -> {answers[1]}")
            story = "\n".join([f"seed {seed}", *history[-25:]])
            assert answers[0] == answers[1], f"{story}\nHanMQ: {answers[0]}"
            with suppress(AssertionError):
                eventually(lambda: ours.state() == theirs.state())
            assert ours.told == theirs.told and ours.state() == theirs.state(), f"{story}\n{differences(ours, theirs)}"
            outcomes[answers[0] if type(answers[0]) is int else "ok"] += 1
            outcomes["deliveries"] += sum(map(len, ours.told.values()))
            for side in sides:
                side.told = {name: [] for name in side.told}
    finally:
        for side in sides:
            for queue in script.queues:
                side.do("watch", lambda channel, queue=queue: channel.call(Queue.Delete(0, queue)))
            for exchange in script.exchanges:
                side.do("watch", lambda channel, exchange=exchange: channel.call(Exchange.Delete(0, exchange)))
            side.client.close()
            side.other.close()
    return outcomes


def differences(ours, theirs):
    (our_counts, our_told), (their_counts, their_told) = ours.state(), theirs.state()
    pairs = [*zip(our_counts, their_counts), *zip(our_told.values(), their_told.values())]
    return "\n".join(f"HanMQ:    {one}\nRabbitMQ: {other}" for one, other in pairs if one != other)


def test_random_operations_get_the_same_answers_and_deliveries(serve):
    with servers.rabbitmq() as rabbitmq:
        urls = serve().url, rabbitmq.url
        outcomes = sum((compare(seed, urls) for seed in range(25)), Counter())
    assert all(outcomes[kind] > 5 for kind in ("ok", "deliveries", 403, 404, 405, 406)), outcomes


if __name__ == "__main__":
    with servers.rabbitmq() as rabbitmq, servers.hanmq() as hanmq:
        for seed in range(*map(int, sys.argv[1:3])):
            try:
                print(seed, dict(compare(seed, (hanmq.url, rabbitmq.url))), flush=True)
            except AssertionError as error:
                print(error, flush=True)
