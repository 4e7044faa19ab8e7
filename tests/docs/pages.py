"""The manual's pages, as a Markdown parser sees them."""

import re
import shlex
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]
NOT_RUN = "<!-- not run: "


class Block(NamedTuple):
    """A fenced block, which `runs` unless the line above it is `<!-- not run: REASON -->`."""

    language: str
    text: str
    runs: bool


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text())


def blocks(page):
    return [
        Block(token.info, token.content, not before.content.startswith(NOT_RUN))
        for before, token in pairwise(tokens(page))
        if token.type == "fence"
    ]


def commands(script):
    """Return the words of each command."""
    lines = script.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def run_python(code, names=None):
    exec(compile(code, "<a block of the manual>", "exec"), names or {"__name__": "manual"})


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [link for token in inline if (link := token.attrGet("href") or token.attrGet("src"))]


def anchors(page):
    """Return the anchors that GitHub makes from the headings."""
    titles = [text.content for tag, text in pairwise(tokens(page)) if tag.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
