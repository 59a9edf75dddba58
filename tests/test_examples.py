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
    shop = f"http://127.0.0.1:{port}"
    assert eventually(lambda: answers(f"{shop}/customers/ada/orders/1", "PUT")) == '{"new":true}'
    assert answers(f"{shop}/customers/ada/orders/1", "PUT") == '{"new":false}'
    for order in ("ada/orders/2", "bob/orders/3", "bob/orders/4"):
        assert answers(f"{shop}/customers/{order}", "PUT") == '{"new":true}'
    assert [answers(f"{shop}/orders/1/reminder", "DELETE") for _ in range(2)] == ['{"cancelled":1}', '{"cancelled":0}']
    worker = launch("worker")
    charged = [worker.stdout.readline().split()[1::3] for _ in range(4)]
    assert sorted(charged, key=lambda charge: charge[0]) == [["ada", "1"], ["ada", "2"], ["bob", "3"], ["bob", "4"]]
    broker.wait_idle("payments")


def test_prepare_hook(serve):
    url = serve(wrapper=["sh", "-c", f'exec "$@" --config {ROOT}/examples/prepare_hook/config.toml', "sh"]).url
    hanmq("publish", "orders.new", "two teas", "--url", url)
    assert hanmq("consume", "orders", "--count", 1, "--url", url).stdout == '{"order":"two teas","price":80}\n'
