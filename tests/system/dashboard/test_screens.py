import signal

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import address, bury, carry_out, press
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


def test_the_list_shows_a_depth_change_and_why_the_queue_grows(page, broker, wire):
    wire.declare("orders")
    page.goto(address(broker))
    cells = page.locator("#queue-table tr", has_text="orders").locator("td")
    expect(cells.nth(2)).to_have_text("0")
    wire.fill("orders", range(1234))
    expect(cells.nth(2)).to_have_text("1,234")
    expect(cells.nth(1)).to_contain_text("No consumer")


def test_a_queues_page_shows_who_holds_what_and_which_group_waits(page, broker, connect):
    worker = connect(broker, headers={"HanMQ-Name": "worker-1"})
    worker.subscribe("pay", ack=True, bindings=["pay.#"])
    worker.fill("pay.card", range(3), group="ada")
    held = worker.receive()["id"]
    page.goto(address(broker, "#queue?name=pay"))
    expect(page.locator("#consumers td").first).to_have_text("worker-1")
    expect(page.locator("#consumers td").last).to_have_text(str(held))
    expect(page.locator("#groups td")).to_have_text(["ada", "2", f"{held} is with a consumer"])
    expect(page.locator("#bindings")).to_contain_text("pay.#")


def test_streams_schedules_exchanges_and_amqp_connections_are_listed(page, start, amqp):
    schedules = {"nightly": {"cron": "0 3 * * *", "key": "chat"}}
    broker = start(queues={"chat": {"retain": 60}}, exchanges={"events": {"kind": "topic"}}, schedules=schedules)
    amqp(broker)
    for screen, text in (("queues", "stream"), ("schedules", "0 3"), ("exchanges", "events"), ("connections", "amqp")):
        page.goto(address(broker, f"#{screen}"))
        expect(page.locator("main table")).to_contain_text(text)


def test_users_text_stays_text(page, broker, connect):
    worker = connect(broker, headers={"HanMQ-Name": MARKUP})
    bury(worker, MARKUP, [MARKUP], MARKUP)
    worker.subscribe(MARKUP, ack=True)

    def shows_it(selector, times):
        expect(page.locator(selector, has_text=MARKUP)).to_have_count(times)
        assert page.locator("img, main b, dialog b").count() == 0

    page.goto(address(broker))
    page.get_by_role("link", name=MARKUP).click()
    shows_it("h2, #consumers td", 2)
    page.get_by_role("link", name="Connections").click()
    shows_it("#connection-table td", 2)
    page.get_by_role("link", name="Dead letters").first.click()
    page.get_by_role("link", name="Show").click()
    shows_it("#messages td", 3)
    press(page, "Open")
    shows_it("dialog pre", 2)


def test_dead_letters_are_grouped_paged_and_light_and_one_cause_is_replayed(page, broker, wire):
    wire.declare("own-dead")
    wire.declare("reports", dead_letter="own-dead")
    bury(wire, "emails", range(200), "no address")
    bury(wire, "videos", ["x" * 2**20] * 10, "too large")
    bury(wire, "reports", range(40), "no data")
    received = []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: received.append(len(frame))))
    page.goto(address(broker, "#dead-letters"))
    rows = page.locator("main tbody tr")
    expect(rows).to_contain_text(["no address200", "too large10", "no data40"])
    rows.nth(1).get_by_role("link", name="Show").click()
    expect(page.locator("#messages tbody tr")).to_have_count(10)
    assert sum(received) < 100_000
    page.go_back()
    page.locator("tr", has_text="no address").get_by_role("link", name="Show").click()
    page.get_by_role("link", name="Next").click()
    expect(page.locator("#messages td.code")).to_have_text([str(number) for number in range(20, 40)])
    press(page.locator(".bar"), "Replay")
    carry_out(page, "Replay 200", "Replayed 200 messages.")
    assert [wire.depth(name) for name in ("emails", "dead-letter", "own-dead")] == [200, 10, 40]


