import functools
import http.server
import json
import threading

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import address, press
from tests.support.served import get

pytestmark = pytest.mark.system


def test_logging_in_publishing_by_keyboard_and_logging_out(page, start, connect):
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
    expect(page.locator("#outcome")).to_have_text("Published to 1 queue: k")
    page.reload()
    expect(page.get_by_label("Routing key")).to_be_visible()
    press(page, "Log out")
    page.reload()
    expect(page.get_by_label("Admin token")).to_be_visible()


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
        expect(page.locator("#outcome")).to_contain_text("Published")
    wire.dead_letters(2)
    page.goto(address(broker, "#queue?name=dead-letter"))
    expect(page.locator("#messages td.code")).to_have_text([NUMBERS, "19.90"])


def test_with_10000_queues_it_draws_a_page_of_them_and_fits_a_phone(page, start, connect):
    broker = start(storage="memory")
    wire = connect(broker)
    wire.subscribe([f"device.{number}" for number in range(10_000)], prefetch=0)
    wire.publish(1, "device.7777")
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(address(broker, "#queues?sort=messages"))
    rows = page.locator("#queue-table tbody tr")
    expect(rows).to_have_count(50)
    expect(rows.first).to_contain_text("device.7777")
    page.get_by_label("Find a queue").fill("device.1234")
    expect(rows).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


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
