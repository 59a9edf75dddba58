"""The reference pages name everything that exists, and nothing that does not."""

import re
from typing import get_args

import pytest

from hanmq.broker.admin.commands.dispatch import ACTIONS
from hanmq.cli import app
from hanmq.config import Config, QueueConfig
from hanmq.protocol.errors import Code
from tests.support.served import ROOT, get

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def named_in(page):
    return set(re.findall(r"`(\w+)", (ROOT / "docs" / page).read_text()))


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("configuration.md", [*Config.model_fields, *QueueConfig.model_fields]),
        ("protocol.md", [*ACTIONS, *get_args(Code)]),
        ("operations.md", [command.callback.__name__ for command in app.registered_commands]),
    ],
)
def test_the_reference_is_complete(page, names):
    assert set(names) <= named_in(page)


def test_the_metrics_are_those_listed(broker):
    served = set(re.findall(r"# TYPE (hanmq_\w+)", get(broker, "/metrics").text))
    assert served == {name for name in named_in("operations.md") if name.startswith("hanmq_")}


def test_each_guarantee_names_a_test_that_exists():
    tests = {name for path in ROOT.glob("tests/**/*.py") for name in re.findall(r"def (test_\w+)", path.read_text())}
    assert {name for name in named_in("guarantees.md") if name.startswith("test_")} <= tests


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
