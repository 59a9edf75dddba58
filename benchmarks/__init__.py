"""Measurements of HanMQ, and of its peers in the same run. docs/performance.md has the commands."""
