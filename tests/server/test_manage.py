"""What a user who is no admin may change."""

import pytest

from tests.server.test_access import SECRET, outcome, signed

USERS = {
    "root": {"token": "root", "admin": True},
    "worker": {"token": "worker", "subscribe": ["app.#"]},
    "owner": {
        "token": "owner",
        "manage": ["app.#", "blind.#"],
        "subscribe": ["app.#"],
        "publish": ["app.failed"],
        "exchanges": ["app.events"],
    },
}
QUEUES = {"app.jobs": {}, "app.feed": {"require_ack": False}, "secrets": {}, "blind.a": {}}


@pytest.fixture
def as_user(start, connect):
    broker = start(users=USERS, token_secret=SECRET, queues=QUEUES, exchanges={"theirs": {}})
    return lambda token: connect(broker, token=token)


def test_a_manager_declares_binds_purges_and_deletes_its_own(as_user):
    owner = as_user("owner")
    owner.command("declare", exchange="app.events", kind="fanout")
    owner.declare("app.new", dead_letter="app.failed", ttl=60)
    owner.command("bind", queue="app.new", bindings=["app.more", {"exchange": "app.events"}])
    assert as_user("root").publish(1, "app.more") == owner.command("purge", queue="app.new") == 1
    assert [queue["name"] for queue in owner.command("queues")] == ["app.feed", "app.jobs", "app.new", "blind.a"]
    owner.command("unbind", queue="app.jobs", bindings=["app.jobs"])
    owner.command("delete", queue="app.new")
    owner.command("delete", exchange="app.events")
    assert outcome(as_user(signed(manage=["app.*"])).declare, "app.jwt", bindings=[]) == "ok"


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("declare", {"queue": "secrets"}),
        ("declare", {"exchange": "theirs"}),
        ("declare", {"queue": "app.a|secrets"}),
        ("declare", {"queue": "app.new", "bindings": ["secrets"]}),
        ("declare", {"queue": "blind.new"}),
        ("declare", {"queue": "app.new", "dead_letter": "secrets"}),
        ("declare", {"queue": "blind.a", "dead_letter": "app.failed"}),
        ("bind", {"queue": "app.jobs", "bindings": ["#"]}),
        ("bind", {"queue": "app.jobs", "bindings": [{"exchange": "theirs"}]}),
        ("unbind", {"queue": "secrets", "bindings": ["secrets"]}),
        ("purge", {"queue": "dead-letter"}),
        ("delete", {"queue": "secrets"}),
        ("delete", {"exchange": "theirs"}),
        ("peek", {"queue": "blind.a"}),
        ("replay", {"queue": "app.jobs"}),
    ],
)
def test_managing_widens_neither_reading_nor_writing(as_user, name, arguments):
    root = as_user("root")
    before = root.command("queues"), root.command("exchanges")
    assert outcome(as_user("owner").command, name, **arguments) == "forbidden"
    assert (root.command("queues"), root.command("exchanges")) == before


def test_a_subscriber_cannot_change_a_queue_that_an_admin_defined(as_user):
    worker, owner = as_user("worker"), as_user("owner")
    as_user("root").declare("app.declared")
    for queue in ("app.jobs", "app.declared"):
        assert outcome(worker.subscribe, queue, ack=True, bindings=[queue]) == "ok"
        assert outcome(worker.subscribe, queue, bindings=["app.other"]) == "forbidden"
        assert outcome(worker.command, "unbind", queue=queue, bindings=[queue]) == "forbidden"
    assert outcome(worker.subscribe, "app.feed", ack=True) == "forbidden"
    assert outcome(worker.subscribe, "app.feed") == "ok"
    assert outcome(owner.subscribe, "app.feed", ack=True, bindings=["app.other"]) == "ok"
    assert outcome(worker.command, "unbind", queue="app.feed", bindings=["app.other"]) == "forbidden"


def test_a_subscriber_learns_of_its_old_bindings_and_removes_them(as_user):
    worker = as_user("worker")
    assert worker.subscribe("app.own", ack=True, bindings=["app.old.#"]) is None
    assert worker.subscribe("app.own", bindings=["app.new.#"]) == {"bindings": {"app.own": ["app.old.#"]}}
    worker.command("unbind", queue="app.own", bindings=["app.old.#"])
    assert worker.subscribe("app.own", bindings=["app.new.#"]) is None
    assert as_user("root").publish(1, "app.old.1") == 0


def test_a_binding_that_a_token_no_longer_covers_can_be_removed_and_leaks_nothing(as_user):
    root, before = as_user("root"), as_user(signed(sub="ada", subscribe=["ada", "room.*"]))
    before.subscribe("ada", ack=True, bindings=["room.1", "room.2"], prefetch=0)
    before.close()
    for key in ("room.1", "room.2", "room.1"):
        root.publish(key, key)
    stranger, ada = (as_user(signed(sub=name, subscribe=["ada", "room.2"])) for name in ("eve", "ada"))
    assert outcome(ada.subscribe, "ada", ack=True) == "forbidden"
    assert outcome(stranger.command, "unbind", queue="ada", bindings=["room.1"]) == "forbidden"
    ada.command("unbind", queue="ada", bindings=["room.1"])
    ada.subscribe("ada", ack=True)
    assert ada.settle() == ["room.2"]
    assert [(m["content"], m["headers"]["x-reason"]) for m in root.dead_letters(2)] == [("room.1", "unbound")] * 2
