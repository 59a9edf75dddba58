"""Other people's test suites, as they publish them."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.served import ROOT

pytestmark = [pytest.mark.amqp, pytest.mark.timeout(600)]

TOOLS = ROOT / ".tools/amqp"
AIO_PIKA = ["amqp", "rpc", "master", "nowait", "consumer_cancel_recovery"]
SUITES = {
    # Those left out dial another host, and need `x-max-priority`.
    "amqp": (["t/integration/test_rmq.py", "-k", "not tls", "-p", "no:aiomisc"], 12),
    "kombu": (["t/integration/test_py_amqp.py", "-k", "not test_PyAMQPPriority", "-p", "no:aiomisc"], 47),
    "aio_pika": ([*(f"tests/test_{name}.py" for name in AIO_PIKA), "-p", "in_place_of_docker"], 330),
}


@pytest.mark.parametrize("name", SUITES)
def test_all_that_pass_on_rabbitmq_pass(serve, name):
    broker = serve(env={"HANMQ_TOKEN": "guest", "HANMQ_MAX_CONTENT": str(2**25)})
    folder, (arguments, count) = next(filter(Path.is_dir, TOOLS.glob(f"suites/{name}-*"))), SUITES[name]
    env = {"RABBITMQ_HOST": "127.0.0.1", "RABBITMQ_5672_TCP": str(broker.port)}
    env["PYTHONPATH"] = os.pathsep.join([str(folder), str(ROOT / "tests/amqp/programs")])
    command = [TOOLS / "bin/python", "-m", "pytest", "-q", "-o", "log_cli=false", "--tb=short", "--rootdir", folder]
    result = subprocess.run([*command, *arguments], cwd=folder, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= count
