import os
import subprocess

import pytest

from tests.support.javascript import CASES, RUN_CASE
from tests.support.served import ROOT

pytestmark = pytest.mark.system

TYPED = """
import { Digits, HanMQ, HanMQError } from "hanmq-client";
const client = new HanMQ(["ws://a", "ws://b"], { token: async () => "t" });
const routed: number = await client.publish({ n: 1, id: 2n ** 63n, price: new Digits("19.90") }, "k", { ttl: 5 });
await client.subscribe<{ n: number }>("q", (message) => message.nack({ delay: message.content.n }), { ack: true });
const room = await client.subscribe("chat", ({ user }) => user, { keys: ["a"], since: new Date(), remember: true });
await client.history("chat", { before: room.position }).then(() => room.unsubscribe());
// @ts-expect-error
await client.publish(1, "k", { tll: 5 });
export const code = (error: HanMQError): string => error.code;
"""


@pytest.mark.timeout(300)
def test_the_client_in_node(env):
    subprocess.run(["node", ROOT / "tests/system/client.test.mjs"], env=os.environ | env, check=True, timeout=200)


@pytest.mark.parametrize("name", CASES)
def test_the_client_in_chromium(page, site, env, name):
    page.goto(site)
    assert page.evaluate(RUN_CASE, [name, env]) == "passed"


def test_a_handler_can_unsubscribe_in_a_browser_whose_stack_traces_tell_nothing(page, site, env):
    page.goto(site)
    page.evaluate("() => { Error.prepareStackTrace = () => '' }")
    assert page.evaluate(RUN_CASE, ["a handler can await unsubscribe", env]) == "passed"


def test_the_package_installs_with_its_types(tmp_path):
    (tmp_path / "use.mts").write_text(TYPED)
    subprocess.run(
        ["npm", "install", "--offline", "--install-links", "--prefix", tmp_path, ROOT / "client/js"], check=True
    )
    flags = ["--noEmit", "--strict", "--module", "nodenext", "--target", "es2022"]
    subprocess.run([ROOT / ".tools/node/node_modules/.bin/tsc", *flags, "use.mts"], cwd=tmp_path, check=True)
