"""Who is calling: tokens, and the `Host` and `Origin` checks that keep other sites' pages out."""

import base64
import hashlib
import hmac
import secrets
import time
from typing import Any
from urllib.parse import urlsplit

import jwt
import msgspec

from hanmq.config import Config, is_loopback
from hanmq.core.access import Grant
from hanmq.protocol.errors import Refused, quotable

_CLOCK_LEEWAY = 60
"""How far a web app's clock may run ahead of the broker's."""


class _Claims(msgspec.Struct):
    exp: float
    nbf: float = 0
    sub: str | int | None = None
    publish: list[str] | None = None
    subscribe: list[str] | None = None
    manage: list[str] | None = None
    exchanges: list[str] = []


def has_credentials(config: Config) -> bool:
    return bool(config.users or config.token or config.token_secret)


def needs_generated_token(config: Config) -> bool:
    return not (has_credentials(config) or config.on_loopback or config.allow_anonymous)


class Access:
    def __init__(self, config: Config, generated_token: str | None) -> None:
        self._config, self.generated_token = config, generated_token
        self._signing = config.token_secret, config.token_audience
        # Tokens are looked up by a keyed digest, so the time taken tells nothing about them.
        self._digest_key = secrets.token_bytes(32)
        self._grants: dict[bytes, Grant] = {}
        for name, user in config.users.items():
            grant = Grant(name, token=user.token.get_secret_value(), **user.model_dump(exclude={"token"}))
            self._grants[self._digest(user.token.get_secret_value())] = grant
        if token := config.token.get_secret_value() if config.token else generated_token:
            self._grants[self._digest(token)] = Grant("admin", admin=True, token=token)
        self.anonymous = None if self._grants or config.token_secret else Grant("anonymous", admin=True)
        self.has_admin = self.anonymous is not None or any(grant.admin for grant in self._grants.values())
        self._jwt_key = jwt.Key.from_secret(config.token_secret.get_secret_value()) if config.token_secret else None
        self._origins = {origin.rstrip("/").lower() for origin in config.origins}

    def admit(self, host: str, origin: str, authorization: str, *, page: bool) -> Grant | None:
        """The grant of an HTTP request with these headers; None if it has yet to give a token."""
        if (
            self.anonymous
            and self._config.on_loopback
            and not self._config.allow_anonymous
            and not _is_local(f"//{host}")
        ):
            raise Refused("forbidden", f"The Host {host!r} is not local. Use localhost, or configure a token.")
        scheme, _, credentials = authorization.partition(" ")
        # Browsers attach Basic by themselves, whichever page asks; a page must know a token to send it.
        by_browser = self.anonymous is not None or scheme.lower() == "basic" or page
        if by_browser and not self._allows(origin, host):
            raise Refused("forbidden", f"Pages from {origin!r} may not use this broker. Add it to `origins`.")
        if self.anonymous or not authorization:
            return self.anonymous
        if scheme.lower() == "basic":
            try:
                return self.authenticate(base64.b64decode(credentials).decode().partition(":")[2])
            except (ValueError, Refused) as error:
                if origin or page:  # a browser sends the login of a proxy in front, and its page can ask for a token
                    return None
                if isinstance(error, Refused):
                    raise
        elif scheme.lower() == "bearer":
            if not credentials:
                raise Refused("unauthorized", "This broker needs a token. Give one, or set HANMQ_TOKEN.")
            return self.authenticate(credentials.strip().encode("latin-1", "replace").decode(errors="replace"))
        raise Refused("unauthorized", "Send the token as `Authorization: Bearer`, or as the Basic password.")

    def authenticate(self, token: str) -> Grant:
        if grant := self.anonymous or self._grants.get(self._digest(token)):
            return grant
        if self._jwt_key and token.count(".") == 2:
            return _read_jwt(token.strip(), self._jwt_key, self._config.token_audience)
        raise Refused("unauthorized", "The token is not one that this broker knows.")

    def renew(self, earlier: Access, grant: Grant) -> Grant:
        """What a grant that an earlier `Access` gave is now."""
        if grant.expires is not None and self._signing == earlier._signing:
            return grant
        try:
            return self.authenticate(grant.token)
        except Refused:
            raise Refused(
                "unauthorized", "The broker's users were reloaded, and this token is no longer good."
            ) from None

    def _digest(self, token: str) -> bytes:
        return hmac.digest(self._digest_key, token.strip().encode(errors="replace"), hashlib.sha256)

    def _allows(self, origin: str, host: str) -> bool:
        origin = origin.lower()
        own = origin in (f"http://{host.lower()}", f"https://{host.lower()}")
        return not origin or own or _is_local(origin) or origin in self._origins or "*" in self._origins


def _is_local(url: str) -> bool:
    try:
        parts = urlsplit(url)
        name = parts.hostname or ""
        parts.port  # noqa: B018 - raises unless it is a number
    except ValueError:
        return False
    return "@" not in url and (is_loopback(name) or name.endswith(".localhost"))


def _read_jwt(token: str, key: jwt.Key, audience: str | None) -> Grant:
    # The library's own leeway would apply to `exp` too.
    unchecked: Any = {f"verify_{claim}": False for claim in ("iat", "nbf", "sub", "jti")}
    try:
        payload = jwt.decode(token, key, ["HS256"], unchecked | {"require": ["exp"]}, audience=audience)
        claims = msgspec.convert(payload, _Claims)
    except jwt.InvalidAudienceError:
        raise Refused("unauthorized", "The JWT's `aud` is not the broker's `token_audience`.") from None
    except Exception as error:  # anyone may send one, so whatever the parser raises is a refusal
        raise Refused("unauthorized", f"The token is not a valid JWT: {error}.") from None
    if (early := claims.nbf - time.time()) > _CLOCK_LEEWAY:
        raise Refused("unauthorized", f"The JWT is not valid for another {early:.0f} s (`nbf`). Check the clocks.")
    if claims.publish is None and claims.subscribe is None and claims.manage is None:
        raise Refused("unauthorized", "The JWT needs a `subscribe`, `publish` or `manage` claim.")
    subject = "" if claims.sub is None else quotable(str(claims.sub))
    return Grant(
        subject or "jwt",
        subject=subject,
        token=token,
        publish=claims.publish or (),
        subscribe=claims.subscribe or (),
        manage=claims.manage or (),
        exchanges=claims.exchanges,
        expires=claims.exp,
    )
