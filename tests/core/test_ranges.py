from hypothesis import given
from hypothesis import strategies as st

from hanmq.core.ranges import END, Ranges
from hanmq.protocol.batch import spans_of

spans = st.tuples(st.integers(0, 30), st.integers(1, 8)).map(lambda pair: (pair[0], pair[0] + pair[1]))


def ids(parts):
    return [id_ for start, end in parts for id_ in range(start, end)]


@given(st.lists(st.tuples(st.booleans(), spans)), spans)
def test_ranges_behave_as_a_set(steps, probe):
    ranges, model = Ranges(), set()
    for adding, span in steps:
        if adding:
            ranges.add(*span)
            model |= set(range(*span))
        else:
            assert ids(ranges.remove(*span)) == sorted(model & set(range(*span)))
            model -= set(range(*span))
    assert list(ranges) == spans_of(list(model))
    assert (len(ranges), ranges.first) == (len(model), min(model, default=END))
    assert ids(ranges.within(*probe)) == [id_ for id_ in range(*probe) if id_ in model]
    assert ids(ranges.outside(*probe)) == [id_ for id_ in range(*probe) if id_ not in ranges]


@given(st.sets(st.integers(0, 200)), st.sets(st.integers(0, 200)), st.sets(st.integers(0, 200)))
def test_many_spans_at_once_do_what_each_would(first, added, removed):
    ranges = Ranges(spans_of(list(first)))
    ranges.add_all(spans_of(list(added)))
    assert ids(ranges.remove_all(spans_of(list(removed)))) == sorted((first | added) & removed)
    assert list(ranges) == spans_of(list((first | added) - removed))


@given(st.lists(st.integers(0, 12)))
def test_spans_hold_each_id_once(given_ids):
    assert ids(spans_of(given_ids)) == sorted(set(given_ids))
