"""The plain HTTP pages."""
