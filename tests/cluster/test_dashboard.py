import pytest
from playwright.sync_api import expect

from tests.support.dashboard import address, bury, carry_out, press, says

pytestmark = pytest.mark.cluster


def test_an_open_page_goes_through_a_failover(page, database, node, connect):
    active, standby = node(database), node(database)
    bury(connect(active), "jobs", range(3))
    page.goto(address(standby, "#dead-letters"))
    expect(page.locator("#status")).to_contain_text("epoch 1")
    press(page, "Replay all")
    says(page, "Send 3 dead letters")
    active.kill()
    expect(page.locator("#outage")).to_be_visible()
    expect(page.locator("#status")).to_contain_text("epoch 2")
    carry_out(page, "Replay 3", "Replayed 3 messages.")
    expect(page.locator("main")).to_contain_text("No dead letters.")
    assert connect(standby).depth("jobs") == 3
