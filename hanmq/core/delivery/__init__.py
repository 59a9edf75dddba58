"""Who gets which message of a log, and what becomes of it then."""
