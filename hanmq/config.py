"""The broker's settings. Flags beat `HANMQ_*` variables, which beat the file."""

import ipaddress
import os
import re
import sys
import time
import tomllib
from collections.abc import Container, Mapping
from functools import lru_cache
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSimError
from pydantic import AfterValidator, Field, SecretStr, TypeAdapter, ValidationError, field_validator, model_validator

from hanmq.core.cron import NAMED_LINES, next_tick
from hanmq.core.settings import Bindings, Count, Period, QueueSettings, SourceSettings, Strict, Wait, explain
from hanmq.protocol.bindings import Kind
from hanmq.protocol.errors import HanMQError, suggestion
from hanmq.storage.base import kind_of
from hanmq.storage.folder import Folder

KIB, MIB = 2**10, 2**20
DEFAULT_FILE = Path("config.toml")

# Ways of asking for another kind of storage that would otherwise make a folder of that name.
_NO_FOLDER = re.compile(r"\W*(in.?)?(mem|memory|ram)\W*|postgres(ql)?(:.*)?|.*\b(host|dbname)=.*", re.IGNORECASE)

Token = Annotated[SecretStr, Field(strict=False)]


class ConfigError(HanMQError):
    """The settings cannot be used. The message names the key."""


def _like(pattern: str, form: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"it must look like {form}")
        return text

    return AfterValidator(check)


class QueueConfig(QueueSettings, SourceSettings):
    bindings: Bindings | None = None
    prepare: Annotated[str, _like(r"[\w.]+:[\w.]+", "module:function")] | None = None


class ExchangeConfig(Strict):
    kind: Kind = "topic"


def _check_cron(line: str) -> str:
    try:
        if next_tick(line, "UTC", time.time()) == inf:
            raise ValueError("no date matches it")
    except CronSimError as error:
        fields = "minute (0-59), hour (0-23), a day that the month has, month (1-12) and weekday (0-7)"
        raise ValueError(f'{error}: give {fields}, as in "0 3 * * *"; or one of {", ".join(NAMED_LINES)}') from None
    return line


def _check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except KeyError, ValueError, OSError:
        hint = suggestion(name, available_timezones()) or "; give a name such as Europe/Berlin"
        raise ValueError(f"there is no such time zone{hint}") from None
    return name


class ScheduleConfig(Strict):
    cron: Annotated[str, AfterValidator(_check_cron)]
    timezone: Annotated[str, AfterValidator(_check_timezone)] = "UTC"
    key: str
    content: Any = ""
    exchange: str = ""
    headers: dict[str, Any] = Field(default={})
    group: str = ""
    ttl: Wait | None = None


class UserConfig(Strict):
    token: Token
    publish: list[str] = Field(default=[])
    subscribe: list[str] = Field(default=[])
    exchanges: list[str] = Field(default=[])
    manage: list[str] = Field(default=[])
    admin: bool = False


