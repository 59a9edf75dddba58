from collections import Counter

import pytest

from hanmq.broker.persist import recovery
from tests.faults.flips import Sample

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return Sample(tmp_path_factory.mktemp("sample"))


def test_no_flipped_bit_loses_a_message_in_silence(sample):
    assert Counter(map(sample.flip, range(150))).keys() == {"whole", "reported", "refused"}


def test_a_broker_that_overlooks_a_shortened_log_is_caught(sample, monkeypatch):
    monkeypatch.setattr(recovery, "commits_lost", lambda _: None)
    with pytest.raises(AssertionError, match=r"messages are missing, and \d+ were reported"):
        for seed in range(150):
            sample.flip(seed)
