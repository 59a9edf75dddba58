import pytest

from tests.faults.soak import soak

pytestmark = pytest.mark.faults


def test_kills_at_random_moments_lose_no_confirmed_message(tmp_path):
    counts = soak(tmp_path, kills=15, seed=3)
    assert (counts["lost"], counts["invented"], counts["stored twice"]) == (0, 0, 0)
    assert counts["confirmed"] > counts["of them over AMQP"] > 0 < counts["received over AMQP"]
