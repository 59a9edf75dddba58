"""AMQP 0-9-1 as bytes, with the extensions and the corrections that RabbitMQ documents. No I/O."""