def test_a_dead_letter_opens_whole(page, broker, wire):
    traceback = "Traceback (most recent call last):\n" + '  File "shop.py", line 1\n' * 30 + "KeyError: 'amount'"
    wire.subscribe("jobs", ack=True)
    wire.publish("x" * 5000, "jobs", headers={"trace": "t-17"})
    wire.nack(wire.receive(), requeue=False, error=traceback)
    [letter] = wire.dead_letters(1)
    page.goto(address(broker, "#queue?name=dead-letter"))
    expect(page.locator("#messages")).to_contain_text("KeyError: 'amount'")
    press(page, "Open")
    expect(page.locator("dialog pre")).to_have_text([traceback, "x" * 5000])
    for fact in (f"Message {letter['id']}", "t-17", f"time{letter['date'][:4]}"):
        expect(page.locator("dialog")).to_contain_text(fact)


def test_rows_stay_in_place_while_their_figures_change_and_are_sorted_and_paged(page, broker, wire):
    queues = [f"q{number:03}" for number in range(300)]
    wire.subscribe(queues, ack=True, prefetch=0)
    wire.fill("q250", range(3))
    page.goto(address(broker, "#queues?search=q&sort=messages"))
    names = page.locator("#queue-table td.name")
    expect(names).to_have_text(["q250", *queues[:49]])
    wire.fill("q030", range(77))
    expect(page.locator("#queue-table tr", has_text="q030")).to_contain_text("77")
    expect(names).to_have_text(["q250", *queues[:49]])
    page.get_by_role("link", name="Messages").click()
    expect(names.first).to_have_text("q030")
    page.get_by_role("link", name="Queue", exact=True).click()
    expect(names).to_have_text(queues[:50])
    page.get_by_role("link", name="Next").click()
    expect(names).to_have_text(queues[50:100])


def test_a_search_finds_what_is_meant_and_a_reload_keeps_it_and_the_charts(page, broker, wire):
    deeper = [f"orders.{number}" for number in range(150)]
    wire.subscribe(["Billing.Invoices", "orders", *deeper], ack=True, prefetch=0)
    for name in deeper:
        wire.publish(1, name)
    eventually(lambda: len(wire.command("chart")) > 2)
    page.goto(address(broker))
    names = page.locator("#queue-table td.name")
    page.get_by_label("Find a queue").fill("orders")
    expect(names.first).to_have_text("orders")
    page.get_by_label("Find a queue").fill("billing")
    expect(names).to_have_text(["Billing.Invoices"])
    page.reload()
    expect(names).to_have_text(["Billing.Invoices"])
    assert page.locator("main svg path").last.get_attribute("d").count("L") >= 2
    names.get_by_role("link").click()
    page.reload()
    expect(page.locator("main h2").first).to_contain_text("Billing.Invoices")


def test_a_frozen_broker_is_plainly_stale_and_leaves_a_gap_in_the_charts(page, serve, connect):
    served = serve()
    page.goto(address(served))
    expect(page.locator("#status")).to_contain_text("active")
    served.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#status")).to_have_text("No answer")
    expect(page.locator("#outage")).to_contain_text("What you see is from")
    expect(page.locator("#status")).to_have_text("Not connected")
    served.process.send_signal(signal.SIGCONT)
    expect(page.locator("#outage")).to_be_hidden()
    assert None in connect(served).command("chart")


def test_it_is_usable_on_a_phone(page, broker, wire):
    bury(wire, "a.rather.long.name.for.a.queue.of.jobs", [1])
    wire.subscribe("held", ack=True)
    wire.publish(1, "held")
    page.set_viewport_size({"width": 390, "height": 800})
    for screen, needed in (
        ("queues", "#queue-table .pill"),
        ("connections", "td[data-label='Oldest unacked']:not(:empty)"),
        ("queue?name=dead-letter", "td[data-label=Key]"),
        ("dead-letters", "td[data-label=Count]"),
    ):
        page.goto(address(broker, f"#{screen}"))
        expect(page.locator(needed).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        heights = page.locator("a:visible, button:visible").evaluate_all("all => all.map(one => one.offsetHeight)")
        assert min(heights) >= 32


def test_the_focus_survives_a_refresh(page, broker, wire):
    wire.declare("orders")
    page.goto(address(broker))
    page.get_by_role("link", name="orders").focus()
    wire.fill("orders", range(321))
    expect(page.locator("#queue-table")).to_contain_text("321")
    expect(page.get_by_role("link", name="orders")).to_be_focused()
