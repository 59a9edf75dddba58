"""asyncio around the core: queues and their workers, the prepare pool, outboxes and commands."""
