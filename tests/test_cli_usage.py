"""Some pairs of typer and click pass None for a missing argument, and report nothing."""

import pytest

from tests.support.served import hanmq


@pytest.mark.parametrize("command", ["publish", "listen", "consume", "declare", "delete", "backup", "migrate"])
def test_a_missing_argument_is_reported(broker, tmp_path, command):
    result = hanmq(command, cwd=tmp_path, env={"HANMQ_URL": broker.url})
    assert (result.returncode, "Missing argument" in result.stderr) == (2, True), result.stderr
