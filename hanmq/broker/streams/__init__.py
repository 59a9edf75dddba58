"""Streams: queues that keep what has been read, their index of keys, and the queues that they feed."""
