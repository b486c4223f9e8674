"""Every command and snippet in the README and in docs/ runs, and every link leads somewhere."""

import re

import pytest
from manual import BLOCK, follow, lay_out_files
from small_models import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_block_runs(page, command):
    lay_out_files()
    follow(page.read_text("utf-8"), command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = BLOCK.sub("", page.read_text("utf-8"))
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([^)#"\s]+)', re.sub("`[^`]*`", "", prose))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
