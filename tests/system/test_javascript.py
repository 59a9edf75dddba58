import os
import subprocess

import pytest

from tests.support.served import ROOT, free_port

pytestmark = pytest.mark.system

TYPED = """
import { HanMQ, HanMQError } from "hanmq-client";
const client = new HanMQ(["ws://a", "ws://b"], { token: async () => "t" });
const routed: number = await client.publish({ n: 1 }, "k", { ttl: 5 });
await client.subscribe<{ n: number }>("q", (message) => message.nack({ delay: message.content.n }), { ack: true });
// @ts-expect-error
await client.publish(1, "k", { tll: 5 });
export const code = (error: HanMQError): string => error.code;
"""


def test_the_client_in_node(start):
    secret = "s" * 32
    env = {
        "OPEN_URL": start(max_frame=10**6, keepalive=1).url,
        "GUARDED_URL": start(storage="memory", token_secret=secret, token="admin").url,
        "DEAD_URL": f"ws://127.0.0.1:{free_port()}",
        "SECRET": secret,
    }
    subprocess.run(["node", ROOT / "tests/system/client.test.mjs"], env=os.environ | env, check=True, timeout=100)


def test_the_package_installs_with_its_types(tmp_path):
    (tmp_path / "use.mts").write_text(TYPED)
    subprocess.run(
        ["npm", "install", "--offline", "--install-links", "--prefix", tmp_path, ROOT / "client/js"], check=True
    )
    flags = ["--noEmit", "--strict", "--module", "nodenext", "--target", "es2022"]
    subprocess.run([ROOT / ".tools/node/node_modules/.bin/tsc", *flags, "use.mts"], cwd=tmp_path, check=True)
