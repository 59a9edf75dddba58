"""Three brokers and real clients through each fault, with a check of the recorded history."""

import signal

import pytest

from tests.cluster.brokers import WITHOUT_EPOCH_TEST, health, settled
from tests.cluster.databases import Patroni, query
from tests.support.history import History
from tests.support.proxy import Proxy
from tests.support.waiting import eventually

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

# Every commit renews the lease. The database itself notes each one that comes from a session
# other than the one that last raised the epoch.
AUDIT = """
CREATE TABLE audit_owner AS SELECT pid FROM pg_stat_activity WHERE false;
CREATE TABLE audit_deposed (pid integer, epoch bigint);
CREATE FUNCTION audit() RETURNS trigger SECURITY DEFINER LANGUAGE plpgsql AS $$ BEGIN
    IF NEW.epoch <> OLD.epoch THEN
        DELETE FROM audit_owner;
        INSERT INTO audit_owner VALUES (pg_backend_pid());
    ELSIF EXISTS (SELECT FROM audit_owner WHERE pid <> pg_backend_pid()) THEN
        INSERT INTO audit_deposed VALUES (pg_backend_pid(), NEW.epoch);
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER audit AFTER UPDATE OF lease_ends ON hanmq.clusters FOR EACH ROW EXECUTE FUNCTION audit();
"""
DEPOSED_COMMITS = "SELECT count(*) FROM audit_deposed"


def test_no_fault_loses_or_invents_a_message_or_lets_a_deposed_broker_commit(stack, node):
    patroni = stack.enter_context(Patroni()).start()
    links = {}
    for _ in range(3):
        proxies = [stack.enter_context(Proxy(port)) for port in patroni.ports.values()]
        links[node(patroni.url([proxy.port for proxy in proxies]))] = proxies
    brokers = list(links)
    eventually(lambda: patroni.query(AUDIT))
    history = History([broker.url for broker in brokers], timeout=300)

    def fault(name, begin, mend):
        history.wait_for_progress()
        active = settled(brokers)[0]
        epoch = health(active)["epoch"]
        begin(active)
        print(f"{name}: publishes were confirmed again after {history.wait_for_progress(200):.1f} s")
        mend(active)
        assert health(settled(brokers, 90)[0])["epoch"] > epoch

    def restart_everything(_):
        for broker in brokers:
            broker.kill()
        patroni.kill_all()
        patroni.start_missing()
        for broker in brokers:
            broker.start()

    def each_link(method):
        return lambda broker: [getattr(proxy, method)() for proxy in links[broker]]

    def signalled(number):
        return lambda broker: broker.process.send_signal(number)

    fault("SIGKILL of the active broker", lambda broker: broker.kill(), lambda broker: broker.start())
    fault("SIGTERM", signalled(signal.SIGTERM), lambda broker: (broker.process.wait(20), broker.start()))
    fault("SIGSTOP past the lease", signalled(signal.SIGSTOP), signalled(signal.SIGCONT))
    fault("Cut off from the database", each_link("silence"), each_link("heal"))
    fault("SIGKILL of the primary", lambda _: patroni.kill(patroni.primary()), lambda _: patroni.start_missing())
    fault("A restart of everything, once the brokers are up", restart_everything, lambda _: None)

    print(counts := history.finish())
    assert (counts["lost"], counts["invented"], counts["stored twice"]) == (0, 0, 0)
    assert counts["of them over AMQP"] and counts["received over AMQP"]
    assert eventually(lambda: patroni.query(DEPOSED_COMMITS)) == [(0,)]


def test_without_the_epoch_test_the_check_fails(database, node):
    first, second = (node(database, command=WITHOUT_EPOCH_TEST) for _ in range(2))
    query(database, AUDIT)
    first.process.send_signal(signal.SIGSTOP)
    eventually(lambda: health(second)["role"] == "active")
    first.process.send_signal(signal.SIGCONT)
    eventually(lambda: query(database, DEPOSED_COMMITS) != [(0,)])
