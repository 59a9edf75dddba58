"""examples/live_page in a real browser."""

import sys
import threading
from itertools import count

import pytest
from playwright.sync_api import expect

from hanmq_client import Admin, Producer
from tests.support.proxy import Proxy
from tests.support.served import ROOT, free_port
from tests.support.waiting import eventually
from tests.support.web import answers

pytestmark = pytest.mark.system
expect.set_options(timeout=30_000)

SECRET = "s" * 32
EXAMPLE = ROOT / "examples/live_page"


class Chat:
    """Pages reach the broker through a proxy, so that their network can be cut."""

    def __init__(self, serve, spawn, stack):
        self.config = f'token = "admin"\ntoken_secret = "{SECRET}"\n{(EXAMPLE / "config.toml").read_text()}'
        self.broker, port = serve(self.config), free_port()
        self.network = stack.enter_context(Proxy(self.broker.port))
        self.site = f"http://127.0.0.1:{port}"
        env = {"HANMQ_TOKEN_SECRET": SECRET, "HANMQ_URL": self.network.url, "PORT": str(port)}
        spawn(sys.executable, EXAMPLE / "app.py", env=env, stdout=-3)
        self.producer = stack.enter_context(Producer(self.broker.url, token="admin", timeout=60))
        self.admin = stack.enter_context(Admin(self.broker.url, token="admin"))
        eventually(lambda: answers(f"{self.site}/"))

    def open(self, page, user):
        page.goto(f"{self.site}/?user={user}")
        expect(page.locator("#status")).to_have_text("Connected")
        return page

    def stored(self, key):
        return [message.content for message in self.admin.history("chat", key, limit=100_000)]


@pytest.fixture
def chat(serve, spawn, stack):
    return Chat(serve, spawn, stack)


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def notifications(page):
    return texts(page, "#notifications li")[::-1]


def scroll_to_the_beginning(page):
    while page.locator("#earlier").is_visible():
        page.evaluate("document.getElementById('earlier').click()")
        page.wait_for_timeout(20)


def test_rooms_history_and_private_notifications(chat, page):
    chat.producer.send_many([f"old {number}" for number in range(120)], "room.general")
    alice, mary = chat.open(page, "alice"), chat.open(page.context.new_page(), "mary-jane")
    expect(alice.locator("#messages p")).to_have_text([f"old {number}" for number in range(70, 120)])
    markup = "<img src=x onerror=alert(1)>"
    mary.fill("input", markup)
    mary.press("input", "Enter")
    expect(alice.locator("#messages p").last).to_have_text(markup)
    expect(alice.locator("#messages b").last).to_have_text("mary-jane")
    alice.evaluate("document.getElementById('scroller').scrollTop = 0")
    expect(alice.locator("#messages p")).to_have_count(101)
    scroll_to_the_beginning(alice)
    assert texts(alice, "#messages p") == chat.stored("room.general")

    alice.click("text=random")
    expect(alice.locator("#room")).to_have_text("#random")
    chat.producer.send("elsewhere", "room.general")
    chat.producer.send("here", "room.random")
    for user in ("mary-jane", "alice"):
        assert answers(f"{chat.site}/notify/{user}?text=for-{user}", method="POST")
    expect(alice.locator("#messages p")).to_have_text(["here"])
    expect(alice.locator("#notifications li")).to_have_text(["for-alice"])
    expect(mary.locator("#notifications li")).to_have_text(["for-mary-jane"])


@pytest.mark.timeout(240)
def test_every_tab_shows_every_message_once_and_in_order(chat, page):
    tabs, stop = [chat.open(page, "alice"), chat.open(page.context.new_page(), "alice")], threading.Event()

    def send_steadily():
        for number in count():
            if stop.wait(0.04):
                return
            # The page keeps only so many notifications, so later ones come more slowly.
            for key in ["room.general", "user.alice"][: 1 + (number < 150 or number % 5 == 0)]:
                chat.producer.send(f"n{number}", key)

    def wait_for_more():
        shown = [len(notifications(tab)) for tab in tabs]
        eventually(lambda: all(len(notifications(tab)) > before + 1 for tab, before in zip(tabs, shown)), 40)

    (sender := threading.Thread(target=send_steadily)).start()
    try:
        wait_for_more()
        for _ in range(20):
            page.reload()
            expect(page.locator("#status")).to_have_text("Connected")
        chat.broker.kill()
        expect(page.locator("#status")).to_contain_text("Offline")
        chat.broker.start()
        wait_for_more()
        chat.network.silence()
        for tab in tabs:
            expect(tab.locator("#status")).to_contain_text("Offline")
        page.reload()
        chat.network.heal()
        wait_for_more()
    finally:
        stop.set()
        sender.join()
    for tab in tabs:
        expect(tab.locator("#messages p").last).to_have_text(chat.stored("room.general")[-1])
        scroll_to_the_beginning(tab)
        assert texts(tab, "#messages p") == chat.stored("room.general")
        eventually(lambda tab=tab: notifications(tab) == chat.stored("user.alice")[-500:])


def test_a_page_that_is_loaded_in_a_long_outage_says_so_and_then_connects(chat, page):
    chat.producer.send("hello", "room.general")
    chat.broker.kill()
    page.clock.install()
    page.goto(f"{chat.site}/?user=mary-jane")
    expect(page.locator("#status")).to_contain_text("Offline")
    page.clock.run_for(61_000)
    chat.broker.start()
    expect(page.locator("#status")).to_have_text("Connected")
    expect(page.locator("#messages p")).to_have_text(["hello"])


def test_a_tab_that_comes_back_misses_nothing_or_is_told(chat, page):
    chat.open(page, "alice")
    chat.producer.send("seen", "user.alice")
    expect(page.locator("#notifications li")).to_have_count(1)
    page.goto("about:blank")
    chat.producer.send_many(sent := [f"n{number}" for number in range(70)], "user.alice")
    chat.broker.restart()
    chat.open(page, "alice")
    eventually(lambda: notifications(page) == ["seen", *sent])
    page.goto("about:blank")
    chat.admin.declare("chat", max_messages=1)
    chat.producer.send_many(["dropped", "kept"], "user.alice")
    chat.open(page, "alice")
    expect(page.locator("#notifications li").first).to_have_text("kept")
    assert "were dropped" in notifications(page)[-2]


def test_a_listener_on_a_temporary_queue_is_told_of_a_gap(chat, page):
    page.goto(f"{chat.site}/style.css")
    page.evaluate(
        """async (url) => {
          const client = new (await import("/hanmq.js")).HanMQ(url, { token: "admin" });
          window.seen = [];
          await client.subscribe("t", () => seen.push("message"), { onGap: (gap) => seen.push(gap.code) });
        }""",
        chat.network.url,
    )
    chat.network.silence()
    chat.network.cut()
    eventually(lambda: not chat.admin.queues(search="t")[-1]["subscribers"])
    for _ in range(20):
        chat.producer.send_many(["x" * 1000] * 100, "t")
    chat.network.heal()
    chat.network.cut()
    assert eventually(lambda: len(seen := page.evaluate("seen")) > 1 and seen)[:2] == ["gap", "message"]
