import re
from datetime import datetime

import pytest
import trustme
from websockets.exceptions import InvalidStatus

from hanmq_client import Consumer, Producer
from tests.cluster.brokers import health, settled
from tests.support.served import get, metric
from tests.support.wire import Error

pytestmark = pytest.mark.cluster


def test_a_standby_relays_clients_and_answers_for_itself(database, node, connect, codec):
    active, standby = node(database), node(database)
    assert [health(broker) for broker in (active, standby)] == [
        {"status": "ok", "role": role, "epoch": 1} for role in ("active", "standby")
    ]
    wire = connect(standby, codec)
    wire.subscribe("q", ack=True)
    wire.publish("x" * 10**7, "q")
    assert len(wire.receive()["content"]) == 10**7
    assert (metric(standby, 'hanmq_role{role="standby"}'), metric(standby, "hanmq_connections")) == (1, 1)
    assert "hanmq_queue_ready" not in get(standby, "/metrics").text
    wire.drop()
    direct = connect(active)
    direct.subscribe("q", ack=True)
    assert direct.receive()["attempt"] == 2


def test_relaying_bypasses_no_check(database, node, connect):
    node(database)
    with pytest.raises(InvalidStatus, match="403"):
        connect(node(database), headers={"Origin": "https://other.example"})
    with pytest.raises(InvalidStatus, match="503"):
        connect(node(database, 'token = "t"'))


def test_every_node_accepts_the_one_generated_token(database, node, connect):
    active, standby = (node(database, 'host = "0.0.0.0"\nadvertise = "127.0.0.1"') for _ in range(2))
    [token] = re.findall(r"once: (\S+)", active.printed + standby.printed)
    assert get(standby, "/metrics", {"Authorization": f"Bearer {token}"}).status == 200
    assert connect(standby, token=token).command("overview")["epoch"] == 1
    with pytest.raises(Error, match="unauthorized"):
        connect(standby).command("queues")
    with pytest.raises(InvalidStatus, match="401"):
        connect(standby, token="guess")


def test_relaying_over_tls(database, node, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "node.pem")
    _, standby = (node(database, f'tls_cert = "{pem}"\ntls_key = "{pem}"\n[queues.q]') for _ in range(2))
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with Producer(standby.url.replace("ws:", "wss:"), timeout=10) as producer:
        assert producer.send("x" * 10**6, "q") == 1


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_standby_takes_over_and_clients_carry_on(database, node, how):
    first, *others = brokers = [node(database) for _ in range(3)]
    with Producer([broker.url for broker in brokers]) as producer, Consumer(others[0].url) as consumer:
        consumer.register("q")
        producer.send("before", "q")
        assert consumer.receive(20).content == "before"
        getattr(first, how)()
        producer.send("after", "q")
        assert {consumer.receive(20).content for _ in range(2)} == {"before", "after"}
    assert health(settled(others)[0])["epoch"] == 2
    assert health(first.start())["role"] == "standby"


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_schedule_fires_once_for_each_tick_through_a_failover(database, node, how):
    config = '[queues.q]\n[schedules.often]\ncron = "*/2 * * * * *"\nkey = "q"\ncontent = "tick"'
    first, *others = [node(database, config) for _ in range(3)]
    with Consumer(others[0].url) as consumer:
        consumer.register("q")
        dates = {}
        while len(dates) < 4:
            message = consumer.receive(30)
            dates[message.id] = datetime.fromisoformat(message.date).timestamp()
            message.ack()
            if len(dates) == 2 and health(first)["role"] == "active":
                getattr(first, how)()
    assert len({date // 2 for date in dates.values()}) == 4
    assert health(settled(others)[0])["epoch"] == 2
