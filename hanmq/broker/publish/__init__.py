"""The way in: from a publish to its confirm."""
