"""The blocking clients. They use only `socket`, `select` and `threading`, which gevent and eventlet patch."""