class Config(Strict):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 9993
    storage: Annotated[str, Field(min_length=1, repr=False)] = "hanmq-data"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    unroutable: Literal["dead-letter", "drop"] = "dead-letter"
    prepare_threads: Count = 256
    keepalive: Period = 20
    handshake_timeout: Period = 10
    auth_timeout: Period = 10
    shutdown_timeout: Period = 5

    max_content: Count = 16 * MIB
    max_frame: Count = 32 * MIB
    max_frame_before_auth: Count = 64 * KIB
    max_batch: Count = 100_000
    max_arguments: Count = 2 * MIB
    max_name: Count = 255
    max_headers: Count = 64 * KIB
    max_nesting: Annotated[int, Field(ge=1, le=500)] = 128
    max_queues: Count = 100_000
    max_bindings: Count = 1_000_000
    max_connections: Count = 20_000
    max_buffer: Count = 4 * MIB
    max_memory: Count = 256 * MIB
    max_lag: Count = 64 * MIB
    max_unroutable: Count = 256 * MIB
    min_free_disk: Annotated[int, Field(ge=0)] = 100 * MIB

    token: Token | None = None
    token_secret: Annotated[SecretStr, Field(min_length=32, strict=False)] | None = None
    token_audience: Annotated[str, Field(min_length=1)] | None = None
    allow_anonymous: bool = False
    origins: list[str] = Field(default=[])
    tls_cert: str | None = None
    tls_key: str | None = None

    cluster: Annotated[str, Field(min_length=1)] = "hanmq"
    advertise: Annotated[str, _like(r"([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?", "host:port")] | None = None
    allow_async_standby: bool = False

    queues: dict[str, QueueConfig] = Field(default={})
    exchanges: dict[str, ExchangeConfig] = Field(default={})
    templates: dict[str, QueueConfig] = Field(default={})
    schedules: dict[str, ScheduleConfig] = Field(default={})
    users: dict[str, UserConfig] = Field(default={})

    @property
    def on_loopback(self) -> bool:
        return is_loopback(self.host)

    @property
    def on_every_address(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    @property
    def local_host(self) -> str:
        """Where programs on this machine find the broker."""
        return "localhost" if self.on_every_address else self.host

    @field_validator("storage")
    @classmethod
    def _refuse_other_urls(cls, storage: str) -> str:
        if ("://" in storage and kind_of(storage) != "postgres") or _is_misspelt(storage, Path()):
            raise ValueError(
                'give "memory" (exactly so), a postgresql:// URL, "module:Class", or a folder, as in "./name"'
            )
        return storage

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("`tls_cert` and `tls_key` go together")
        given = {f"the user {name!r}": user.token for name, user in self.users.items()}
        if self.token is not None:
            given["the admin (`token`, or HANMQ_TOKEN)"] = self.token
        owners: dict[str, str] = {}
        for owner, secret in given.items():
            if not (token := secret.get_secret_value().strip()):
                raise ValueError(f"the `token` of {owner} is blank")
            if (first := owners.setdefault(token, owner)) != owner:
                raise ValueError(f"{first} and {owner} have the same `token`; give each its own")
        return self


def _is_misspelt(storage: str, base: Path) -> bool:
    if kind_of(storage) != "folder" or storage.startswith((".", "/", "~")):
        return False
    return bool(_NO_FOLDER.fullmatch(storage)) and not Folder(base / storage).database.exists()


@lru_cache(64)  # each handshake asks twice
def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_config(values: Mapping[str, Any]) -> Config:
    try:
        return Config.model_validate(dict(values))
    except ValidationError as error:
        raise ConfigError(f"Bad configuration: {explain(error)}") from None


def make_importable(folder: Path) -> None:
    """So that hooks and stores are found there too."""
    if (path := str(folder.absolute())) not in sys.path:
        sys.path.append(path)


def load_config(file: Path | None, **flags: object) -> Config:
    if file is None:
        make_importable(Path())
        file = DEFAULT_FILE if DEFAULT_FILE.exists() else None
    given = {name: value for name, value in flags.items() if value is not None}
    return parse_config((read_config_file(file) if file else {}) | _from_environment(given) | given)


def read_config_file(file: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(file.read_text("utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it with the encoding UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{file} is not valid TOML: {error}.") from None
    make_importable(file.parent)
    # Paths in the file are relative to it, so the broker finds the same data from any directory.
    for key in ("storage", "tls_cert", "tls_key"):
        path = values.get(key)
        if not path or not isinstance(path, str) or "://" in path:
            continue
        if kind_of(path) == "folder" and not _is_misspelt(path, file.parent):
            values[key] = str(file.parent.absolute() / Path(path).expanduser())
    return values


def _from_environment(overridden: Container[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, field in Config.model_fields.items():
        variable = f"HANMQ_{name.upper()}"
        text = os.environ.get(variable, "").strip()
        # Kubernetes and Docker's links set NAME_PORT=tcp://host:port for a service of that name.
        if not text or name in overridden or (name == "port" and re.match(r"(tcp|udp|sctp)://", text)):
            continue
        if field.annotation not in (int, float, bool):
            values[name] = [part.strip() for part in text.split(",")] if name == "origins" else text
            continue
        try:
            values[name] = TypeAdapter(field.annotation).validate_strings(text)
        except ValidationError as error:
            raise ConfigError(f"Bad configuration: {variable}: {explain(error)}") from None
    return values
