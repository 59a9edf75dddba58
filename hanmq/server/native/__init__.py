"""HanMQ's own protocol, in JSON and in Protocol Buffers, over `hanmq.broker.api`."""
