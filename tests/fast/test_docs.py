"""The manual against the code."""

import re

import pytest

from scripts import error_codes
from sparkserve.cli.main import COMMANDS
from sparkserve.plan.planner import GENERAL_SETTINGS
from sparkserve.settings.envfile import PLACEHOLDERS
from sparkserve.settings.general import FLAG_SETTINGS
from tests.support import planning
from tests.support.serving import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SETTINGS = GENERAL_SETTINGS | FLAG_SETTINGS.keys()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_setting_is_in_a_table():
    rows = [line for page in PAGES for line in page.read_text().splitlines() if line.startswith("| `")]
    documented = {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert not SETTINGS - documented


def test_every_line_of_the_example_file_is_a_setting_that_plans(tmp_path):
    text = re.sub(r"(?m)^# (?=[A-Z_]+=)", "", (ROOT / ".env.example").read_text())
    assert set(re.findall(r"(?m)^(\w+)=", text)) <= SETTINGS
    for placeholder in PLACEHOLDERS:
        text = text.replace(placeholder, "my-own-secret")
    assert planning.plan(tmp_path, None, env=text, solo=True).accepted().name == "deepseek-v4-flash-exl3-k2"


def test_the_readme_names_every_page_and_command():
    readme = PAGES[0].read_text()
    assert not [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme]
    assert not [name for name in COMMANDS.keys() - {"entrypoint"} if f"`{name}" not in readme]


def test_the_list_of_error_codes_is_current():
    assert error_codes.PAGE.read_text() == error_codes.page(), "run scripts/generate.py --no-flags"


def test_every_code_in_troubleshooting_exists():
    rows = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    codes = {code for row in rows for code in re.findall(r"`(.*?)`", row)}
    assert "memory-short" in codes
    assert not codes - error_codes.topics_by_code().keys()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
