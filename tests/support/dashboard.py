"""Using the dashboard in a browser."""

from playwright.sync_api import expect

from tests.support.waiting import eventually

expect.set_options(timeout=20_000)


def address(broker, screen=""):
    return broker.url.replace("ws:", "http:") + screen


def press(within, name, how="click"):
    getattr(within.get_by_role("button", name=name, exact=True), how)()


def says(page, words):
    expect(page.locator("#dialog-text")).to_contain_text(words)


def carry_out(page, verb, outcome, how="click"):
    """Agrees to what the dialog asks, and closes it once it has reported."""
    press(page.locator("#dialog"), verb, how)
    says(page, outcome)
    press(page.locator("#dialog"), "Close")


def bury(wire, queue, contents, error="it broke"):
    """Makes dead letters that came from a queue."""
    wire.subscribe(queue, ack=True, prefetch=len(contents))
    wire.fill(queue, contents)
    for message in wire.take(len(contents)):
        wire.nack(message, requeue=False, error=error)
    eventually(lambda: not wire.depth(queue))
    wire.request({"type": 6, "extend": [queue]})
