import pytest

from tests.support.wire import Error


def exchange_with(wire, kind, **queues):
    wire.command("declare", exchange="x", kind=kind)
    for queue, binding in queues.items():
        wire.declare(queue, bindings=[{"exchange": "x", **binding}])

    def reached(key="", **fields):
        routed = wire.publish("m", key, exchange="x", **fields)
        names = [queue for queue in queues if wire.command("purge", queue=queue)]
        assert routed == len(names)
        return names

    return reached


def test_topic(wire):
    reached = exchange_with(wire, "topic", one={"key": "a.*"}, two={"key": "a.#|b"})
    assert [reached(key) for key in ("a.b", "b", "c")] == [["one", "two"], ["two"], []]
    assert wire.publish("m", "a.b") == 0


def test_direct_has_no_wildcards(wire):
    reached = exchange_with(wire, "direct", one={"key": "a.*"}, two={"key": "a|b"})
    assert [reached(key) for key in ("a.b", "a.*", "a", "a|b")] == [[], ["one"], [], ["two"]]


def test_fanout_ignores_keys(broker, connect, codec):
    reached = exchange_with(connect(broker, codec), "fanout", one={"key": "a"}, two={})
    assert reached("anything") == ["one", "two"]


def test_headers(broker, connect, codec):
    reached = exchange_with(
        connect(broker, codec),
        "headers",
        both={"headers": {"lang": "en", "n": 1, "x-ignored": 1}},
        either={"headers": {"lang": "en", "n": 1}, "match": "any"},
        present={"headers": {"n": None}},
        always={},
        never={"match": "any"},
    )
    assert reached(headers={"lang": "en", "n": 1.0, "more": 0}) == ["both", "either", "present", "always"]
    assert reached(headers={"lang": "en"}) == ["either", "always"]
    assert reached(headers={"n": True}) == reached(headers={"n": "1"}) == ["present", "always"]
    assert reached() == ["always"]


def test_a_header_with_an_endless_number_is_routed_like_any_other(wire):
    exchange_with(wire, "headers", q={"headers": {"n": None}})
    wire.send('{"type":1,"extend":"","content":1,"exchange":"x","headers":{"n":1e99999999999999999999},"ref":"r"}')
    assert wire.answer("r") == {"routed": 1}


def test_bind_and_unbind(wire):
    wire.declare("q", bindings=[])
    wire.command("bind", queue="q", bindings=["a|b", "c"])
    wire.command("unbind", queue="q", bindings=["a", "absent"])
    assert [wire.publish(1, key) for key in "abcq"] == [0, 1, 1, 0]
    assert wire.declare("q", ttl=5)["settings"]["bindings"] == ["b", "c"]
    assert wire.declare("q", bindings=["d"])["settings"]["ttl"] == 5
    assert [wire.publish(1, key) for key in "bd"] == [0, 1]


def test_deleting_an_exchange_takes_its_bindings(wire):
    exchange_with(wire, "fanout", q={})
    wire.command("delete", exchange="x")
    assert wire.queue("q")["settings"]["bindings"] == []
    with pytest.raises(Error, match="not_found"):
        wire.publish(1, "", exchange="x")


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("declare", {"exchange": "x", "kind": "topic"}, "conflict"),
        ("declare", {"exchange": "x", "ttl": 1}, "bad_frame"),
        ("declare", {"queue": "new", "bindings": [{"exchange": "missing"}]}, "not_found"),
        ("declare", {"queue": "new", "bindings": [{"headers": {"a": 1}}]}, "bad_frame"),
        ("bind", {"queue": "new", "bindings": ["a"]}, "not_found"),
        ("delete", {"exchange": ""}, "conflict"),
        ("delete", {}, "bad_frame"),
    ],
)
def test_a_refused_command_changes_nothing(wire, name, arguments, error):
    exchange_with(wire, "fanout")
    with pytest.raises(Error, match=error):
        wire.command(name, **arguments)
    assert [queue["name"] for queue in wire.command("queues")] == ["dead-letter"]
    assert wire.command("exchanges") == [{"name": "", "kind": "topic"}, {"name": "x", "kind": "fanout"}]
