"""The manual's links, anchors and paths lead somewhere, and so do the code's mentions of its pages."""

import re

import pytest
from conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
CODE_FOLDERS = ["bench", "cmake", "deploy", "examples", "fuzz", "include", "python", "src", "tests", "tools"]
CODE_SUFFIXES = {"", ".c", ".cc", ".cfg", ".cmake", ".cu", ".cuh", ".h", ".py", ".service", ".txt", ".yaml"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?![a-z]+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    return [link for link in links(page) if not resolves(link)]


def missing_paths(page):
    """A path may be a glob, and may end in a list such as {h,cc}. One with NAME in it is a placeholder."""
    named = re.findall(rf"(?<![\w/.-])(?:{'|'.join(CODE_FOLDERS)}|docs)/[\w/.*{{}},-]*[\w*}}]", page.read_text())
    paths = []
    for path in named:
        start, _, endings = path.removesuffix("}").partition("{")
        paths += [start + ending for ending in endings.split(",")]
    return [path for path in paths if "NAME" not in path and not any(ROOT.glob(path))]


@each_page
def test_links_and_anchors_resolve(page):
    assert broken_links(page) == []


@each_page
def test_named_paths_exist(page):
    assert missing_paths(page) == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links(PAGES[0])}
    assert [page for page in PAGES[1:] if page not in linked] == []


def test_pages_that_the_code_mentions_exist():
    files = [file for folder in CODE_FOLDERS for file in (ROOT / folder).rglob("*") if file.suffix in CODE_SUFFIXES]
    texts = [file.read_text(errors="replace") for file in files if file.is_file()]
    mentioned = {page for text in texts for page in re.findall(r"\bdocs/[\w/-]+\.(?:md|svg)", text)}
    assert mentioned
    assert [page for page in mentioned if not (ROOT / page).exists()] == []


def test_broken_links_and_paths_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `/v1/x` route\n"
        "```sh\n# Comment\n```\n"
        "[a](#the-v1x-route) [b](page.md#comment) [c](gone.md) [d](https://example.com) `[e](code)`\n"
        "`src/base/`, `src/gone.cc`, `include/lockstep/{llm.h,gone.h}`, tests/python/test_*.py and `src/NAME.cc`.\n"
    )
    assert broken_links(page) == ["page.md#comment", "gone.md"]
    assert missing_paths(page) == ["src/gone.cc", "include/lockstep/gone.h"]
