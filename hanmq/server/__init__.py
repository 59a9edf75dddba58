"""Sockets: WebSocket connections, who may make them, and the HTTP pages on the same port."""
