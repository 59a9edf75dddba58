"""An action says what it will touch, happens once, and reports what happened."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import address, bury, carry_out, press, says

pytestmark = pytest.mark.system


def contents(wire, queue):
    return [message["content"] for message in wire.command("peek", queue=queue)]


def test_a_double_click_acts_once(page, broker, wire):
    bury(wire, "jobs", [1, 2, 3])
    page.goto(address(broker, "#queue?name=dead-letter"))
    press(page.locator("#messages tbody tr").first, "Replay", "dblclick")
    carry_out(page, "Replay 1", "Replayed 1 message.", "dblclick")
    assert contents(wire, "jobs") == [1]
    page.get_by_role("link", name="Dead letters").first.click()
    press(page, "Replay all", "dblclick")
    says(page, "Send 2 dead letters from “dead-letter”")
    carry_out(page, "Replay 2", "Replayed 2 messages.", "dblclick")
    page.get_by_role("link", name="Publish").click()
    page.get_by_label("Routing key").fill("jobs")
    page.locator("textarea").fill("once")
    page.get_by_role("button", name="Publish").dblclick(delay=100)
    expect(page.locator("#outcome")).to_have_text("Published to 1 queue: jobs")
    assert contents(wire, "jobs") == [1, 2, 3, "once"]


def test_nothing_is_done_later_that_was_asked_while_the_broker_was_down(page, serve, connect):
    served = serve('token = "secret"')
    bury(connect(served, token="secret"), "jobs", [1])
    page.goto(address(served, "#dead-letters"))
    page.get_by_label("Admin token").fill("secret")
    served.stop()
    press(page, "Log in")
    expect(page.locator("#login-error")).to_contain_text("Not connected")
    served.start()
    page.get_by_label("Admin token").fill("secret")
    press(page, "Log in")
    press(page, "Replay all")
    says(page, "Send 1 dead letter")
    served.stop()
    carry_out(page, "Replay 1", "nothing was done")
    served.start()
    page.get_by_role("link", name="Publish").click()
    page.get_by_label("Routing key").fill("jobs")
    served.stop()
    press(page, "Publish")
    expect(page.locator("#outcome")).to_contain_text("nothing was done")
    expect(page.locator("#outage")).to_be_visible()
    served.start()
    expect(page.locator("#status")).to_contain_text("active")
    wire = connect(served, token="secret")
    assert (contents(wire, "jobs"), contents(wire, "dead-letter")) == ([], [1])


def test_purge_all_deletes_only_what_it_counted(page, broker, wire):
    bury(wire, "jobs", range(19))
    page.goto(address(broker, "#dead-letters"))
    press(page, "Purge all")
    says(page, "Delete 19 messages from “dead-letter”")
    wire.command("purge", queue="dead-letter")
    bury(wire, "jobs", range(5))
    carry_out(page, "Delete 19", "Deleted 0 messages. The other 19 had gone")
    assert wire.depth("dead-letter") == 5


def test_escape_cancels(page, broker, wire):
    bury(wire, "jobs", [1])
    page.goto(address(broker, "#dead-letters"))
    press(page, "Purge all")
    says(page, "Delete 1 message")
    page.keyboard.press("Escape")
    expect(page.locator("#dialog")).to_be_hidden()
    assert wire.depth("dead-letter") == 1


def test_a_message_with_no_queue_is_accounted_for_and_the_queue_is_offered(page, broker, wire):
    page.goto(address(broker, "#publish"))
    page.get_by_label("Routing key").fill("first")
    page.locator("textarea").fill("hello")
    expect(page.locator("#preview")).to_contain_text("would become a dead letter")
    press(page, "Publish")
    expect(page.locator("#outcome")).to_contain_text("among the dead letters")
    press(page, "Make a queue for it")
    carry_out(page, "Make it", "Made the queue “first”.")
    page.get_by_role("link", name="Dead letters").first.click()
    press(page, "Replay")
    carry_out(page, "Replay 1", "Replayed 1 message.")
    assert contents(wire, "first") == ["hello"]


def test_a_refusal_is_reported_in_view(page, broker, wire, connect):
    bury(wire, "jobs", range(25))
    page.goto(address(broker, "#queue?name=dead-letter"))
    press(page.locator("#messages tbody tr").nth(19), "Replay")
    says(page, "Send 1 dead letter with the id")
    wire.declare("jobs", max_messages=2)
    wire.fill("jobs", "ab")
    press(page, "Replay 1")
    says(page, "Replayed 0 messages. 1 stayed")
    expect(page.locator("#dialog-text")).to_be_in_viewport()
    press(page, "Close")

    wire.command("purge", queue="jobs")
    page.get_by_role("link", name="Dead letters").first.click()
    press(page, "Replay all")
    carry_out(page, "Replay 2", "Replayed 2 messages. 23 stayed")

    (holder := connect(broker)).subscribe("dead-letter", ack=True)
    holder.take(23)
    press(page, "Purge all")
    says(page, "What a consumer holds stays with it")


def test_a_queue_is_made_paused_limited_moved_purged_and_deleted(page, broker, wire):
    wire.declare("spare")
    page.goto(address(broker))
    press(page, "Make a queue")
    page.get_by_label("Name", exact=True).fill("orders")
    carry_out(page, "Make it", "Made the queue “orders”.")
    wire.fill("orders", range(3))
    press(page, "Pause")
    carry_out(page, "Pause", "“orders” is paused.")
    expect(page.locator("#why")).to_contain_text("Paused")
    press(page, "Limit")
    page.get_by_label("Deliveries a second").fill("7")
    says(page, "from no limit to at most 7")
    carry_out(page, "Limit", "now has at most 7")
    assert wire.queue("orders")["settings"]["rate_limit"] == 7
    press(page, "Move")
    page.get_by_label("To the queue").fill("spare")
    carry_out(page, "Move 3", "Moved 3 messages.")
    wire.fill("orders", range(2))
    press(page, "Purge")
    carry_out(page, "Delete 2", "Deleted 2 messages.")
    press(page, "Delete")
    carry_out(page, "Delete", "Deleted “orders” and 0 messages.")
    assert {row["name"]: row["ready"] for row in wire.command("queues")} == {"dead-letter": 0, "spare": 3}
