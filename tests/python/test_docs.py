"""The manual's links resolve, and the README lists each of its pages."""

import collections
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def prose(page):
    """Without fenced code, where a comment looks like a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.M | re.S)


def relative_links(text):
    targets = re.findall(r"]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", text))
    return [target for target in targets if not re.match(r"[a-z]+:", target)]


def anchors(page):
    """As GitHub makes them from headings. A repeated one gets -1, -2 and so on."""
    titles = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    texts = (re.sub(r"]\([^)]*\)", "", title).strip().lower() for title in titles)
    counts = collections.Counter(re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts)
    return {f"{name}-{i}" if i else name for name, count in counts.items() for i in range(count)}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page):
    return [link for link in relative_links(prose(page)) if not resolves(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    assert broken_links(page) == []


def test_the_readmes_table_lists_every_page():
    rows = "\n".join(re.findall(r"^\|.*", prose(ROOT / "README.md"), flags=re.M))
    listed = {ROOT / link for link in relative_links(rows)}
    assert MANUAL
    assert [page.name for page in MANUAL if page not in listed] == []


def test_only_broken_links_are_reported(tmp_path):
    (tmp_path / "other.md").write_text("# `/v1/messages`, in [C](c.md)\n## Twice\n## Twice\n")
    page = tmp_path / "page.md"
    page.write_text(
        "# Top\n```sh\n# comment\n[code](code.md)\n```\n`a[0](b)` [web](https://example.com)\n"
        "[a](#top) [`b`](other.md#v1messages-in-c) [on two\nlines](other.md#twice-1)\n"
        "![picture](gone.png) [c](#comment) [d](other.md#twice-2)\n"
    )
    assert broken_links(page) == ["gone.png", "#comment", "other.md#twice-2"]
