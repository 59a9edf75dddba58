from hanmq.server.budget import InputBudget

MIB = 2**20


def test_past_the_limit_two_read_on_and_the_rest_take_turns():
    budget, woken = InputBudget(MIB), []
    a, b, c, d = (lambda name=name: woken.append(name) for name in "abcd")
    assert [budget.hold(one, 2 * MIB, 0) for one in (a, b, c, d)] == [True, True, False, False]
    assert budget.hold(lambda: None, 1000, 0)
    assert (budget.blocks_others(a, 1), budget.blocks_others(c, 1)) == (True, False)
    budget.hold(a, 0, 5)
    assert (woken, budget.hold(c, 3 * MIB, 5), budget.hold(d, 2 * MIB, 5)) == (["c"], True, False)
