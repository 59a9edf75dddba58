import json
from functools import cache
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hanmq.core.access import Grant
from hanmq.core.routing.exchanges import TopicExchange
from hanmq.protocol.batch import Batch
from hanmq.protocol.bindings import Binding
from hanmq.protocol.errors import Refused

CASES = json.loads((Path(__file__).parents[1] / "data/topic-routing.json").read_text())


def bound(patterns):
    exchange = TopicExchange()
    for pattern in patterns:
        exchange.bind(Binding(key=pattern), pattern)
    return exchange


def route(exchange, key):
    return exchange.route(Batch([key], [b""], b"\0"))[0]


@cache
def reference(pattern, key):
    if not pattern:
        return not key
    if pattern[0] == "#":
        return any(reference(pattern[1:], key[skip:]) for skip in range(len(key) + 1))
    return bool(key) and pattern[0] in ("*", key[0]) and reference(pattern[1:], key[1:])


def matches(pattern, key):
    return reference(*(tuple(text.split(".")) if text else () for text in (pattern, key)))


texts = st.lists(st.sampled_from(["a", "b", "A", "", "*", "#"]), max_size=5).map(".".join)


def test_rabbitmqs_cases_route_through_a_broker(wire):
    for number, pattern in enumerate(CASES["bindings"]):
        wire.declare(f"q{number}", bindings=[pattern])
    for case in CASES["cases"]:
        assert wire.publish("x", case["key"]) == len(case["matches"])
    for number, pattern in enumerate(CASES["bindings"]):
        arrived = [message["extend"] for message in wire.command("peek", queue=f"q{number}")]
        assert arrived == [case["key"] for case in CASES["cases"] if pattern in case["matches"]]


@given(st.sets(texts), st.sets(texts), st.lists(texts))
def test_the_router_agrees_with_a_plain_matcher(kept, removed, keys):
    exchange = bound(kept | removed)
    for key in keys:
        route(exchange, key)
    for pattern in removed - kept:
        exchange.unbind(Binding(key=pattern), pattern)
    for key in keys:
        assert route(exchange, key) == {pattern for pattern in kept if matches(pattern, key)}


def test_a_pattern_that_would_make_a_backtracking_matcher_hang():
    assert not route(bound([".".join(["#", "a"] * 60) + ".b"]), ".".join("a" * 127))


def covers(granted, asked):
    try:
        Grant("u", subscribe=[granted]).check_subscribe(asked, [])
    except Refused:
        return False
    return True


@given(texts, texts, st.lists(texts, max_size=30))
def test_a_covered_pattern_matches_no_key_outside_its_grant(granted, asked, keys):
    if covers(granted, asked):
        for key in [*keys, asked.replace("#", "x.y").replace("*", "z")]:
            assert matches(granted, key) or not matches(asked, key)


@pytest.mark.parametrize(
    ("granted", "asked", "covered"),
    [
        ("a.*", "a.b", True),
        ("a.*", "a.*", True),
        ("a.*", "a.#", False),
        ("a.b", "a.*", False),
        ("a.#", "a", True),
        ("a.#", "a.*.#", True),
        ("a.#", "#", False),
        ("a.#", "a.b|c", False),
        ("a.#|c", "a.b|c", True),
        ("#", "dead-letter", False),
        ("dead-letter", "dead-letter", True),
    ],
)
def test_what_a_grant_covers(granted, asked, covered):
    assert covers(granted, asked) is covered
