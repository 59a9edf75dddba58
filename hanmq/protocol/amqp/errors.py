"""Reply codes. A fault closes its channel, or the whole connection if its code says so."""

from enum import IntEnum

from hanmq.protocol.errors import Code, InUse, Locked, Refused


class Reply(IntEnum):
    NO_ROUTE = 312
    CONNECTION_FORCED = 320
    ACCESS_REFUSED = 403
    NOT_FOUND = 404
    RESOURCE_LOCKED = 405
    PRECONDITION_FAILED = 406
    FRAME_ERROR = 501
    SYNTAX_ERROR = 502
    COMMAND_INVALID = 503
    CHANNEL_ERROR = 504
    UNEXPECTED_FRAME = 505
    RESOURCE_ERROR = 506
    NOT_ALLOWED = 530
    NOT_IMPLEMENTED = 540


_REPLIES: dict[Code | type, Reply] = {
    Locked: Reply.RESOURCE_LOCKED,
    InUse: Reply.ACCESS_REFUSED,
    "not_found": Reply.NOT_FOUND,
    "forbidden": Reply.ACCESS_REFUSED,
    "unauthorized": Reply.ACCESS_REFUSED,
}


class Fault(Exception):
    def __init__(self, reply: Reply, reason: str) -> None:
        super().__init__(f"{reply.name} - {reason}")
        self.reply = reply

    @property
    def closes_connection(self) -> bool:
        return not Reply.ACCESS_REFUSED <= self.reply <= Reply.PRECONDITION_FAILED


def unmet(reason: str) -> Fault:
    return Fault(Reply.PRECONDITION_FAILED, reason)


def fault_of(error: Fault | Refused) -> Fault:
    if isinstance(error, Fault):
        return error
    return Fault(_REPLIES.get(type(error)) or _REPLIES.get(error.code, Reply.PRECONDITION_FAILED), error.reason)
