"""Text for the terminal: tables that paste into Markdown, and lines that are safe to print."""

from collections.abc import Callable, Mapping
from typing import Any


def markdown_table(
    corner: str, rows: Mapping[str, Mapping[str, Any]], as_text: Callable[[Any], str]
) -> str:
    """`rows` maps each row's name to its cells by column."""
    columns = list(next(iter(rows.values()), {}))
    lines = [[corner, *columns], ["---"] * (1 + len(columns))]
    lines += [[name, *(as_text(row[column]) for column in columns)] for name, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def printable(text: str) -> str:
    """Names, captions and answers from outside must not write control codes to the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
