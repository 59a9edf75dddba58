"""The methods, and how their arguments are written.

o h l q   an unsigned number of 1, 2, 4 or 8 bytes      s  a short string, as text
b         a bit; those in a row share a byte            S  a long string, as bytes
_         two reserved bytes                            t  a table
"""

from typing import Any, NamedTuple

from hanmq.protocol.amqp.errors import Fault, Reply, unmet
from hanmq.protocol.amqp.frames import METHOD, frame
from hanmq.protocol.amqp.tables import read_table, short, sized, write_table

_WIDTHS = {"o": 1, "h": 2, "l": 4, "q": 8, "_": 2, "s": 1, "S": 4, "t": 4}


class Method(NamedTuple):
    name: str
    code: bytes
    """Its class and its number in that."""
    arguments: str

    def frame(self, channel: int, *values: Any) -> bytes:
        payload, bit = bytearray(self.code), 0
        for form, value in zip(self.arguments, values, strict=True):
            if form == "b":
                payload += b"\0" * (bit == 0)
                payload[-1] |= value << bit
            elif form == "s":
                payload += short(value)
            elif form in "St":
                payload += sized(value if form == "S" else write_table(value))
            else:
                payload += value.to_bytes(_WIDTHS[form])
            bit = bit + 1 if form == "b" else 0
        return frame(METHOD, channel, bytes(payload))

    def read(self, payload: bytes, depth: int) -> list[Any]:
        values: list[Any] = []
        at, bit = 4, 0
        for form in self.arguments:
            if form == "b":
                at += bit == 0
                values.append(bool(int.from_bytes(payload[at - 1 : at]) >> bit & 1))
            else:
                start, at = at, at + _WIDTHS[form]
                number = int.from_bytes(payload[start:at])
                start, at = at, at + number * (form in "sSt")
                if form != "_" and at <= len(payload):
                    values.append(_sized_value(form, payload[start:at], depth) if form in "sSt" else number)
            bit = bit + 1 if form == "b" else 0
        if at != len(payload):
            raise Fault(
                Reply.FRAME_ERROR, f"The frame is too {'short' if at > len(payload) else 'long'} for {self.name}."
            )
        return values


def _sized_value(form: str, data: bytes, depth: int) -> object:
    if form != "s":
        return data if form == "S" else read_table(data, depth)
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise unmet(f"The name or key {data!r} is not UTF-8.") from None


_BY_CODE: dict[bytes, Method] = {}
_CLASSES = {"connection": 10, "channel": 20, "exchange": 40, "queue": 50, "basic": 60, "confirm": 85, "tx": 90}


def _method(name: str, number: int, arguments: str = "") -> Method:
    code = _CLASSES[name.partition(".")[0]].to_bytes(2) + number.to_bytes(2)
    return _BY_CODE.setdefault(code, Method(name, code, arguments))


def closing(fault: Fault, cause: bytes) -> tuple[int, str, int, int]:
    """The arguments of a close. `cause` begins with the code of the method that is at fault, if any is."""
    return fault.reply, str(fault), int.from_bytes(cause[:2]), int.from_bytes(cause[2:4])


def method_in(payload: bytes) -> Method:
    if (method := _BY_CODE.get(payload[:4])) is None:
        numbers = f"{int.from_bytes(payload[:2])}.{int.from_bytes(payload[2:4])}"
        raise Fault(Reply.NOT_IMPLEMENTED if len(payload) >= 4 else Reply.FRAME_ERROR, f"There is no method {numbers}.")
    return method


CONNECTION_START = _method("connection.start", 10, "ootSS")
CONNECTION_START_OK = _method("connection.start-ok", 11, "tsSs")
CONNECTION_TUNE = _method("connection.tune", 30, "hlh")
CONNECTION_TUNE_OK = _method("connection.tune-ok", 31, "hlh")
CONNECTION_OPEN = _method("connection.open", 40, "ssb")
CONNECTION_OPEN_OK = _method("connection.open-ok", 41, "s")
CONNECTION_CLOSE = _method("connection.close", 50, "hshh")
CONNECTION_CLOSE_OK = _method("connection.close-ok", 51)
CONNECTION_BLOCKED = _method("connection.blocked", 60, "s")
CONNECTION_UNBLOCKED = _method("connection.unblocked", 61)
CONNECTION_UPDATE_SECRET = _method("connection.update-secret", 70, "Ss")
CONNECTION_UPDATE_SECRET_OK = _method("connection.update-secret-ok", 71)

