"""Fixtures that pytest finds in any project that has HanMQ installed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from hanmq.testing import Broker


@pytest.fixture
def hanmq_config() -> dict[str, Any]:
    """Override this to give `hanmq_broker` what a config file would hold."""
    return {}


@pytest.fixture
def hanmq_broker(hanmq_config: dict[str, Any]) -> Iterator["Broker"]:
    """A new broker in memory, with `url` and `amqp_url`."""
    from hanmq.testing import Broker  # slow to import, and every run of pytest loads this file

    with Broker(hanmq_config) as broker:
        yield broker
