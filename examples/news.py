"""Three producers send four messages. Only then do three consumers come for them.

Run it against a broker that has the project's config.toml (`make run`).
"""

from hanmq_client import Consumer, Producer

NEWS = {
    "producer_1": [("American.great.again.!", "Make America Great Again!")],
    "producer_2": [("China.daily.com", "China is getting stronger!"), ("China.xinhua.net", "A new railway opens.")],
    "producer_3": [("UK.Reuters.com", "Markets close higher in London.")],
}

for name, stories in NEWS.items():
    with Producer(name=name) as producer:
        for key, story in stories:
            producer.send(story, key)

for queue in ("American", "China", "UK"):
    with Consumer(name=queue) as consumer:
        consumer.register(queue, create=False)
        while message := consumer.receive(timeout=0.5):
            print(f"{queue} got {message.content!r} ({message.routing_key})")
            message.ack()
