"""The commands. Each is a model of its arguments, with a `check` of the grant and a `run`."""
