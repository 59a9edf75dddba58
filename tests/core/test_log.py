from math import inf

from hypothesis import given
from hypothesis import strategies as st

from hanmq.core.delivery.retries import gather
from hanmq.core.log.expiry import next_look
from hanmq.core.log.log import Log
from hanmq.core.log.memory import Memory
from hanmq.core.log.segment import BLANK, LATER, MAIN, SOON, Tally, lane_of, time_of
from hanmq.core.log.tail import GRAIN, Tail
from hanmq.core.ranges import END
from tests.core.logs import NOW, append, arrival, make_log


def test_prompt_messages_stay_in_one_segment_whatever_their_ttls_and_their_neighbours_delays():
    prompt, *delayed = Tail(1).cut([arrival(6, ttls=[5, inf, 9, 9, 99, 9], delays=[0, 0, 3, 3, 0, 0])], 50, NOW)
    assert (prompt.first, prompt.end, prompt.timer) == (1, 5, NOW + 5)
    assert prompt.batch.extras.expiries == [NOW + 5, NOW + 50, NOW + 50, NOW + 9]
    assert [(one.batch.extras.ids, one.due, one.expiry) for one in delayed] == [([5, 6], NOW + 3, NOW + 12)]


@given(st.lists(st.floats(0.001, 10**9), min_size=1, max_size=60))
def test_sorting_ends_with_each_message_at_most_a_grain_late(delays):
    tail, released = Tail(1), {}
    segments = [(segment, 0) for segment in tail.cut([arrival(len(delays), delays=delays)], None, NOW)]
    while segments:
        segment, sortings = segments.pop()
        assert sortings < 12
        when = time_of(segment.first)
        if lane_of(segment.first) == SOON:
            released |= dict.fromkeys(segment.batch.extras.ids, when)
        else:
            assert (lane_of(segment.first), when <= min(segment.batch.extras.dues)) == (LATER, True)
            batch = gather(segment, range(segment.first, segment.end))
            segments += [(part, sortings + 1) for part in tail.park(batch, None, NOW, when)]
    for id_, delay in enumerate(delays, 1):
        assert -1e-6 <= released[id_] - (NOW + delay) <= GRAIN + 0.002


def test_many_different_delays_make_few_segments():
    delays = [3600 + 17.3 * number for number in range(4000)]
    assert len(Tail(1).cut([arrival(4000, delays=delays)], None, NOW)) < 150


def stored_log(segments, limit):
    """A log whose segments of one message each are in the store, with gaps between them."""
    log, kept = make_log(limit), []
    for _ in range(segments):
        log.tail.next_id += 1
        [segment] = log.tail.cut([arrival(1, size=10)], None, NOW)
        segment.in_store = True
        log.add(segment)
        log._memory.trim(1)
        kept.append(segment)
    return log, kept


def test_entries_that_are_let_go_become_one_unread_stretch_and_still_count():
    log, _ = stored_log(1000, 20_000)
    assert (log.count, log.size, len(log.segments()) < 20, len(list(log.unread))) == (1000, 1000 * 10, True, 1)
    assert (log.first(0, END)[1], log.first(3, END)) == (2, 4)


def test_what_is_missing_when_a_lane_has_been_read_is_lost():
    log, segments = stored_log(100, 20_000)
    unread = [segment for segment in segments if segment.first in log.unread]
    entries = [(segment, [(segment.first, segment.end)]) for segment in unread[3:]]
    assert log.restore((0, unread[10].first), entries[:7]) is None
    assert log.restore((unread[10].first, END), entries[7:]) == Tally(3, 3, 30, 0)
    assert (log.count, log.size) == (97, 970)


def test_a_start_knows_only_the_counts():
    log = Log(Memory(2**20), Tail(10**9), {MAIN: Tally(2, 7, 70), SOON: Tally(1, 3, 30)}, lambda: None)
    assert (log.count, log.delayed, log.size, log.unread_head(), log.segments()) == (10, 3, 100, MAIN, [])


def test_a_hollowed_segment_keeps_its_positions_and_lets_the_rest_go():
    log = make_log()
    [segment] = append(log, arrival(1000, size=100))
    log.remove([(1, 400), (401, 600), (601, 1001)])
    assert list(log.sparse) == [segment]
    log.hollow(segment)
    assert [piece[1:] for piece in log.pieces()] == [(400, 401), (600, 601)]
    assert (segment.messages(600, 601).bodies, segment.messages(500, 501).kinds) == ([b"x" * 100], bytes([BLANK]))
    assert (log.size, log._memory.used < 10_000) == (200, True)


def test_a_long_log_looks_for_expired_messages_less_often():
    expiries = [NOW + number for number in range(800)]
    assert (next_look(expiries, 0), next_look(expiries, 2**40)) == (NOW + 0.05, NOW + 100)
