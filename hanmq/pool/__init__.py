"""The threads that run prepare hooks, for the broker and for the ordering library."""
