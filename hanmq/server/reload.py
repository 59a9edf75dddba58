"""Takes up a changed config while the broker runs. All of it is checked before any of it is applied."""

import asyncio
from collections.abc import Callable
from functools import partial

from hanmq.broker.hooks import hook_files, load_hooks
from hanmq.broker.runtime import in_steps
from hanmq.cluster.relay import forget_certificates
from hanmq.config import Config, ConfigError
from hanmq.log import log
from hanmq.protocol.errors import Refused
from hanmq.server.access import Access, has_credentials
from hanmq.server.certificates import Certificates, load_certificate
from hanmq.server.site import Site

_TLS = ("tls_cert", "tls_key")
_LIVE = ("users", "token", "token_secret", "token_audience", "origins", "queues", "exchanges", "templates", "schedules")
_NO_ADMIN = "No admin is left, for the dashboard or for commands. To have one, set `token` and send the broker SIGHUP."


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
                stop = "" if str(error).endswith((".", "?")) else "."
                raise Refused("conflict", f"{error}{stop} Nothing has changed.") from None
            broker, renew = self._site.node.broker, partial(self._site.access.renew, earlier)
            async for connections in in_steps(list(broker.connections if broker else ())):
                for connection in connections:
                    connection.review_grant(renew)
        (log.warning if result["restart"] or "warnings" in result else log.info)("reloaded", **result)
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
        hooks, certificate = load_hooks(new), load_certificate(new)
        access = Access(new, None if has_credentials(new) else site.access.generated_token)
        if node.broker:
            node.broker.try_config(new, hooks)

        applied = [name for name in changed if name in live]
        if certificate.pem != self._certificates.current.pem and "tls_cert" not in applied:
            applied.append("tls_cert")
        if node.broker:
            applied += [f"queues.{name}" for name in node.broker.deleted_by_hand() if name in new.queues]
        warnings = {"warnings": [_NO_ADMIN]} if site.access.has_admin and not access.has_admin else {}
        restart = [name for name in changed if name not in live]
        restart += [
            file for file, stamp in hook_files(hooks).items() if self._hook_files.setdefault(file, stamp) != stamp
        ]
        if node.clustered and site.access.anonymous and not access.anonymous:
            restart.append("token")  # for the standbys to learn that one is asked for
        for name in live:
            setattr(config, name, getattr(new, name))
        site.access, self._certificates.current, node.hooks = access, certificate, hooks
        forget_certificates()
        if node.broker:
            restart += [f"queues.{name}.prepare" for name in node.broker.follow_config(hooks)]
        return {"applied": applied, "restart": restart} | warnings
