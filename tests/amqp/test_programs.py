"""Real workers and clients, which are given nothing but the broker's URL."""

import pytest

from tests.support.served import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.amqp

PROGRAMS, BIN = ROOT / "tests/amqp/programs", ROOT / ".tools/amqp/bin"
WORKER = [BIN / "celery", "-A", "with_celery", "worker", "--concurrency=1", "--task-events"]


@pytest.fixture
def broker(serve):
    return serve()


@pytest.fixture
def launch(broker, spawn, tmp_path):
    def launch(*command, **env):
        env |= {"AMQP_URL": f"amqp://127.0.0.1:{broker.port}/", "PYTHONPATH": str(PROGRAMS), "C_FORCE_ROOT": "1"}
        return spawn(*command, env=env, cwd=tmp_path)

    return launch


@pytest.fixture
def run(launch, broker):
    def run(*arguments, **env):
        assert launch(BIN / "python", "-m", *arguments, **env).wait(100) == 0
        assert not broker.events("client_dismissed")

    return run


@pytest.mark.parametrize("quorum", ["", "yes"], ids=["classic", "quorum"])
def test_celery_has_results_countdowns_retries_inspect_and_events(launch, run, wire, quorum):
    launch(*WORKER, QUORUM=quorum)
    eventually(lambda: (wire.queue("celery") or {}).get("subscribers"), 60)
    run("with_celery", "use", QUORUM=quorum)
    delayed = sum(queue["totals"]["dead_lettered"] for queue in wire.command("queues", search="celery_delayed"))
    assert delayed == (3 if quorum else 0)


def test_six_countdown_tasks_at_prefetch_4_do_not_hold_up_an_immediate_one(launch, run, wire):
    launch(*WORKER)
    run("with_celery", "overtake")
    eventually(lambda: wire.queue("celery")["unacked"] == 6)
    assert wire.command("peek", queue="celery")[0]["headers"]["task"] == "with_celery.add"


def test_a_kill_of_the_broker_loses_no_task_that_celery_had_confirmed(launch, broker, tmp_path):
    launch(*WORKER)
    sender = launch(BIN / "python", "-m", "with_celery", "send_until_lost", CONFIRM="yes")
    confirmed = [sender.stdout.readline() for _ in range(100)]
    eventually(lambda: any(tmp_path.glob("*.done")), 60)
    broker.kill()
    sender.kill()
    confirmed += sender.stdout
    broker.start()
    eventually(lambda: len(list(tmp_path.glob("*.done"))) >= len(confirmed), 90)
    eventually(lambda: all((tmp_path / f"{int(number)}.done").exists() for number in confirmed))


def test_dramatiq(launch, run):
    launch(BIN / "dramatiq", "with_dramatiq", "--processes=1")
    run("with_dramatiq")


def test_faststream(run):
    run("with_faststream")


def test_taskiq(launch, run):
    launch(BIN / "taskiq", "worker", "with_taskiq:broker", "--workers=1")
    run("with_taskiq")


def test_amqplib(launch):
    assert launch("node", PROGRAMS / "with_amqplib.mjs").wait(60) == 0
