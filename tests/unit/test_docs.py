"""The docs' links lead somewhere, and their generated blocks are current."""

import re

import pytest

from can_flower.config import Section
from docs import generate
from tests.support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCES = ("benchmarks", "can_flower", "client_app", "configs", "server_app", "strategies")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, start):
    name, _, anchor = link.partition("#")
    target = start.parent / name if name else start
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    links = re.findall(r"\]\(([^)]+)\)", prose(page))
    return [link for link in links if "://" not in link and not resolves(link, page)]


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    (tmp_path / "other.md").write_text("## A site's `policy.yaml`\n```sh\n# A comment\n```\n")
    good = ["other.md", "other.md#a-sites-policyyaml", "#top", "https://flower.ai"]
    bad = ["gone.md", "other.md#top", "other.md#a-comment", "#bottom"]
    (tmp_path / "page.md").write_text("# Top\n" + " ".join(f"[text]({link})" for link in good + bad))

    assert broken_links(tmp_path / "page.md") == bad


def test_every_page_that_the_source_names_exists():
    files = [file for name in SOURCES for file in (ROOT / name).rglob("*") if file.suffix in (".py", ".yaml")]
    page_name = re.compile(r"\b(?:docs/[\w/-]+|[A-Z]+)\.md(?:#[\w-]+)?")
    named = {(link, file) for file in files for link in page_name.findall(file.read_text("utf-8"))}

    assert named
    assert [(link, file) for link, file in named if not resolves(link, ROOT / "README.md")] == []


@each_page
def test_generated_blocks_are_current(page):
    text = page.read_text("utf-8")

    assert text == generate.regenerated(text), "Run: python -m docs.generate"


def test_every_generated_block_stands_in_one_page():
    used = [match["name"] for page in PAGES for match in generate.MARKED.finditer(page.read_text("utf-8"))]

    assert sorted(used) == sorted(generate.BLOCKS)


class Described(Section):
    rate: float = 1
    """The rate, in
    ``steps``."""


def test_a_field_that_overrides_a_default_keeps_its_description():
    class Faster(Described):
        rate: float = 2

    assert list(generate.settings_of(Faster)) == [("rate", 2, "The rate, in `steps`.")]


def test_a_setting_without_a_description_is_refused():
    class Undescribed(Described):
        size: int = 1

    with pytest.raises(ValueError, match=r"'size' of .*Undescribed needs a docstring"):
        list(generate.settings_of(Undescribed))
