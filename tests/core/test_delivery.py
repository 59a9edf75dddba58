from math import inf
from types import SimpleNamespace

import pytest

from hanmq.core.admission import Capacity
from hanmq.core.delivery.credit import Credit, Holding, Suspects
from hanmq.core.delivery.overflow import Overflow
from hanmq.core.delivery.retries import Nack, moves_for
from hanmq.core.log.segment import FRONT
from tests.core.logs import NOW, append, arrival, make_backlog, take


def move_failures(backlog):
    """What the worker does with them. Returns the segments that wait, and the dead letters."""
    retries, letters = moves_for(backlog.failures, "q")
    backlog.failures_moved(len(backlog.failures))
    return [segment for retry in retries for segment in append(backlog.log, retry)], letters


def test_what_is_given_back_comes_first_and_in_order():
    backlog = make_backlog(6)
    take(backlog, most=4)
    backlog.ack([(2, 3)])
    backlog.give_back([(1, 2), (3, 5)])
    assert (backlog.waiting, take(backlog), backlog.held) == (5, [1, 3, 4, 5, 6], 5)


def test_a_retry_at_once_keeps_its_place_and_one_after_a_pause_keeps_its_id():
    backlog = make_backlog(4)
    take(backlog, most=2)
    backlog.fail([(1, 2)], Nack(), NOW)
    backlog.fail([(2, 3)], Nack(delay=0), NOW)
    [waiting], _ = move_failures(backlog)
    assert (waiting.due, waiting.failures, backlog.log.delayed, take(backlog, most=1)) == (NOW + 1, [1], 1, [2])
    backlog.promote(waiting)
    assert take(backlog) == [1, 3, 4]


def test_a_delayed_message_that_is_due_goes_behind_older_ones_and_ahead_of_newer():
    backlog = make_backlog(2)
    [delayed] = append(backlog.log, arrival(1, delays=[1]))
    append(backlog.log, arrival(2))
    backlog.promote(delayed)
    assert take(backlog) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("nack", "attempts"), [(Nack("why", 0), 2), (Nack("why", 0, "rejected"), 1)])
def test_a_message_is_dead_lettered_when_out_of_attempts_or_rejected(nack, attempts):
    backlog = make_backlog(1, max_attempts=2)
    while take(backlog):
        backlog.fail([(1, 2)], nack, NOW)
    _, [letter] = move_failures(backlog)
    extras = letter.batch.extras
    assert (letter.origin.reason, extras.attempts, extras.errors) == (nack.reason, [attempts], ["why"])
    assert (backlog.log.count, backlog.held, backlog.claimed) == (0, 0, 0)


def test_an_acked_message_stays_until_every_listener_has_passed_it():
    backlog = make_backlog(3)
    quick, slow = backlog.listen(1), backlog.listen(2)
    assert take(backlog) == take(backlog, quick) == [1, 2, 3]
    backlog.ack([(1, 4)])
    assert take(backlog, slow, 1) == [1]
    backlog.sweep()
    assert (backlog.log.count, list(backlog.log.spent)) == (2, [(2, 4)])


def test_each_listener_gets_a_retried_message_once():
    backlog = make_backlog(1)
    prompt, lagging = backlog.listen(1), backlog.listen(2)
    assert take(backlog) == take(backlog, prompt) == [1]
    backlog.fail([(1, 2)], Nack(), NOW)
    [waiting], _ = move_failures(backlog)
    late = backlog.listen(3)
    assert take(backlog, lagging) == [1]
    backlog.promote(waiting)
    assert [take(backlog, cursor) for cursor in (prompt, lagging, late)] == [[], [], [1]]


def test_without_acks_a_message_leaves_once_it_is_sent():
    backlog = make_backlog(3, require_ack=False)
    take(backlog, backlog.listen(1), 2)
    assert (backlog.log.count, take(backlog)) == (1, [3])


def test_an_expired_message_is_never_handed_out():
    backlog = make_backlog(1)
    [segment] = append(backlog.log, arrival(4, ttls=[inf, 5, 5, 50]))
    assert take(backlog, now=NOW + 5) == [1, 2, 5]
    assert backlog.log.timers.pop_due(NOW + 5) is segment


def test_overflow_drops_the_oldest_that_nobody_holds():
    backlog = make_backlog(10)
    take(backlog, most=2)
    assert Overflow(backlog).drop_oldest(3, inf, as_letters=False) == (5, None)
    assert take(backlog) == [8, 9, 10]


def holding_of(count, **settings):
    credit, holding = Credit(), Holding(make_backlog(count, **settings), Suspects())
    credit.hold(holding, (1, count + 1), None, False, 0)
    return credit, holding


def test_the_ack_timeout_runs_for_the_oldest_from_when_it_became_so():
    credit, holding = holding_of(3, ack_timeout=10)
    credit.release(holding, [(2, 3)], 4)
    assert (credit.oldest[1], credit.deadline, credit.room) == (1, 10, 98)
    credit.release(holding, [(1, 2)], 7)
    assert (credit.oldest[1], credit.deadline) == (3, 17)
    credit.release(holding, [(3, 4)], 8)
    assert (credit.oldest, credit.deadline) == (None, inf)


def test_acks_find_moved_messages_by_id():
    credit, holding = holding_of(2)
    credit.hold(holding, (FRONT, FRONT + 3), [90, 7, 50], True, 0)
    assert credit.release(holding, holding.positions_of([(2, 8)]), 0) == [(2, 3), (FRONT + 1, FRONT + 2)]
    assert len(credit.release(holding, holding.positions_of([(0, 2**200)]), 0)) == 3


def test_each_further_loss_narrows_the_portion_of_suspects():
    holding, portions = Holding(make_backlog(100), Suspects()), []
    among = 64
    for _ in range(4):
        holding.suspects.add([(1, among + 1)], among)
        portions.append(among := Credit().isolate(holding, 1, 101) - 1)
    assert portions == [64, 16, 4, 1]


class Bounded:
    def __init__(self, count):
        self.limits = SimpleNamespace(takes_memory=True, bounded=True, room=lambda: (count, inf, inf))


def test_room_is_reserved_in_all_queues_or_in_none():
    small, large = Bounded(1), Bounded(3)
    capacity = Capacity(1000)
    assert [capacity.reserve([large, small], 1, 1, 10) for _ in range(2)] == [None, small]
    assert [capacity.reserve([large], 2, 1, 10), capacity.reserve([large], 1, 1, 10)] == [None, large]
    assert Capacity(15).reserve([large, small], 2, 1, 10) is small


@pytest.mark.parametrize("listening", [False, True])
def test_expired_messages_leave_no_trace_in_the_consumers_cursor(listening):
    backlog = make_backlog(1, require_ack=False)
    append(backlog.log, arrival(200, ttls=[0, 100] * 100))
    if listening:
        assert len(take(backlog, backlog.listen(1))) == 101
    backlog.reject([(position, position + 1) for position in range(2, 202, 2)], "expired")
    move_failures(backlog)
    assert sum(1 for _ in backlog.ready.unsent) == 2  # one for each lane
