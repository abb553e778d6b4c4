"""Checks the generated tables and the relative links of the documentation."""

import re
from pathlib import Path

import pytest

from docs.tables import PAGES, TABLES

ROOT = Path(__file__).parents[1]
MARKDOWN_PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def read_prose(page):
    """Returns the text of `page` without its fenced code blocks, in which `#` starts a comment and not a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def find_relative_links(page):
    """Returns the target path and the anchor of each relative link. The anchor is "" if the link has none."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [(page.parent / target if target else page, anchor) for target, anchor in links]


def find_anchors(page):
    """Returns GitHub's anchor for each heading: lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", TABLES)
def test_generated_tables_are_current(name):
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert f"<!-- table: {name} -->\n\n{TABLES[name]}\n" in text + "\n", "run: python -m docs.tables"


@pytest.mark.parametrize("page", MARKDOWN_PAGES, ids=lambda page: page.name)
def test_relative_links_point_to_existing_files(page):
    assert [target for target, _ in find_relative_links(page) if not target.exists()] == []


@pytest.mark.parametrize("page", MARKDOWN_PAGES, ids=lambda page: page.name)
def test_link_anchors_match_a_heading_of_the_target_page(page):
    broken_links = [
        f"{target.name}#{anchor}"
        for target, anchor in find_relative_links(page)
        if anchor and anchor not in find_anchors(target)
    ]
    assert broken_links == []
