from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from hanmq.core.rounds import Rounds


def dealt(sizes, rooms, supply=None, **options):
    rounds, order, supply = Rounds(), [], dict(supply or {})
    for source, size in sizes.items():
        rounds.join(source, size)

    def take(source, most):
        count = min(most, supply.get(source, most))
        if source in supply:
            supply[source] -= count
        order.extend([source] * count)
        return count

    for room in rooms:
        rounds.deal(room, take, **options)
    return order


def test_rounds_are_exact_when_room_comes_one_at_a_time():
    assert "".join(dealt({"a": 3, "b": 1, "c": 2}, [1] * 12)) == "aaabccaaabcc"


def test_a_source_that_runs_dry_leaves_its_room_to_the_others():
    assert "".join(dealt({"a": 10, "b": 1}, [8], {"a": 2})) == "aabbbbbb"


@given(
    st.lists(st.integers(1, 10), min_size=2, max_size=6), st.lists(st.integers(1, 300), min_size=1), st.integers(0, 200)
)
def test_shares_stay_within_one_turn(sizes, rooms, horizon):
    counts = Counter(dealt(dict(enumerate(sizes)), rooms, horizon=horizon))
    assert counts.total() == sum(rooms)
    for source, size in enumerate(sizes):
        assert abs(counts[source] - sum(rooms) * size / sum(sizes)) <= size * max(1, horizon // sum(sizes))
