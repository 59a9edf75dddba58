"""What a prepare hook is given, and how hooks are found."""

import inspect
import os
import sys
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


def hook_files(hooks: dict[str, Hook]) -> dict[str, float]:
    """When each hook's file was last changed."""
    files = [getattr(sys.modules.get(path.partition(":")[0]), "__file__", None) for path in hooks]
    return {file: os.path.getmtime(file) for file in files if file and os.path.exists(file)}


def _load_hook(key: str, path: str) -> Hook:
    hint = " (a module that is loaded is read again only at a restart)" * (path.partition(":")[0] in sys.modules)
    try:
        hook: Hook = resolve_name(path)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Bad configuration: `{key}`: cannot load {path}: {describe(error)}{hint}") from None
    if not callable(hook) or inspect.iscoroutinefunction(hook):
        raise ConfigError(f"Bad configuration: `{key}`: {path} must be a plain function, as it runs in a thread.")
    return hook
