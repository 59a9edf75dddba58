import os
import subprocess
import sys

from tests.support.served import ROOT, free_port, hanmq
from tests.support.waiting import eventually
from tests.support.web import answers


def test_news(serve):
    env = os.environ | {"HANMQ_URL": serve((ROOT / "config.toml").read_text()).url}
    printed = subprocess.check_output([sys.executable, ROOT / "examples/news.py"], env=env, text=True)
    assert [(line.split()[0], line.split()[-1]) for line in printed.splitlines()] == [
        ("American", "(American.great.again.!)"),
        ("China", "(China.daily.com)"),
        ("China", "(China.xinhua.net)"),
        ("UK", "(UK.Reuters.com)"),
    ]


def test_web_jobs(broker, stack):
    port = free_port()
    env = os.environ | {"HANMQ_URL": broker.url, "PORT": str(port)}

    def launch(role):
        process = subprocess.Popen([sys.executable, ROOT / "examples/web_jobs.py", role], env=env, stdout=-1, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    launch("web")
    assert eventually(lambda: answers(f"http://127.0.0.1:{port}/reports/sales", "POST")) == '{"queued":"sales"}'
    assert launch("worker").stdout.readline() == "made the report 'sales'\n"
    broker.wait_idle("reports")


def test_prepare_hook(serve):
    url = serve(wrapper=["sh", "-c", f'exec "$@" --config {ROOT}/examples/prepare_hook/config.toml', "sh"]).url
    hanmq("publish", "orders.new", "two teas", "--url", url)
    assert hanmq("consume", "orders", "--count", 1, "--url", url).stdout == '{"order":"two teas","price":80}\n'
