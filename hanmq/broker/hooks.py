"""What a prepare hook is given, and how hooks are found."""

import inspect
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

import msgspec

from hanmq.config import Config, ConfigError
from hanmq.protocol.content import decode_json
from hanmq.protocol.errors import describe


class HookMessage(msgspec.Struct):
    content: Any
    routing_key: str
    queue: str
    _date: bytes
    _headers: bytes

    @property
    def date(self) -> Any:
        return decode_json(self._date)

    @property
    def headers(self) -> dict[str, Any]:
        return dict(decode_json(self._headers or b"{}"))


Hook = Callable[[HookMessage], object]


def load_hooks(config: Config) -> dict[str, Hook]:
    hooks = {}
    for table, queues in (("queues", config.queues), ("templates", config.templates)):
        for name, queue in queues.items():
            if queue.prepare:
                hooks[queue.prepare] = _load_hook(f"{table}.{name}.prepare", queue.prepare)
    return hooks


def _load_hook(key: str, path: str) -> Hook:
    try:
        hook: Hook = resolve_name(path)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Bad configuration: `{key}`: cannot load {path}: {describe(error)}") from None
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise ConfigError(f"Bad configuration: `{key}`: {path} must be a plain function, as it runs in a thread.")
    return hook
