"""The way out: from a subscribe to deliveries and their acks."""
