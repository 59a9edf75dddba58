"""The queues, exchanges and bindings that exist, and every change to them."""
