"""A log: one queue's messages by position, of which only a part is in memory."""
