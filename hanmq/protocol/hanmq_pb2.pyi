from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("publish", "ack", "delivery", "confirm", "replies")
    PUBLISH_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    publish: Publish
    ack: Ack
    delivery: Delivery
    confirm: Confirm
    replies: Replies
    def __init__(self, publish: _Optional[_Union[Publish, _Mapping]] = ..., ack: _Optional[_Union[Ack, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., confirm: _Optional[_Union[Confirm, _Mapping]] = ..., replies: _Optional[_Union[Replies, _Mapping]] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("keys", "contents", "kinds", "dates", "headers", "stamp")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CONTENTS_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    DATES_FIELD_NUMBER: _ClassVar[int]
    HEADERS_FIELD_NUMBER: _ClassVar[int]
    STAMP_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[str]
    contents: _containers.RepeatedScalarFieldContainer[bytes]
    kinds: bytes
    dates: _containers.RepeatedScalarFieldContainer[bytes]
    headers: _containers.RepeatedScalarFieldContainer[bytes]
    stamp: bytes
    def __init__(self, keys: _Optional[_Iterable[str]] = ..., contents: _Optional[_Iterable[bytes]] = ..., kinds: _Optional[bytes] = ..., dates: _Optional[_Iterable[bytes]] = ..., headers: _Optional[_Iterable[bytes]] = ..., stamp: _Optional[bytes] = ...) -> None: ...

class Publish(_message.Message):
    __slots__ = ("batch", "exchange", "ttl", "delay", "ref", "ttls", "delays", "jobs", "number", "answered", "request")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    DELAY_FIELD_NUMBER: _ClassVar[int]
    REF_FIELD_NUMBER: _ClassVar[int]
    TTLS_FIELD_NUMBER: _ClassVar[int]
    DELAYS_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    ANSWERED_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    exchange: str
    ttl: float
    delay: float
    ref: int
    ttls: _containers.RepeatedScalarFieldContainer[float]
    delays: _containers.RepeatedScalarFieldContainer[float]
    jobs: Jobs
    number: int
    answered: int
    request: bool
    def __init__(self, batch: _Optional[_Union[Batch, _Mapping]] = ..., exchange: _Optional[str] = ..., ttl: _Optional[float] = ..., delay: _Optional[float] = ..., ref: _Optional[int] = ..., ttls: _Optional[_Iterable[float]] = ..., delays: _Optional[_Iterable[float]] = ..., jobs: _Optional[_Union[Jobs, _Mapping]] = ..., number: _Optional[int] = ..., answered: _Optional[int] = ..., request: _Optional[bool] = ...) -> None: ...

class Replies(_message.Message):
    __slots__ = ("batch", "refs")
    BATCH_FIELD_NUMBER: _ClassVar[int]
    REFS_FIELD_NUMBER: _ClassVar[int]
    batch: Batch
    refs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, batch: _Optional[_Union[Batch, _Mapping]] = ..., refs: _Optional[_Iterable[int]] = ...) -> None: ...

class Jobs(_message.Message):
    __slots__ = ("dedup_ids", "groups", "ats", "reply_tos", "users")
    DEDUP_IDS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    ATS_FIELD_NUMBER: _ClassVar[int]
    REPLY_TOS_FIELD_NUMBER: _ClassVar[int]
    USERS_FIELD_NUMBER: _ClassVar[int]
    dedup_ids: _containers.RepeatedScalarFieldContainer[str]
    groups: _containers.RepeatedScalarFieldContainer[str]
    ats: _containers.RepeatedScalarFieldContainer[float]
    reply_tos: _containers.RepeatedScalarFieldContainer[str]
    users: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, dedup_ids: _Optional[_Iterable[str]] = ..., groups: _Optional[_Iterable[str]] = ..., ats: _Optional[_Iterable[float]] = ..., reply_tos: _Optional[_Iterable[str]] = ..., users: _Optional[_Iterable[str]] = ...) -> None: ...

class Confirm(_message.Message):
    __slots__ = ("ref", "routed", "refusals", "duplicates")
    REF_FIELD_NUMBER: _ClassVar[int]
    ROUTED_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    DUPLICATES_FIELD_NUMBER: _ClassVar[int]
    ref: int
    routed: _containers.RepeatedScalarFieldContainer[int]
    refusals: _containers.RepeatedCompositeFieldContainer[Refusal]
    duplicates: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ref: _Optional[int] = ..., routed: _Optional[_Iterable[int]] = ..., refusals: _Optional[_Iterable[_Union[Refusal, _Mapping]]] = ..., duplicates: _Optional[_Iterable[int]] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("index", "code", "reason")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    index: int
    code: str
    reason: str
    def __init__(self, index: _Optional[int] = ..., code: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("queue", "first", "batch", "attempts", "ids", "subscription", "jobs")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    SUBSCRIPTION_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    queue: str
    first: int
    batch: Batch
    attempts: _containers.RepeatedScalarFieldContainer[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    subscription: str
    jobs: Jobs
    def __init__(self, queue: _Optional[str] = ..., first: _Optional[int] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., attempts: _Optional[_Iterable[int]] = ..., ids: _Optional[_Iterable[int]] = ..., subscription: _Optional[str] = ..., jobs: _Optional[_Union[Jobs, _Mapping]] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("queue", "spans", "ref")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    SPANS_FIELD_NUMBER: _ClassVar[int]
    REF_FIELD_NUMBER: _ClassVar[int]
    queue: str
    spans: _containers.RepeatedScalarFieldContainer[int]
    ref: int
    def __init__(self, queue: _Optional[str] = ..., spans: _Optional[_Iterable[int]] = ..., ref: _Optional[int] = ...) -> None: ...
