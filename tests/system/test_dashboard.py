import functools
import http.server
import json
import threading

import pytest
from playwright.sync_api import expect

from tests.support.served import get

pytestmark = pytest.mark.system
expect.set_options(timeout=20_000)

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def address(broker, section=""):
    return broker.url.replace("ws:", "http:") + section


def test_it_shows_a_depth_change_and_why_the_queue_grows(page, broker, wire):
    wire.declare("orders", transfer_size=9)
    page.goto(address(broker))
    cells = page.locator("#queue-table tr", has_text="orders").locator("td")
    expect(cells.nth(2)).to_have_text("0")
    wire.fill("orders", range(1234))
    expect(cells.nth(2)).to_have_text("1,234")
    expect(cells.nth(1)).to_have_text("9")
    expect(cells.last).to_have_text("No subscriber")


def test_dead_letters_are_shown_as_text_replayed_and_purged(page, broker, connect, wire):
    worker = connect(broker, headers={"HanMQ-Name": MARKUP})
    worker.subscribe(MARKUP, ack=True)
    worker.fill(MARKUP, [MARKUP, "second"])
    for message in worker.take(2):
        worker.nack(message, requeue=False, error=MARKUP)
    page.goto(address(broker))
    page.get_by_role("button", name=MARKUP).click()
    expect(page.locator("#chart-title")).to_have_text(MARKUP)
    page.get_by_role("link", name="Connections").click()
    expect(page.locator("#connection-table td", has_text=MARKUP)).to_have_count(2)
    page.get_by_role("link", name="Dead letters").click()
    rows = page.locator("#dead-table tbody tr")
    expect(rows.first.locator("td", has_text=MARKUP)).to_have_count(4)
    assert page.locator("main img, main b").count() == 0

    rows.first.get_by_role("button", name="Replay").click()
    assert worker.contents(1) == [MARKUP]
    expect(rows).to_have_count(1)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Purge all").click()
    expect(rows).to_have_text("No dead letters.")
    assert wire.depth("dead-letter") == 0


def test_logging_in_and_publishing_by_keyboard(page, start, connect):
    broker = start(token="secret")
    wire = connect(broker, token="secret")
    wire.subscribe("k")
    assert page.goto(address(broker, "#publish")).status == 401
    for token in ("wrong", "secret"):
        expect(page.get_by_label("Admin token")).to_be_focused()
        page.keyboard.type(f"{token}\n")
        if token == "wrong":
            expect(page.locator("#login-error")).to_contain_text("not one that this broker knows")
    expect(page.get_by_label("Routing key")).to_be_visible()
    page.get_by_label("Routing key").focus()
    for typed in ("k", "", '{"n": 12345678901234567890}', " "):
        page.keyboard.type(typed)
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert wire.contents(1) == [{"n": 12345678901234567890}]
    expect(page.locator("#notice")).to_have_text("Published to 1 queue.")
    page.reload()
    expect(page.get_by_label("Routing key")).to_be_visible()


NUMBERS = '{"id":1724442618569203714,"price":19.90,"sum":12345678901234567.89,"far":[1E400,-0.0],"note":"1.50"}'
OLDER_BROWSER = """
delete JSON.rawJSON;
delete JSON.isRawJSON;
const parse = JSON.parse;
JSON.parse = (text, revive) => parse(text, revive && ((name, value) => revive(name, value)));
"""


@pytest.mark.parametrize("script", ["", OLDER_BROWSER], ids=["current", "older"])
def test_numbers_keep_their_digits_when_published_and_when_shown(page, broker, wire, script):
    wire.subscribe("k", ack=True)
    page.add_init_script(script)
    page.goto(address(broker, "#publish"))
    page.get_by_label("Routing key").fill("k")
    page.get_by_label("The content is JSON").check()
    for typed in (NUMBERS, "19.90"):
        page.locator("textarea").fill(typed)
        page.get_by_role("button", name="Publish").click()
        delivery = wire.raw()
        assert f'"content":{typed},' in delivery
        wire.nack(json.loads(delivery), requeue=False)
    page.get_by_role("link", name="Dead letters").click()
    expect(page.locator("#dead-table td.code")).to_have_text([NUMBERS, "19.90"])


def test_with_10000_queues_it_draws_a_page_of_them_and_fits_a_phone(page, start, connect):
    broker = start(storage="memory")
    wire = connect(broker)
    wire.subscribe([f"device.{number}" for number in range(10_000)], prefetch=0)
    wire.publish(1, "device.7777")
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(address(broker))
    rows = page.locator("#queue-table tbody tr")
    expect(rows).to_have_count(100)
    expect(rows.first).to_contain_text("device.7777")
    page.get_by_label("Find a queue").fill("device.1234")
    expect(rows).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_it_recovers_when_the_broker_restarts(page, serve):
    served = serve()
    page.goto(address(served))
    expect(page.locator("#status")).to_contain_text("active")
    served.stop()
    expect(page.locator("#status")).to_have_text("Reconnecting…")
    served.start()
    expect(page.locator("#status")).to_contain_text("active")


ATTEMPT = """async (url) => [
  await new Promise((done) =>
    Object.assign(new WebSocket(url), { onopen: () => done("open"), onerror: () => done("refused") })),
  await fetch(url.replace("ws:", "http:") + "metrics").then(() => "read", () => "refused"),
]"""


def test_a_page_from_another_origin_can_neither_connect_nor_read(page, broker, tmp_path, stack):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    site = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
    threading.Thread(target=site.serve_forever).start()
    stack.callback(site.shutdown)
    page.goto(f"http://other.example:{site.server_port}/")
    assert page.evaluate(ATTEMPT, broker.url) == ["refused", "refused"]
    page.goto(f"http://localhost:{site.server_port}/")
    assert page.evaluate(ATTEMPT, broker.url)[0] == "open"
    # A name that has been pointed at this machine makes the broker's own pages that site's.
    assert page.goto(address(broker).replace("127.0.0.1", "rebound.example")).status == 403
    assert get(broker, "/").status == 200
