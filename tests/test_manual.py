"""What can be checked of the manual without running it. tests/system/test_examples.py does that."""

import re
import tomllib

import pytest
from manual import CODE, PAGES

from sparkugc.config.loading import parse_settings


def anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    def is_broken(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return not target.exists() or (anchor and anchor not in anchors(target))

    assert list(filter(is_broken, re.findall(r"\]\((?!https:)([^)]+)\)", page.read_text()))) == []


def test_every_example_of_settings_is_valid():
    examples = [
        tomllib.loads(code) for page in PAGES for kind, code in CODE.findall(page.read_text()) if kind == "toml"
    ]
    assert len(examples) > 10
    for given in examples:
        inputs = {"interactions": {"path": "log"}, "items": {"path": "items", "text": "title"}} | given.get("input", {})
        assert parse_settings({"output": {"path": "out"}} | given | {"input": inputs})
