import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.dashboard import address, bury
from tests.support.javascript import CASES, RUN_CASE
from tests.support.served import ROOT
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

# Firefox's stack traces do not show who awaits. docs/javascript.md says how leaving differs there.
NEED_TRACES = (
    "a handler can await close",
    "unsubscribe waits no longer than the timeout",
    "unsubscribe waits for a listener, even when another queue's handler calls it",
)
# It may have read a whole stream from its socket before the page can ask for a pause.
NEED_BACKPRESSURE = ("a stream's async handler runs once at a time, and deliveries pause for it",)


@pytest.fixture(scope="module")
def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location = shutil.which("firefox-esr")
    options.add_argument("--headless")
    with webdriver.Firefox(
        options, webdriver.FirefoxService(str(ROOT / ".tools/geckodriver/bin/geckodriver"))
    ) as driver:
        yield driver


def test_the_main_screens(firefox, broker, wire):
    def shows(text):
        eventually(lambda: text in firefox.execute_script("return document.body.innerText"))

    def click(text, within="*"):
        path = f"//{within}//*[self::a or self::button][normalize-space(text())='{text}']"
        eventually(lambda: [one for one in firefox.find_elements(By.XPATH, path) if one.is_displayed()])[0].click()

    bury(wire, "orders", [2**70], "no address")
    firefox.get(address(broker))
    click("Dead letters")
    shows("no address")
    click("Replay all")
    click("Replay 1", "dialog")
    shows("Replayed 1 message.")
    click("Close")
    click("Queues")
    shows("All queues")
    click("orders")
    shows(str(2**70))
    click("Connections")
    shows("dashboard")
    click("Publish")
    shows("Routing key")
    firefox.find_element(By.NAME, "routing").send_keys("orders")
    click("Publish", "form")
    shows("Published to 1 queue")
    assert wire.depth("orders") == 2


@pytest.mark.timeout(300)
def test_the_javascript_client(firefox, site, env):
    firefox.get(site)
    firefox.set_script_timeout(60)
    run = f"return ({RUN_CASE})([...arguments]).catch(String)"
    names = [name for name in CASES if name not in NEED_TRACES + NEED_BACKPRESSURE]
    assert {name: firefox.execute_script(run, name, env) for name in names} == dict.fromkeys(names, "passed")
