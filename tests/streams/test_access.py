import re
import time
from itertools import count, product

import jwt
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.waiting import eventually
from tests.support.wire import Error

SECRET = "s" * 32
KEYS = [".".join(words) for length in range(4) for words in product(["a", "b", "*", "#", ""], repeat=length)]
PATTERNS = st.lists(st.sampled_from(["a", "b", "*", "#", "", "a|b", "*|#"]), max_size=3).map(".".join)


def signed(**claims):
    return jwt.encode({"exp": int(time.time()) + 600, **claims}, jwt.Key.from_secret(SECRET))


def matches(pattern, key):
    """Written apart from the broker's own matching."""
    words = [{"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}.get(word, re.escape(f".{word}")) for word in pattern.split(".")]
    return re.fullmatch("".join(words) if pattern else "", f".{key}" if key else "")


@pytest.fixture
def guarded(start):
    bindings = ["#", {"exchange": "x", "key": "#"}]
    queues = {"s": {"retain": 600, "bindings": bindings}}
    return start(storage="memory", token="admin", token_secret=SECRET, queues=queues, exchanges={"x": {}})


@pytest.fixture
def boss(guarded, connect):
    return connect(guarded, token="admin")


def test_no_key_outside_a_grant_can_be_read(guarded, boss, connect):
    def publish_all():
        boss.send([{"type": 1, "extend": key, "content": x, "exchange": x} for x in ("", "x") for key in KEYS])
        boss.command("overview")

    publish_all()
    user, names, read = connect(guarded), count(), set()

    def attempt(call, *arguments, **fields):
        try:
            return call(*arguments, **fields)
        except Error as error:
            assert str(error).startswith("forbidden")
            return []

    @given(st.lists(PATTERNS, max_size=3), st.none() | st.lists(PATTERNS, min_size=1, max_size=2), st.booleans())
    def check(granted, asked, may_use_x):
        own = f"own.q.q.q.{next(names)}"
        user.command("auth", token=signed(subscribe=[*granted, own], manage=[own], exchanges=["x"] * may_use_x))
        seen = attempt(user.command, "history", queue="s", keys=asked, limit=10_000)
        attempt(user.subscribe, "s", keys=asked, last=20)
        attempt(user.subscribe, own, source="s", keys=asked, last=20, ack=True, prefetch=10_000)
        if seen:
            publish_all()
            eventually(lambda: len(user.settle()) >= 2 * min(20, len(seen)))
        user.request({"type": 6, "extend": ["s", own]})
        if boss.queue(own):
            boss.command("delete", queue=own)
        if seen:
            boss.command("purge", queue="s", limit=2 * len(KEYS))
        for message in [*seen, *user.deliveries]:
            parts = [part for pattern in granted for part in pattern.split("|")]
            assert any(matches(part, message["extend"]) for part in parts)
            assert may_use_x or message["content"] == ""
            read.add((message["queue"][0], message["content"]))
        user.deliveries.clear()

    check()
    assert read == set(product("so", ["", "x"])), "some way of reading was never tried"


def test_the_stream_s_name_grants_nothing(guarded, connect):
    user = connect(guarded, token=signed(subscribe=["s", "room.1"]))
    with pytest.raises(Error, match="forbidden.*'#' in the stream 's'.*Give `keys`"):
        user.subscribe("s")
    with pytest.raises(Error, match="forbidden.*'room.\\*'"):
        user.command("history", queue="s", keys=["room.1", "room.*"])
    assert connect(guarded, token=signed(subscribe=["room.1"])).subscribe("s", keys=["room.1"])["position"]


def test_a_new_token_ends_only_what_it_does_not_cover(guarded, boss, connect):
    user = connect(guarded, token=signed(subscribe=["room.*"], exchanges=["x"]))
    for room in "12":
        user.subscribe("s", keys=[f"room.{room}"], subscription=room)
    user.command("auth", token=signed(subscribe=["room.2"]))
    assert user.error()["subscription"] == "1"
    for key, exchange in (("room.1", ""), ("room.2", "x"), ("room.2", "")):
        boss.publish([key, exchange], key, exchange=exchange)
    assert user.contents(1) == [["room.2", ""]]


def test_a_source_needs_manage_and_its_readers_need_its_keys(guarded, connect):
    fields = {"source": "s", "keys": ["room.1"], "ack": True}
    worker = connect(guarded, token=signed(subscribe=["mine", "room.1"]))
    with pytest.raises(Error, match="forbidden.*`manage`"):
        worker.subscribe("mine", **fields)
    connect(guarded, token=signed(subscribe=["mine", "room.1"], manage=["mine"])).subscribe("mine", **fields)
    worker.subscribe("mine", **fields)
    with pytest.raises(Error, match="forbidden.*room.1"):
        connect(guarded, token=signed(subscribe=["mine"])).subscribe("mine", ack=True)


def test_a_message_carries_its_publisher_s_sub_everywhere(guarded, boss, connect):
    boss.declare("copy", source="s", max_attempts=1)
    boss.declare("plain", bindings=["k"])
    ada = connect(guarded, token=signed(sub="ada", publish=["k"]))
    with pytest.raises(Error, match="bad_frame.*`user`"):
        ada.publish(0, "k", user="bob")
    for publisher in (ada, boss, connect(guarded, token=signed(publish=["k"]))):
        publisher.publish(1, "k", headers={"user": "bob"})
    boss.subscribe("copy", ack=True)
    boss.nack((copies := boss.take(3))[0])
    for messages in (copies, boss.command("history", queue="s"), boss.command("peek", queue="plain")):
        assert [message.get("user") for message in messages] == ["ada", None, None]
    assert boss.dead_letters(1)[0]["user"] == "ada"
    boss.command("replay")
    assert boss.receive()["user"] == "ada"
