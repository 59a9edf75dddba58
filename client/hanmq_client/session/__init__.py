"""What a client does, with no socket, thread or clock: bytes and the time go in, bytes and results come out."""
