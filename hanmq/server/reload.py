"""Takes up a changed config while the broker runs. All of it is checked before any of it is applied."""

import asyncio
import ssl
from collections.abc import Callable
from functools import partial

from hanmq.broker.hooks import hook_files, load_hooks
from hanmq.broker.runtime import in_steps
from hanmq.cluster.relay import forget_certificates
from hanmq.config import Config, ConfigError
from hanmq.log import log
from hanmq.protocol.errors import Refused
from hanmq.server.access import Access, has_credentials
from hanmq.server.site import Site

_TLS = ("tls_cert", "tls_key")
_LIVE = ("users", "token", "token_secret", "token_audience", "origins", "queues", "exchanges", "templates", "schedules")


def _tls_context(config: Config) -> ssl.SSLContext | None:
    if not config.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(config.tls_cert, config.tls_key)
    except OSError as error:
        raise ConfigError(f"Cannot load `tls_cert` and `tls_key` as PEM files: {error.strerror}.") from None
    return context


class Certificates:
    """The listener keeps one context, which hands each new connection to the current one."""

    def __init__(self, config: Config) -> None:
        self.context = self.current = _tls_context(config)
        if self.context:
            self.context.sni_callback = lambda socket, *_: setattr(socket, "context", self.current)


class Reloader:
    def __init__(self, site: Site, certificates: Certificates, read_config: Callable[[], Config] | None) -> None:
        self._site, self._certificates, self._read_config = site, certificates, read_config
        self._turn, self._hook_files = asyncio.Lock(), hook_files(site.node.hooks)

    async def reload(self) -> dict[str, list[str]]:
        """Returns the settings that have changed: those `applied`, and those that need a `restart`."""
        async with self._turn:
            earlier = self._site.access
            try:
                result = self._apply()
            except ConfigError as error:
                log.error("reload_failed", reason=str(error), effect="nothing has changed")
                raise Refused("conflict", f"{str(error).removesuffix('.')}. Nothing has changed.") from None
            broker, renew = self._site.node.broker, partial(self._site.access.renew, earlier)
            async for connections in in_steps(list(broker.connections if broker else ())):
                for connection in connections:
                    connection.review_grant(renew)
        (log.warning if result["restart"] else log.info)("reloaded", **result)
        return result

    def _apply(self) -> dict[str, list[str]]:
        site, config, node = self._site, self._site.config, self._site.node
        if self._read_config is None:
            raise ConfigError("This broker was not started from a config file.")
        read = self._read_config()
        if has_credentials(config) and not has_credentials(read):
            raise ConfigError("The config has no users and no token any more. If that is meant, restart the broker.")
        live = _LIVE + _TLS if bool(read.tls_cert) == bool(config.tls_cert) else _LIVE
        changed = [name for name in Config.model_fields if getattr(read, name) != getattr(config, name)]
        new = config.model_copy(update={name: getattr(read, name) for name in live})
        hooks, context = load_hooks(new), _tls_context(new)
        access = Access(new, None if has_credentials(new) else site.access.generated_token)
        if node.broker:
            node.broker.try_config(new, hooks)

        restart = [name for name in changed if name not in live]
        restart += [
            file for file, stamp in hook_files(hooks).items() if self._hook_files.setdefault(file, stamp) != stamp
        ]
        if node.clustered and site.access.anonymous and not access.anonymous:
            restart.append("token")  # for the standbys to learn that one is asked for
        for name in live:
            setattr(config, name, getattr(new, name))
        site.access, self._certificates.current, node.hooks = access, context, hooks
        forget_certificates()
        if node.broker:
            restart += [f"queues.{name}.prepare" for name in node.broker.follow_config(hooks)]
        return {"applied": [name for name in changed if name in live], "restart": restart}
