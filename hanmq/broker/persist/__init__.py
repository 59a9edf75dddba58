"""The journal, and how logs and definitions become rows and payloads. It knows no queue."""
