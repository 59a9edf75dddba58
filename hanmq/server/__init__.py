"""Sockets: WebSocket, AMQP and HTTP on one port, and who may use them."""