CHANNEL_OPEN = _method("channel.open", 10, "s")
CHANNEL_OPEN_OK = _method("channel.open-ok", 11, "S")
CHANNEL_FLOW = _method("channel.flow", 20, "b")
CHANNEL_FLOW_OK = _method("channel.flow-ok", 21, "b")
CHANNEL_CLOSE = _method("channel.close", 40, "hshh")
CHANNEL_CLOSE_OK = _method("channel.close-ok", 41)

EXCHANGE_DECLARE = _method("exchange.declare", 10, "_ssbbbbbt")
EXCHANGE_DECLARE_OK = _method("exchange.declare-ok", 11)
EXCHANGE_DELETE = _method("exchange.delete", 20, "_sbb")
EXCHANGE_DELETE_OK = _method("exchange.delete-ok", 21)
EXCHANGE_BIND = _method("exchange.bind", 30, "_sssbt")
EXCHANGE_BIND_OK = _method("exchange.bind-ok", 31)
EXCHANGE_UNBIND = _method("exchange.unbind", 40, "_sssbt")
EXCHANGE_UNBIND_OK = _method("exchange.unbind-ok", 51)

QUEUE_DECLARE = _method("queue.declare", 10, "_sbbbbbt")
QUEUE_DECLARE_OK = _method("queue.declare-ok", 11, "sll")
QUEUE_BIND = _method("queue.bind", 20, "_sssbt")
QUEUE_BIND_OK = _method("queue.bind-ok", 21)
QUEUE_PURGE = _method("queue.purge", 30, "_sb")
QUEUE_PURGE_OK = _method("queue.purge-ok", 31, "l")
QUEUE_DELETE = _method("queue.delete", 40, "_sbbb")
QUEUE_DELETE_OK = _method("queue.delete-ok", 41, "l")
QUEUE_UNBIND = _method("queue.unbind", 50, "_ssst")
QUEUE_UNBIND_OK = _method("queue.unbind-ok", 51)

QOS = _method("basic.qos", 10, "lhb")
QOS_OK = _method("basic.qos-ok", 11)
CONSUME = _method("basic.consume", 20, "_ssbbbbt")
CONSUME_OK = _method("basic.consume-ok", 21, "s")
CANCEL = _method("basic.cancel", 30, "sb")
CANCEL_OK = _method("basic.cancel-ok", 31, "s")
PUBLISH = _method("basic.publish", 40, "_ssbb")
RETURN = _method("basic.return", 50, "hsss")
DELIVER = _method("basic.deliver", 60, "sqbss")
GET = _method("basic.get", 70, "_sb")
GET_OK = _method("basic.get-ok", 71, "qbssl")
GET_EMPTY = _method("basic.get-empty", 72, "s")
ACK = _method("basic.ack", 80, "qb")
REJECT = _method("basic.reject", 90, "qb")
RECOVER_ASYNC = _method("basic.recover-async", 100, "b")
RECOVER = _method("basic.recover", 110, "b")
RECOVER_OK = _method("basic.recover-ok", 111)
NACK = _method("basic.nack", 120, "qbb")

CONFIRM_SELECT = _method("confirm.select", 10, "b")
CONFIRM_SELECT_OK = _method("confirm.select-ok", 11)
TX_SELECT = _method("tx.select", 10)
TX_SELECT_OK = _method("tx.select-ok", 11)
TX_COMMIT = _method("tx.commit", 20)
TX_COMMIT_OK = _method("tx.commit-ok", 21)
TX_ROLLBACK = _method("tx.rollback", 30)
TX_ROLLBACK_OK = _method("tx.rollback-ok", 31)
