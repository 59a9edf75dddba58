"""A queue's settings, as the config file and the `declare` command give them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from hanmq.core.rounds import DEFAULT_TRANSFER_SIZE, LARGEST_TRANSFER_SIZE
from hanmq.protocol.bindings import Binding, parse_bindings
from hanmq.protocol.errors import Refused, suggestion
from hanmq.protocol.messages import LONGEST_WAIT
from hanmq.protocol.reading import Keys, Start, parse_keys, parse_start

DEAD_LETTER = "dead-letter"
_UNITS = "durations are seconds, and sizes are bytes"


def _bindings(written: object) -> list[Binding]:
    try:
        return parse_bindings(written)
    except Refused as error:
        raise ValueError(error.reason) from None


def _dead_letter(target: object) -> object:
    if target is False or (isinstance(target, str) and target):
        return target
    raise ValueError("give a queue's name, or false to discard")


Wait = Annotated[float, Field(ge=0, le=LONGEST_WAIT)]
Period = Annotated[float, Field(gt=0, le=LONGEST_WAIT)]
Count = Annotated[int, Field(ge=1, le=2**53)]
Bindings = Annotated[list[Binding], PlainValidator(_bindings)]


class Strict(BaseModel):
    """A table that takes no unknown key and converts no value."""

    model_config = ConfigDict(strict=True, defer_build=True)

    in_file: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given if isinstance(given, dict) else ():
            if key not in known:
                table = cls.in_file and isinstance(given[key], dict)
                dotted = '; a name with dots needs quotes, as in [queues."a.b"]' if table else ""
                if key == "streams":
                    raise ValueError("unknown key `streams`; a stream is a table under `queues` that has `retain`")
                meant = "transfer_size" if key == "priority" else key
                raise ValueError(f"unknown key `{key}`{suggestion(meant, known) or dotted}")
        return given


def explain(error: ValidationError) -> str:
    """The faults as one line that names each key. It leaves values out, as they may be secrets."""
    faults = []
    for fault in error.errors():
        where = ".".join(map(str, fault["loc"]))
        what = fault["msg"].removeprefix("Value error, ")
        if fault["type"] in ("int_type", "float_type") and isinstance(fault["input"], str):
            units = "it counts deliveries a second" if where.endswith("rate_limit") else _UNITS
            what += ", with no quotes" + ("" if where in ("before", "after", "limit") else f" or unit: {units}")
        faults.append(f"`{where}`: {what}" if where else what)
    return "; ".join(faults)


class QueueSettings(Strict):
    transfer_size: Annotated[int, Field(ge=1, le=LARGEST_TRANSFER_SIZE)] = DEFAULT_TRANSFER_SIZE
    durable: bool = True
    require_ack: bool = False
    prepare_timeout: Period = 30
    max_attempts: Count = 10
    retry_delay: Wait = 1
    max_retry_delay: Wait = 60
    ack_timeout: Period = 1800
    ttl: Wait | None = None
    max_messages: Count | None = None
    max_bytes: Count | None = None
    overflow: Literal["reject", "drop_oldest"] = "reject"
    dead_letter: Annotated[Any, PlainValidator(_dead_letter)] = DEAD_LETTER
    expires: Period | None = None
    retain: Period | None = None
    dedup_window: Wait = 3600
    paused: bool = False
    rate_limit: Annotated[float, Field(ge=1e-9, le=1e9)] | None = None

    def pause_after(self, failures: int) -> float:
        return min(self.retry_delay * 2.0 ** min(failures - 1, 64), self.max_retry_delay)

    def given(self) -> dict[str, Any]:
        """The settings that were written out, as against defaults."""
        return {name: getattr(self, name) for name in QueueSettings.model_fields if name in self.model_fields_set}


class SourceSettings(Strict):
    """Where a queue takes its messages from, in place of bindings. `hanmq.protocol.reading` checks the values."""

    source: str | None = None
    keys: Any = None
    after: Any = None
    since: Any = None
    last: Any = None

    def reading(self) -> tuple[Keys | None, Start | None]:
        keys, start = parse_keys(self.keys), parse_start(self.after, self.since, self.last)
        if self.source is None and (keys or start):
            mend = "Name a stream as `source`, or use `bindings`."
            raise Refused(
                "bad_frame", f"`keys`, `after`, `since` and `last` say what a queue takes from a stream. {mend}"
            )
        return keys, start
