"""Commands, and the state of the broker as plain data."""
