import json
import sys
from contextlib import suppress

from tests.support.served import get
from tests.support.waiting import eventually

# A broker whose commits skip the epoch test, and that does not watch its lease, to show that the checks can fail.
WITHOUT_EPOCH_TEST = [
    sys.executable,
    "-c",
    "from hanmq.storage import postgres as p; from hanmq.cli import main; p.PostgresStore.lease = 60;"
    "p._COMMIT = p._COMMIT.replace(p._MINE, 'id = %(cluster)s'); main()",
]


def health(broker):
    with suppress(OSError):
        return json.loads(get(broker, "/healthz").text)
    return {"role": None}


def settled(brokers, timeout=60):
    """The active broker and then the standbys, once every broker is one or the other."""

    def by_role():
        roles = {broker: health(broker)["role"] for broker in brokers}
        return sorted(map(str, roles.values())) == ["active", *["standby"] * (len(brokers) - 1)] and sorted(
            brokers, key=roles.get
        )

    return eventually(by_role, timeout)
