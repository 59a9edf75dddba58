"""AMQP 0-9-1, over `hanmq.broker.api`. It has no queue logic of its own."""
