import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from urllib.parse import quote

import pytest
import yaml

from hanmq_client import Admin
from tests.support.served import ROOT, free_port, get
from tests.support.waiting import eventually
from tests.support.web import answers

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

BOTH_CLIENTS = """
import asyncio, sys
from hanmq_client import AsyncProducer, Consumer
async def send():
    async with AsyncProducer(sys.argv[1]) as producer:
        await producer.send("installed", "q")
with Consumer(sys.argv[1]) as consumer:
    consumer.register("q")
    asyncio.run(send())
    print(consumer.receive(20).content)
"""


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def clone(tmp_path):
    """The working tree as a fresh repository."""
    clone = tmp_path / "clone"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name, follow_symlinks=False)
    for step in ("init -q", "add -A", "-c user.name=test -c user.email=test@localhost commit -qm all"):
        run("git", *step.split(), cwd=clone)
    return clone


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(clone, serve, tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "-o", tmp_path / "dist", clone)
        [package] = (tmp_path / "dist").glob("*.whl")
        names = zipfile.ZipFile(package).namelist()
        assert {"hanmq/py.typed", "hanmq_client/py.typed", "hanmq/protocol/hanmq.proto"} <= set(names)
        assert not any(name.startswith(("client", "tests")) for name in names)
    else:
        package = f"git+file://{clone}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "-q", package)
    shutil.rmtree(clone)
    served = serve(folder=tmp_path / "elsewhere", command=[tmp_path / "venv/bin/hanmq"], env={"PYTHONPATH": ""})
    assert "class HanMQ " in get(served, "/").text
    assert run(tmp_path / "venv/bin/python", "-c", BOTH_CLIENTS, served.url, cwd=served.folder) == "installed\n"


def test_make_run_in_a_fresh_clone_serves_the_news_example(clone, spawn):
    env = {"HANMQ_PORT": str(free_port()), "MAKEFLAGS": ""}
    broker = spawn("make", "run", f"PYTHON={sys.executable}", cwd=clone, env=env)
    url = next(line.split()[-1] for line in broker.stdout if "is ready" in line)
    printed = run(clone / ".venv/bin/python", "examples/news.py", cwd=clone, env=os.environ | {"HANMQ_URL": url})
    assert [line.split()[0] for line in printed.splitlines()] == ["American", "China", "China", "UK"]


def compose_config(name, **env):
    own = ROOT / ".tools/compose/bin/docker-compose"
    command = [own] if own.exists() else ["docker", "compose"]
    return json.loads(run(*command, "-f", ROOT / "docker" / name, "config", "--format", "json", env=os.environ | env))


def test_the_compose_files_are_valid_and_publish_on_loopback_only():
    secrets = dict.fromkeys(["HANMQ_TOKEN", "HANMQ_DB_PASSWORD", "HANMQ_DB_ADMIN_PASSWORD"], "chosen")
    for config, count in ((compose_config("compose.yaml"), 3), (compose_config("cluster.yaml", **secrets), 3)):
        hosts = [port["host_ip"] for service in config["services"].values() for port in service.get("ports", [])]
        assert hosts == ["127.0.0.1"] * count
    with pytest.raises(subprocess.CalledProcessError):
        compose_config("cluster.yaml")


