"""Mocks, dependency injection and older releases of pytest evaluate annotations."""

import inspect

import pytest

import hanmq_client
from hanmq import pytest_plugin
from hanmq.testing import Broker


@pytest.mark.parametrize("kind", [Broker, *(getattr(hanmq_client, name) for name in hanmq_client.__all__)])
def test_the_signatures_of_a_public_class_can_be_read(kind):
    for _, function in inspect.getmembers(kind, inspect.isfunction):
        assert inspect.signature(function).parameters


def test_the_signature_of_the_fixture_can_be_read():
    assert list(inspect.signature(pytest_plugin.hanmq_broker).parameters) == ["hanmq_config"]
