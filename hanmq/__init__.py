"""HanMQ, a message broker that speaks WebSocket."""

__version__ = "0.2.0"