def test_the_images_install_steps_and_the_demo_run_as_plain_processes(clone, page, spawn, tmp_path):
    broker_port, chat_port, prometheus_port = free_port(), free_port(), free_port()
    places = {name: str(tmp_path / name[1:]) for name in ("/src", "/opt/hanmq", "/token", "/data")}
    places |= {"/demo.py": str(ROOT / "docker/demo.py"), "/chat": str(ROOT / "examples/live_page")}
    places |= dict.fromkeys(["broker:9993", "localhost:9993"], f"127.0.0.1:{broker_port}")
    places |= {"--host=0.0.0.0": "--host=127.0.0.1", "8000": str(chat_port)}
    services = compose_config("compose.yaml")["services"]

    def here(text):
        return re.sub("|".join(map(re.escape, places)), lambda match: places[match[0]], text.replace("$$", "$"))

    for name in ("src", "token", "data"):
        (tmp_path / name).mkdir()
    for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        run("cp", "-a", clone / name, tmp_path / "src")
    shutil.copy(ROOT / "docker/config.toml", tmp_path / "data")
    build_stage, final_stage = (ROOT / "Dockerfile").read_text().split("\nFROM ")
    path = f"{places['/opt/hanmq']}/bin:{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    env = {"PATH": path, "HANMQ_PORT": str(broker_port), "HANMQ_HOST": re.findall(r"HANMQ_HOST=(\S+)", final_stage)[0]}
    for step in re.findall(r"(?m)^RUN (.*)", build_stage):
        run("sh", "-c", here(step), env=os.environ | env | services["broker"]["build"]["args"])

    def up(name):
        service = services[name]
        own = {key: here(value) for key, value in service.get("environment", {}).items()}
        return spawn(*map(here, service["entrypoint"] + service["command"]), cwd=tmp_path / "data", env=env | own)

    assert up("token").wait() == 0
    assert "is ready" in up("broker").stdout.readline()
    run(
        *json.loads(re.findall(r"HEALTHCHECK .* CMD (.*)", final_stage)[0]), cwd=tmp_path / "data", env=os.environ | env
    )
    for name in ("producer", "consumer", "celery", "chat"):
        up(name)
    with Admin(f"127.0.0.1:{broker_port}", token=(tmp_path / "token/admin").read_text()) as admin:
        busy = {"news", "celery"}
        eventually(lambda: busy <= {row["name"] for row in admin.queues() if row["totals"]["acked"] > 3}, 60)
    eventually(lambda: answers(f"http://127.0.0.1:{chat_port}/"))
    page.goto(f"http://127.0.0.1:{chat_port}/?user=alice")
    page.locator("[name=text]").fill("hello")
    page.keyboard.press("Enter")
    page.locator("#messages li", has_text="hello").wait_for()

    (tmp_path / "prometheus.yml").write_text(here((ROOT / "docker/prometheus.yml").read_text()))
    shutil.copy(ROOT / "docker/alerts.yml", tmp_path)
    run("promtool", "check", "config", tmp_path / "prometheus.yml")
    spawn(
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address=127.0.0.1:{prometheus_port}",
        cwd=tmp_path,
    )
    query = f"http://127.0.0.1:{prometheus_port}/api/v1/query?query=" + quote(
        "sum(hanmq_queue_acked_messages_total) > 10"
    )
    eventually(lambda: '"value"' in (answers(query) or ""), 60)


def test_promtool_accepts_the_metrics_and_the_rules_use_only_real_ones(broker, wire):
    wire.subscribe(['odd "\\\n name', "é"], ack=True)
    metrics = get(broker, "/metrics").text
    run("promtool", "check", "metrics", input=metrics)
    run("promtool", "check", "rules", ROOT / "docker/alerts.yml")
    for rule in yaml.safe_load((ROOT / "docker/alerts.yml").read_text())["groups"][0]["rules"]:
        for name in re.findall(r"hanmq_\w+", rule["expr"]):
            assert f"# TYPE {name} " in metrics


def test_alerts_fire_for_what_a_status_hides(tmp_path):
    series = {
        'hanmq_queue_dropped_messages_total{queue="lossy",temporary="false"}': "0+1x20",
        'hanmq_queue_dropped_messages_total{queue="",temporary="true"}': "0+1x20",
        'hanmq_queue_status{queue="held",status="paused"}': "1x20",
        'hanmq_queue_ready_messages{queue="held",temporary="false"}': "5x20",
        'hanmq_queue_status{queue="empty",status="paused"}': "1x20",
        'hanmq_queue_ready_messages{queue="empty",temporary="false"}': "0x20",
    }
    firing = {"HanMQMessagesDropped": "lossy", "HanMQQueueLeftPaused": "held"}
    samples = [{"labels": f'{{alertname="{name}",queue="{queue}"}}', "value": 1} for name, queue in firing.items()]
    alerts = 'max by (alertname, queue) (ALERTS{alertstate="firing",alertname!="HanMQHasNoActiveBroker"})'
    case = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": alerts, "eval_time": "15m", "exp_samples": samples}],
    }
    (file := tmp_path / "test.yml").write_text(
        yaml.dump({"rule_files": [str(ROOT / "docker/alerts.yml")], "tests": [case]})
    )
    assert "SUCCESS" in run("promtool", "test", "rules", file)
