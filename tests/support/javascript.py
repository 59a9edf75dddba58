"""The cases of the JavaScript client, for a browser to run."""

import re

from tests.support.served import ROOT

CASES = re.findall(r'(?m)^  async "(.*)"\(', (ROOT / "tests/system/client.cases.mjs").read_text())
RUN_CASE = "async ([name, env]) => (await import('/tests/system/client.cases.mjs')).run(name, env, WebSocket)"
