"""Which queues a message enters."""
