"""What travels between clients and the broker, and how it is encoded."""
